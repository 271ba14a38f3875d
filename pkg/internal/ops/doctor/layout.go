package doctor

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// layout is how the host is joined to the world.
type layout struct {
	links     []netlink.Link
	byIndex   map[int]netlink.Link
	byName    map[string]netlink.Link
	addresses []link.Address
	// external has the default route's first.
	external []externalAddress
}

// externalAddress is an address of the host's at which other machines reach it.
type externalAddress struct {
	link   trace.Link
	prefix netip.Prefix
	// uplink says that the default route leaves here.
	uplink bool
	// label follows the name of a flow, as in "8080/tcp by eth1". It is empty for the uplink.
	label string
	// peers are machines beyond it: a neighbour or one that is routed there, and a
	// distant one if the host answers the internet by this link.
	peers []netip.Addr
}

// packet returns the first one of a peer's connection to a port at x.
func (x externalAddress) packet(protocol config.Protocol, peer netip.Addr, port uint16) trace.Packet {
	return trace.Packet{Protocol: protocol, Src: netip.AddrPortFrom(peer, clientPort), Dst: netip.AddrPortFrom(x.prefix.Addr(), port), In: x.link, ToHost: true}
}

// faraway stands for the internet. Reserved addresses would not do, as firewalls
// drop them. It is only ever compared with rules and routes.
func faraway(ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16([16]byte{0: 0x2a, 1: 0x0f, 15: 1})
	}
	return netip.AddrFrom4([4]byte{11, 0, 0, 1})
}

func (e *exam) readLayout() (err error) {
	h := e.host.Links()
	if e.links, err = h.Links(); err != nil {
		return err
	}
	e.byIndex, e.byName = map[int]netlink.Link{}, map[string]netlink.Link{}
	for _, on := range e.links {
		e.byIndex[on.Attrs().Index], e.byName[on.Attrs().Name] = on, on
	}
	if e.addresses, err = h.Addresses(0); err != nil {
		return err
	}
	var floating, others []externalAddress
	for _, a := range e.addresses {
		on, addr := e.byIndex[a.Index], a.Prefix.Addr()
		if on == nil || !addr.IsGlobalUnicast() {
			continue
		}
		x := externalAddress{link: traceLink(on), prefix: a.Prefix, uplink: e.lookup(towards(faraway(addr.Is6()))).Index == a.Index}
		if x.uplink {
			x.peers = append(e.neighbour(a.Prefix), faraway(addr.Is6()))
			e.external = append(e.external, x)
		} else if routed, ok := e.floating(on, addr); ok {
			floating = append(floating, routed)
		} else if e.leadsOut(on) && !e.isGateway(addr) {
			if x.label, x.peers = " by "+x.link.Name, e.peersBeyond(x); x.peers != nil {
				others = append(others, x)
			}
		}
	}
	e.external = slices.Concat(e.external, floating, others)
	return nil
}

// floating returns an address on lo or on a dummy link, as routed hosts have them, as one
// of the uplink's. Of the many there may be, only the host's own source and those of ports count.
func (e *exam) floating(on netlink.Link, addr netip.Addr) (externalAddress, bool) {
	if on.Attrs().Flags&net.FlagLoopback == 0 && on.Type() != "dummy" {
		return externalAddress{}, false
	}
	world := faraway(addr.Is6())
	if e.lookup(towards(world)).Source != addr && !slices.ContainsFunc(e.view.Attachments, func(a attach.Attachment) bool { return publishesOn(a.Record, addr) }) {
		return externalAddress{}, false
	}
	by := e.routeLink(fromTo(addr, world))
	return externalAddress{link: by, prefix: ipconv.Single(addr), uplink: true, peers: append(e.neighbour(e.addressOn(by, addr.Is6())), world)}, by.Index != 0
}

func publishesOn(r *store.Record, addrs ...netip.Addr) bool {
	return slices.ContainsFunc(r.Ports, func(run kernel.PortRun) bool { return slices.Contains(addrs, run.HostIP) })
}

// neighbour returns an address beside the host's own in its subnet, if there is room for one.
func (e *exam) neighbour(own netip.Prefix) []netip.Addr {
	for next := own.Addr().Next(); own.Contains(next.Next()) || own.Contains(next) && own.Bits() == next.BitLen()-1; next = next.Next() {
		if !e.isOwn(next) && e.holder(next) == nil {
			return []netip.Addr{next}
		}
	}
	if prev := own.Addr().Prev(); own.Contains(prev) && !e.isOwn(prev) {
		return []netip.Addr{prev}
	}
	return nil
}

