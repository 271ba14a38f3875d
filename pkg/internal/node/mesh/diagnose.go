package mesh

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
)

// evidence is what answered in one round.
type evidence struct {
	// largest is the size of the largest echo that the peer's gateway answered, or 0.
	largest int
	// node says that the peer answered at the address that its route uses.
	node bool
	// other is another of its addresses, if that answered.
	other netip.Addr
}

// diagnose names the likely cause of a subnet's failed probes.
func (v *view) diagnose(t *target, e evidence) overlay.Loss {
	loss := func(cause overlay.Cause, symptom, remedy string) overlay.Loss {
		return overlay.Loss{Node: t.Node, Subnet: t.Subnet, Via: t.Via, Cause: cause, Symptom: symptom, Remedy: remedy}
	}
	const unless = "; first see that the agent is ready on that node, and that its firewall admits pings from workloads' addresses"
	onlyNode := fmt.Sprintf("the node answers at %s, and its workloads' gateway does not", t.Via)
	switch twin := v.twinOf(t.Route); {
	case e.largest > 0:
		return loss(overlay.PathMTU, fmt.Sprintf("packets of %d bytes arrive, and those of %d are lost", e.largest, v.Plan.MTU), v.mtuRemedy(e.largest))
	case twin != "":
		return loss(overlay.SameAddress, fmt.Sprintf("node %s has the same address, %s", twin, t.Via),
			"if this is an old name of that machine, delete the node; otherwise give each node an address of its own with "+v.AddressSetting)
	case e.node && t.Tunnel:
		return loss(overlay.TunnelPort, onlyNode+" through the tunnel", fmt.Sprintf(
			"a firewall on either node or between them may drop UDP port %[1]d, so admit it on every node, as with `ufw allow %[1]d/udp` or "+
				"`firewall-cmd --add-port=%[1]d/udp`; if NAT lies between the nodes, choose addresses that they see each other by with %[2]s", v.Port, v.AddressSetting)+unless)
	case e.node && t.unrouted:
		return loss(overlay.NoRouter, onlyNode, "with --tunnel=never, your routers need a route to each node's subnets; add those, or run every agent with --tunnel=auto"+unless)
	case e.node:
		return loss(overlay.PodAddresses, onlyNode,
			"the network may drop packets with workloads' addresses, as clouds do; run every agent with --tunnel=always, or turn off the source and destination check"+unless)
	case e.other.IsValid():
		return loss(overlay.NAT, fmt.Sprintf("the node answers at %s, and not at %s", e.other, t.Via),
			"the nodes may be behind NAT; choose the addresses that they reach each other by with "+v.AddressSetting)
	}
	return loss(overlay.NoAnswer, fmt.Sprintf("nothing answers at %s", t.Via),
		"the node may be down, drop pings, or be behind NAT; start it or delete it, admit ICMP echoes from the other nodes, "+
			"or choose an address that they can reach with "+v.AddressSetting)
}

func (v *view) mtuRemedy(fits int) string {
	const cause = "a link on the way has a smaller MTU than this node's, or drops fragments; "
	if fits < overlay.MinMTU6 && v.Uplink.Gateway(true).IsValid() {
		return cause + fmt.Sprintf("IPv6 allows no --mtu under %d, so raise that link's MTU, or give the nodes IPv4 addresses, over which the tunnel can fragment", overlay.MinMTU6)
	}
	return cause + fmt.Sprintf("run every agent with --mtu=%d and restart the workloads, or raise that link's MTU", fits)
}

// twinOf names another peer that has r's address, if there is one.
func (v *view) twinOf(r overlay.Route) string {
	for _, peer := range v.Peers {
		if peer.Name != r.Node && slices.Contains(peer.Addrs, r.Via) {
			return peer.Name
		}
	}
	return ""
}
