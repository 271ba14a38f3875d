package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
)

func (e *exam) explainFirewalld(f *Finding, n *kernel.Network, o *obstacle) {
	if passes(o.Verdict, "filter_FORWARD_dnat") {
		f.Check, f.Message = "firewalld-strict", "firewalld has StrictForwardPorts=yes, so it rejects every port that it did not forward itself"
		f.Remedy = "allow each port with `firewall-cmd --add-forward-port`, or turn the setting off"
		f.Commands = []string{
			shell("sed", "-i", "s/^StrictForwardPorts=.*/StrictForwardPorts=no/", "/etc/firewalld/firewalld.conf"), "firewall-cmd --reload", repairCommand,
		}
		return
	}
	f.Check, f.Remedy = "firewalld-zone", "allow it in a firewalld policy; `firewall-cmd --list-all-policies` shows them, and gangway's docs/firewall.md has recipes"
	if e.pending(firewall.FirewalldPlace) {
		f.Remedy, f.Commands = "put the network back in its zone, which a reload of firewalld undoes", []string{repairCommand}
		return
	}
	// If only admitted sources are kept out, a policy is enough, and the network stays in the zone that its conflist names.
	blocked, target := slices.Concat(o.cut, o.narrowed), "trusted"
	var admitted []netip.Prefix
	for _, each := range blocked {
		if each.admitted.IsValid() {
			admitted = append(admitted, each.admitted)
		}
	}
	onlyAdmitted := len(admitted) == len(blocked)
	var d firewall.Firewalld
	defer d.Close()
	subnets := slices.Concat(n.Openings(false), n.Openings(true), firewall.ClusterSources(n, false), firewall.ClusterSources(n, true))
	for _, subnet := range subnets {
		zone, err := d.ZoneOf(subnet)
		if firewall.Stopped(err) || e.failed(err) {
			return
		}
		if onlyAdmitted && zone == n.Firewall.Zone {
			target = zone
		}
		if zone == target || zone == "trusted" || n.LAN() && !n.Link.Gateway {
			continue
		}
		if zone == "" {
			f.Details = append(f.Details, fmt.Sprintf("%s is in no firewalld zone", subnet))
		} else {
			f.Details = append(f.Details, fmt.Sprintf("%s is in firewalld zone %s", subnet, zone))
		}
		f.Remedy = "let that zone forward, or move the network to the zone trusted, here and in the conflist's firewalldZone"
		move := shell("--zone=trusted", "--change-source="+subnet.String())
		f.Commands = append(f.Commands, "firewall-cmd "+move, "firewall-cmd --permanent "+move)
	}
	if f.Commands == nil && !onlyAdmitted {
		e.explainOverlap(f, &d, subnets)
	}
	if admitted != nil {
		if f.Commands == nil {
			f.Remedy = "gangway cannot make a firewalld policy; add one that lets those sources reach containers, and nothing else"
		}
		f.Commands = append(f.Commands, firewalldPolicy("containers-in", []string{"ANY"}, target, admitted)...)
	}
}

// explainOverlap names the sources of other zones that take the traffic of subnets,
// although those are in the zone trusted.
func (e *exam) explainOverlap(f *Finding, d *firewall.Firewalld, subnets []netip.Prefix) {
	var zones []string
	var taken []netip.Prefix
	for _, subnet := range subnets {
		others, err := d.Overlapping(subnet, "trusted")
		e.failed(err)
		for _, other := range others {
			f.Details = append(f.Details, fmt.Sprintf("firewalld zone %s has the source %s, which overlaps %s", other.Zone, other.Source, subnet))
			zones, taken = append(zones, other.Zone), append(taken, subnet)
		}
	}
	if taken != nil {
		f.Remedy = "narrow that source, or add a policy that lets the network's traffic, and no other, out of that zone"
		f.Commands = firewalldPolicy("containers-egress", zones, "ANY", taken)
	}
}

// firewalldPolicy returns the commands that have firewalld forward from sources in some zones to another.
func firewalldPolicy(name string, from []string, to string, sources []netip.Prefix) []string {
	edit := "firewall-cmd --permanent --policy " + name + " "
	commands := []string{fmt.Sprintf("firewall-cmd --permanent --get-policies | grep -qw %[1]s || firewall-cmd --permanent --new-policy %[1]s", name), edit + shell("--add-egress-zone", to)}
	for _, zone := range from {
		commands = appendNew(commands, edit+shell("--add-ingress-zone", zone))
	}
	for _, source := range sources {
		commands = appendNew(commands, edit+shell("--add-rich-rule", fmt.Sprintf("rule family=ipv%s source address=%s accept", familyFlag(source.Addr())[1:], source)))
	}
	return append(commands, "firewall-cmd --reload", repairCommand)
}
