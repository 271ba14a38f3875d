package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// broadcastPorts notes DHCP servers, whose clients have no address to aim at.
func broadcastPorts(n *kernel.Network, ports []published) []Finding {
	const dhcp4, dhcp6 = 67, 547
	var found []Finding
	for _, p := range ports {
		if ipv6, port := p.Target.Addr().Is6(), p.Host.Port(); p.Protocol == config.UDP && !n.LAN() && (port == dhcp4 && !ipv6 || port == dhcp6 && ipv6) {
			found = append(found, unjudged("broadcast", fmt.Sprintf("%s publishes %s, which no DHCP broadcast or multicast reaches", p.owner, p.Port()),
				"clients get no lease unless a relay sends their requests to the host's own address",
				"point a DHCP relay at the host, or put the container on a LAN bridge, as docs/links.md describes"))
		}
	}
	return about(n.Name, fold(found)...)
}

// outsideCluster finds subnets that the other nodes, given the same clusterCIDRs, do not take for the cluster's.
func outsideCluster(n *kernel.Network) []Finding {
	var found []Finding
	for _, s := range n.Subnets {
		if len(n.Firewall.ClusterCIDRs) == 0 || s.Retired || isCluster(n, s.Prefix) {
			continue
		}
		f := Finding{
			Check: "cluster-cidrs", Severity: Fault, Network: n.Name,
			Message: fmt.Sprintf("subnet %s of network %s lies outside its clusterCIDRs, %s", s.Prefix, n.Name, listOf(n.Firewall.ClusterCIDRs)),
			Effect:  "other nodes do not take its containers for the cluster's: they masquerade what they send there, and may drop what comes from there",
			Remedy:  "put the range that holds every node's subnet in clusterCIDRs, or give this node a subnet within it",
		}
		if len(kernel.OfFamily(n.Firewall.ClusterCIDRs, s.Prefix.Addr().Is6())) == 0 {
			f.Severity = Note // the cluster may use one family on purpose
		}
		found = append(found, f)
	}
	return found
}

// networkIn returns the network that a file describes.
func networkIn(file *validate.File) *kernel.Network {
	n := &kernel.Network{}
	for _, entry := range file.Entries {
		if r := entry.Request; r != nil {
			n.Name, n.Bridge = cmp.Or(n.Name, r.Network.Name), cmp.Or(n.Bridge, r.Network.Bridge)
			n.Network, n.Ranges = n.Merge(r.Network), append(n.Ranges, slices.Concat(r.IPAM.Ranges...)...)
		}
	}
	return n
}

// unapplied finds a network that runs as none of the files of its name describes it.
func (e *exam) unapplied(n *kernel.Network) []Finding {
	var found []Finding
	for _, file := range e.conflists {
		described := networkIn(file)
		if described.Name != n.Name || file.Err() != nil { // which is for `gangway validate`
			continue
		}
		changed := differences(described, n)
		if changed == nil {
			return nil
		}
		found = append(found, Finding{
			Check: "conflist", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("network %s is not running as %s describes it", n.Name, file.Path), Details: changed,
			Effect: "traffic that the file allows may be dropped, and traffic that it forbids may pass",
			Remedy: "start a container on the network, or apply the file now", Commands: []string{shell("gangway", "repair", "--conflist", file.Path)},
		})
	}
	return found
}

