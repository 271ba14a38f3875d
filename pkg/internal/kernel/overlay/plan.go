package overlay

import (
	"fmt"
	"net/netip"
	"slices"
)

// Route leads one subnet to its node.
type Route struct {
	Subnet netip.Prefix `json:"subnet"`
	Node   string       `json:"node"`
	NodeID string       `json:"nodeID,omitzero"`
	// Via is the node's address.
	Via    netip.Addr `json:"via"`
	Tunnel bool       `json:"tunnel,omitzero"`
	// Asked says that it uses the tunnel only because the peer does.
	Asked bool `json:"asked,omitzero"`
	// Obstacle says why the host cannot have the route, and what to do. It is empty if it can.
	Obstacle string `json:"obstacle,omitzero"`
	Cause    Cause  `json:"cause,omitzero"`
}

// Way returns the way that r is for.
func (r Route) Way() Way { return Way{Node{Name: r.Node, ID: r.NodeID}.Key(), r.Subnet.Addr().Is6()} }

// Plan is what a Config comes to on this host.
type Plan struct {
	// MTU is the pods'.
	MTU    int
	Routes []Route
	// Obstructed are the routes that the host cannot have.
	Obstructed []Route
	// Unrouted are those that Never leaves to the network's routers.
	Unrouted []Route
	Uplink   Uplink

	config Config
	facts  facts
}

// Uplink is what the guard table needs to know of the host. The zero value leaves
// out the rules that follow from it.
type Uplink struct {
	// addrs are the node's addresses that the host has, and gateways those of its subnets.
	addrs, gateways []netip.Addr
	// links lead to the other nodes.
	links []string
	// clashing are the peers' subnets that hold an address of this host's networks.
	clashing []netip.Prefix
	// room is the largest packet that the tunnel carries whole, if that is under the pods' MTU.
	room int
}

// Addr returns the address of a family that this node sends to other nodes from.
func (u Uplink) Addr(ipv6 bool) netip.Addr { return first(u.addrs, ipv6) }

// Gateway returns this node's gateway of a family, or the zero value until a bridge has it.
func (u Uplink) Gateway(ipv6 bool) netip.Addr { return first(u.gateways, ipv6) }

// MinMTU6 is the least MTU that IPv6 allows.
const MinMTU6 = 1280

// What VXLAN adds to a packet: an IP header, UDP, its own, and Ethernet.
const (
	overhead4 = 20 + 8 + 8 + 14
	overhead6 = 40 + 8 + 8 + 14
)

// Survey reads the host's addresses and routes, and plans for c. It changes nothing.
func Survey(c Config) (*Plan, error) {
	h, err := open()
	if err != nil {
		return nil, err
	}
	defer h.nl.Close()
	p := &Plan{config: c}
	if p.facts, err = h.facts(c.Cluster); err != nil {
		return nil, err
	}
	p.Uplink = Uplink{addrs: p.facts.addrs(), gateways: p.facts.gateways(c.Self.Subnets)}
	p.chooseRoutes()
	links, err := h.linksTo(slices.Concat(p.Routes, p.Unrouted), p.Uplink)
	if err != nil {
		return nil, err
	}
	for name := range links {
		p.Uplink.links = append(p.Uplink.links, name)
	}
	slices.Sort(p.Uplink.links)
	return p, p.chooseMTU(links)
}

func (p *Plan) chooseRoutes() {
	owners := map[netip.Prefix]string{}
	for _, peer := range p.config.Peers {
		for _, subnet := range peer.Subnets {
			owners[subnet] = peer.Name
		}
	}
	for _, peer := range p.config.Peers {
		for _, subnet := range peer.Subnets {
			if _, held := p.facts.reserved.within(subnet); held {
				p.Uplink.clashing = append(p.Uplink.clashing, subnet)
			}
			r, routed := p.route(peer, subnet)
			switch r.Cause, r.Obstacle = p.obstacle(r, owners[subnet]); {
			case !routed && !r.Via.IsValid():
			case r.Obstacle != "":
				p.Obstructed = append(p.Obstructed, r)
			case routed:
				p.Routes = append(p.Routes, r)
			default:
				p.Unrouted = append(p.Unrouted, r)
			}
		}
	}
}

// route chooses the way to a subnet. It reports false if that is left to routers.
func (p *Plan) route(peer Node, subnet netip.Prefix) (Route, bool) {
	c, ipv6 := p.config, subnet.Addr().Is6()
	r := Route{Subnet: subnet, Node: peer.Name, NodeID: peer.ID, Via: first(peer.Addrs, ipv6)}
	own := p.facts.local(ipv6)
	near := own.prefix.Contains(r.Via)
	if c.Mode == Never {
		return r, near
	}
	if c.Mode == Auto && near && own.resolves {
		if r.Asked = c.Asked[r.Way()]; !r.Asked {
			return r, true
		}
	}
	r.Tunnel, r.Via = true, first(peer.Addrs, c.tunnelsOver6())
	return r, true
}

func (p *Plan) obstacle(r Route, owner string) (Cause, string) {
	const otherSubnet = "give that node a subnet that nothing else uses"
	c := p.config
	if slices.Contains(c.Self.Addrs, r.Via) || holds(p.facts.own, r.Via) {
		return SameAddress, fmt.Sprintf("that node has this node's address, %s; if it is this machine's old name, delete it, "+
			"and otherwise give each node an address of its own with %s", r.Via, c.AddressSetting)
	}
	if used, held := p.facts.reserved.within(r.Subnet); held {
		return SubnetClash, fmt.Sprintf("the subnet holds %s, %s; %s", used.addr, used.what, otherSubnet)
	}
	switch {
	case c.overlapsSelf(r.Subnet):
		return SubnetClash, "the subnet overlaps this node's; " + otherSubnet
	case owner != r.Node:
		return SubnetClash, fmt.Sprintf("the newer node %s has the same subnet; delete the older node, or %s", owner, otherSubnet)
	case !r.Via.IsValid():
		return NoAddress, "that node has no address in the tunnel's family; give it one with " + c.AddressSetting
	}
	return "", ""
}

// chooseMTU takes the MTUs of the ways to the other nodes. It leaves room for the
// tunnel before any node needs it, since a running pod's MTU cannot follow.
func (p *Plan) chooseMTU(links map[string]int) error {
	c, room := p.config, maxMTU
	for _, mtu := range links {
		room = min(room, mtu)
	}
	if len(links) == 0 {
		room = p.facts.likelyMTU
	}
	switch {
	case c.Mode == Never:
	case c.tunnelsOver6():
		room -= overhead6
	default:
		room -= overhead4
	}
	least := 0
	if slices.ContainsFunc(c.Self.Subnets, func(s netip.Prefix) bool { return s.Addr().Is6() }) {
		least = MinMTU6
	}
	if p.MTU = c.MTU; p.MTU == 0 {
		p.MTU = max(room, least)
	}
	if p.MTU < least {
		return fmt.Errorf("--mtu is %d, and this node's IPv6 subnet needs %d or more", p.MTU, least)
	}
	if room < p.MTU {
		p.Uplink.room = room
	}
	return nil
}
