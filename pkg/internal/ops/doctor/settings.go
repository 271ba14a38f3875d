package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// broadcastPorts notes DHCP servers, whose clients have no address to aim at.
func broadcastPorts(n *kernel.Network, ports []published) []Finding {
	const dhcp4, dhcp6 = 67, 547
	var found []Finding
	for _, p := range ports {
		if ipv6, port := p.Target.Addr().Is6(), p.Host.Port(); p.Protocol == config.UDP && !n.LAN() && (port == dhcp4 && !ipv6 || port == dhcp6 && ipv6) {
			f := unjudged("broadcast", fmt.Sprintf("%s publishes %s, which no DHCP broadcast or multicast reaches", p.owner, p.Port()),
				"clients get no lease unless a relay sends their requests to the host's own address",
				"point a DHCP relay at the host, or put the container on a LAN bridge, as docs/links.md describes")
			f.Network = n.Name
			found = append(found, f)
		}
	}
	return fold(found)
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

// conflist is the network that a file on disk describes.
type conflist struct {
	path string
	kernel.Network
}

// readConflists leaves out what is not valid, which is for `gangway validate`.
func readConflists(dirs []string) []conflist {
	var all []conflist
	for _, dir := range dirs {
		paths, _ := validate.ConfFiles(dir) // a host has the folders of its own runtime alone
		for _, path := range paths {
			c := conflist{path: path}
			file, err := validate.Read(c.path)
			if err != nil || file.Err() != nil || !validate.Loaded(c.path) {
				continue
			}
			for _, entry := range file.Entries {
				if entry.Request == nil {
					continue
				}
				if c.Name == "" {
					c.Network.Network = entry.Request.Network
				}
				c.Network.Network = c.Merge(entry.Request.Network)
				for _, r := range slices.Concat(entry.Request.IPAM.Ranges...) {
					c.Subnets = append(c.Subnets, kernel.Subnet{Prefix: r.Subnet})
				}
			}
			all = append(all, c)
		}
	}
	return all
}

// unapplied finds a network that runs as none of the files of its name describes it.
func (e *exam) unapplied(n *kernel.Network) []Finding {
	var found []Finding
	for _, c := range e.conflists {
		if c.Name != n.Name {
			continue
		}
		changed := differences(&c.Network, n)
		if changed == nil {
			return nil
		}
		found = append(found, Finding{
			Check: "conflist", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("network %s is not running as %s describes it", n.Name, c.path), Details: changed,
			Effect: "traffic that the file allows may be dropped, and traffic that it forbids may pass",
			Remedy: "start a container on the network, or apply the file now", Commands: []string{shell("gangway", "repair", "--conflist", c.path)},
		})
	}
	return found
}

// differences compares the settings that decide where traffic goes, in the sections that both networks have.
func differences(file, running *kernel.Network) []string {
	subnets := func(n *kernel.Network) any {
		var current []netip.Prefix
		for _, s := range n.Subnets {
			if !s.Retired {
				current = append(current, s.Prefix)
			}
		}
		return listOf(current)
	}
	var changed []string
	compare := func(part config.Parts, key string, value func(*kernel.Network) any) {
		want, have := fmt.Sprint(value(file)), fmt.Sprint(value(running))
		if want != have && file.Parts.Has(part) && running.Parts.Has(part) {
			changed = append(changed, fmt.Sprintf("%s: the file has %q, and the host %q", key, want, have))
		}
	}
	if file.Subnets != nil && running.Ranges != nil {
		compare(config.PartLink, "subnets", subnets)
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
