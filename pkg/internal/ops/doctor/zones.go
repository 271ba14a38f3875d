package doctor

import (
	"fmt"
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
)

// explainOverlap names the sources of other zones that take the traffic of subnets,
// although those are in the zone trusted.
func (e *exam) explainOverlap(f *Finding, d *firewall.Firewalld, subnets []netip.Prefix) {
	const edit = "firewall-cmd --permanent --policy containers-egress "
	var commands []string
	for _, subnet := range subnets {
		others, err := d.Overlapping(subnet, "trusted")
		if e.failed(err) {
			return
		}
		family := map[bool]string{false: "ipv4", true: "ipv6"}[subnet.Addr().Is6()]
		for _, other := range others {
			f.Details = append(f.Details, fmt.Sprintf("firewalld zone %s has the source %s, which overlaps %s", other.Zone, other.Source, subnet))
			commands = appendNew(commands, edit+shell("--add-ingress-zone", other.Zone),
				edit+shell("--add-rich-rule", fmt.Sprintf("rule family=%s source address=%s accept", family, subnet)))
		}
	}
	if commands == nil {
		return
	}
	f.Remedy = "narrow that source, or add a policy that lets the network's traffic, and no other, out of that zone"
	f.Commands = append(f.Commands,
		"firewall-cmd --permanent --get-policies | grep -qw containers-egress || firewall-cmd --permanent --new-policy containers-egress",
		edit+"--add-egress-zone ANY")
	f.Commands = append(append(f.Commands, commands...), "firewall-cmd --reload", repairCommand)
}