// peersBeyond finds machines past a link that is not the uplink. A VPN's link has
// no subnet, and only its routes show where it leads.
func (e *exam) peersBeyond(x externalAddress) []netip.Addr {
	peers, ipv6 := e.neighbour(x.prefix), x.prefix.Addr().Is6()
	if peers == nil {
		routes, err := e.host.Links().SomeRoutes(ipv6, unix.RTN_UNICAST, x.link.Index)
		e.failed(err)
		for _, r := range routes {
			peer := firstIn(r.Dst)
			if peers == nil && peer.IsGlobalUnicast() && !e.isOwn(peer) && e.lookup(towards(peer)).Index == x.link.Index {
				peers = append(peers, peer)
			}
		}
	}
	if e.routeLink(fromTo(x.prefix.Addr(), faraway(ipv6))) == x.link {
		peers = append(peers, faraway(ipv6))
	}
	return peers
}

// firstIn returns an address of a subnet that a machine may have.
func firstIn(subnet netip.Prefix) netip.Addr {
	if next := subnet.Addr().Next(); subnet.Contains(next) {
		return next
	}
	return subnet.Addr()
}

// isGateway reports whether addr is the host's end of a link to containers alone.
func (e *exam) isGateway(addr netip.Addr) bool {
	return slices.ContainsFunc(e.view.Networks, func(n *kernel.Network) bool {
		return !n.LAN() && slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return s.Gateway == addr || s.Prefix.Contains(addr) && n.Bridge == "" })
	})
}

// holder returns the live attachment that has addr, or nil.
func (e *exam) holder(addr netip.Addr) *store.Record {
	for _, a := range e.view.Attachments {
		if a.Life == attach.Alive && a.Holds(addr) {
			return a.Record
		}
	}
	return nil
}

func (l layout) isOwn(addr netip.Addr) bool {
	return addr.IsLoopback() || slices.ContainsFunc(l.addresses, func(a link.Address) bool { return a.Prefix.Addr() == addr })
}

func (l layout) isNeighbour(on trace.Link, addr netip.Addr) bool {
	return slices.ContainsFunc(l.addresses, func(a link.Address) bool { return a.Index == on.Index && a.Prefix.Contains(addr) })
}

// addressOn returns the host's first address of a family on a link, if it has one.
func (l layout) addressOn(on trace.Link, ipv6 bool) netip.Prefix {
	for _, a := range l.addresses {
		if addr := a.Prefix.Addr(); a.Index == on.Index && addr.Is6() == ipv6 && addr.IsGlobalUnicast() {
			return a.Prefix
		}
	}
	return netip.Prefix{}
}

// leadsOut is false for a link with no carrier, and for a bridge of containers or virtual machines.
func (l layout) leadsOut(on netlink.Link) bool {
	if on.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 || on.Attrs().Flags&net.FlagLoopback != 0 || on.Type() == "dummy" {
		return false
	}
	return on.Type() != "bridge" || slices.ContainsFunc(l.links, func(port netlink.Link) bool {
		return port.Attrs().MasterIndex == on.Attrs().Index && port.Type() != "veth" && port.Type() != "tuntap"
	})
}

// routeLink returns the link by which the host would send a packet, or the zero Link.
func (e *exam) routeLink(q link.Query) trace.Link { return traceLink(e.byIndex[e.lookup(q).Index]) }

func traceLink(on netlink.Link) trace.Link {
	if on == nil {
		return trace.Link{}
	}
	return trace.Link{Name: on.Attrs().Name, Index: on.Attrs().Index}
}

// externalAt returns the external addresses that are addr, or for 0.0.0.0 or :: all of a family.
func (l layout) externalAt(addr netip.Addr) []externalAddress {
	return slices.DeleteFunc(slices.Clone(l.external), func(x externalAddress) bool {
		return x.prefix.Addr().Is6() != addr.Is6() || !addr.IsUnspecified() && x.prefix.Addr() != addr
	})
}

// anyAddress returns 0.0.0.0 or ::, in addr's family.
func anyAddress(addr netip.Addr) netip.Addr { return netip.PrefixFrom(addr, 0).Masked().Addr() }