// differences compares the settings that decide where traffic goes, in the sections that both networks have.
func differences(file, running *kernel.Network) []string {
	var changed []string
	compare := func(part config.Parts, key string, value func(*kernel.Network) any) {
		want, have := fmt.Sprint(value(file)), fmt.Sprint(value(running))
		if want != have && file.Parts.Has(part) && running.Parts.Has(part) {
			changed = append(changed, fmt.Sprintf("%s: the file has %q, and the host %q", key, want, have))
		}
	}
	if file.Ranges != nil && running.Ranges != nil {
		compare(config.PartLink, "subnets", func(n *kernel.Network) any {
			current := kernel.Network{Subnets: kernel.SubnetsIn([]config.RangeSet{n.Ranges})}
			return listOf(append(current.Prefixes(false), current.Prefixes(true)...))
		})
	}
	compare(config.PartLink, "bridge", func(n *kernel.Network) any { return n.Bridge })
	compare(config.PartLink, "isGateway", func(n *kernel.Network) any { return n.Link.Gateway })
	compare(config.PartLink, "ipMasq", func(n *kernel.Network) any { return n.Link.Masquerade })
	compare(config.PartLink, "hairpinMode", func(n *kernel.Network) any { return n.Link.Hairpin })
	compare(config.PartLink, "portIsolation", func(n *kernel.Network) any { return n.Link.PortIsolation })
	compare(config.PartLink, "nonMasqueradeCIDRs", func(n *kernel.Network) any { return listOf(n.Egress.NonMasqueradeCIDRs) })
	compare(config.PartLink, "snatAddresses", func(n *kernel.Network) any { return listOf(n.Egress.SNATAddresses) })
	compare(config.PartFirewall, "backend", func(n *kernel.Network) any { return n.Firewall.Backend })
	compare(config.PartFirewall, "iptablesAdminChainName", func(n *kernel.Network) any { return n.Firewall.AdminChain })
	compare(config.PartFirewall, "firewalldZone", func(n *kernel.Network) any { return n.Firewall.Zone })
	compare(config.PartFirewall, "ingressPolicy", func(n *kernel.Network) any { return n.Firewall.Policy })
	compare(config.PartFirewall, "clusterCIDRs", func(n *kernel.Network) any { return listOf(n.Firewall.ClusterCIDRs) })
	compare(config.PartFirewall, "ingressCIDRs", func(n *kernel.Network) any { return listOf(n.Firewall.IngressCIDRs) })
	compare(config.PartPorts, "snat", func(n *kernel.Network) any { return n.Publish.SNAT })
	compare(config.PartPorts, "masqAll", func(n *kernel.Network) any { return n.Publish.MasqAll })
	compare(config.PartPorts, "conditionsV4", func(n *kernel.Network) any { return n.Publish.ConditionsV4 })
	compare(config.PartPorts, "conditionsV6", func(n *kernel.Network) any { return n.Publish.ConditionsV6 })
	return changed
}

// listOf writes items in an order of its own.
func listOf[T fmt.Stringer](items []T) string {
	var texts []string
	for _, item := range items {
		texts = append(texts, item.String())
	}
	slices.Sort(texts)
	return strings.Join(slices.Compact(texts), ", ")
}

// remedyFor returns builtIn for the network of Nomad's mode = "bridge", which has no conflist to edit.
func remedyFor(network config.Network, usual, builtIn string) string {
	if network.Name == "nomad" && network.Firewall.AcceptFirst {
		return builtIn
	}
	return usual
}

const otherNomadSubnet = "drain the client, and set bridge_network_subnet in Nomad's client block to another subnet"

// snatAddresses checks that the host still has the addresses that n's egress takes.
func (e *exam) snatAddresses(n *kernel.Network) []Finding {
	var found []Finding
	for _, addr := range n.Egress.SNATAddresses {
		if len(n.Prefixes(addr.Is6())) > 0 && !slices.ContainsFunc(e.addresses, func(a link.Address) bool { return a.Prefix.Addr() == addr }) {
			found = append(found, Finding{
				Check: "snat-address", Severity: Fault, Network: n.Name,
				Message: fmt.Sprintf("snatAddresses has %s, which the host does not have", addr),
				Effect:  "replies to the containers' egress do not come back",
				Remedy:  "give the host that address again, or change snatAddresses",
			})
		}
	}
	return found
}

// conditions says which clients n's conditions leave to ports.
func conditions(n *kernel.Network, ports []published) []Finding {
	var found []Finding
	for _, p := range ports {
		key, ipv6 := "conditionsV4", p.Target.Addr().Is6()
		if ipv6 {
			key = "conditionsV6"
		}
		c := n.Publish.Conditions(ipv6)
		if !c.Any() {
			continue
		}
		f := Finding{
			Check: "conditions", Severity: Note, Network: n.Name, Message: fmt.Sprintf("%s keeps the port to packets %s", key, describeConditions(c)),
			Effect: "other packets go to the host itself", Remedy: "change " + key + " if the client is not among those",
		}
		if host := p.Host.Addr(); !host.IsUnspecified() && !c.Destination.Holds(host) {
			f.Severity, f.Effect = Fault, fmt.Sprintf("nobody can connect, since the port is published on %s", host)
		}
		found = append(found, f)
	}
	return found
}

func describeConditions(c config.Conditions) string {
	var parts []string
	add := func(not bool, how, values string) {
		if not {
			how = "not " + how
		}
		if values != "" {
			parts = append(parts, how+" "+values)
		}
	}
	add(c.Source.Not, "from", listOf(c.Source.CIDRs))
	add(c.Destination.Not, "to", listOf(c.Destination.CIDRs))
	add(c.NotLink, "by", c.Link)
	return strings.Join(parts, " and ")
}
