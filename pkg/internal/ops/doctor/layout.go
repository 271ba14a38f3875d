package doctor

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// layout is how the host is joined to the world.
type layout struct {
	links     []netlink.Link
	addresses []link.Address
	routes    []link.HostRoute
	// doors are the host's addresses on links that lead to other machines, the
	// default route's first.
	doors []door
}

type door struct {
	link   trace.Link
	prefix netip.Prefix
	// uplink says that the default route leaves here.
	uplink bool
}

// faraway stands for the internet. Reserved addresses would not do, as firewalls
// drop them. It is only ever compared with rules and routes.
func faraway(ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16([16]byte{0: 0x2a, 1: 0x0f, 15: 1})
	}
	return netip.AddrFrom4([4]byte{11, 0, 0, 1})
}

func readLayout(h *link.Host) (l layout, err error) {
	if l.links, err = h.Links(); err != nil {
		return l, err
	}
	if l.routes, err = h.Routes(); err != nil {
		return l, err
	}
	l.addresses, err = h.Addresses(0)
	uplinks := map[bool]trace.Link{false: traceLink(h.LinkToward(faraway(false))), true: traceLink(h.LinkToward(faraway(true)))}
	var others []door
	for _, a := range l.addresses {
		on := l.linkAt(a.Index)
		if on == nil || !a.Prefix.Addr().IsGlobalUnicast() {
			continue
		}
		if uplinks[a.Prefix.Addr().Is6()].Index == a.Index {
			l.doors = append(l.doors, door{traceLink(on), a.Prefix, true})
		} else if !a.Prefix.IsSingleIP() && l.leadsOut(on) {
			others = append(others, door{traceLink(on), a.Prefix, false})
		}
	}
	l.doors = append(l.doors, others...)
	return l, err
}

// leadsOut is false for a bridge of containers or virtual machines.
func (l layout) leadsOut(on netlink.Link) bool {
	if on.Attrs().Flags&net.FlagUp == 0 || on.Attrs().Flags&net.FlagLoopback != 0 || on.Type() == "dummy" {
		return false
	}
	return on.Type() != "bridge" || slices.ContainsFunc(l.links, func(port netlink.Link) bool {
		return port.Attrs().MasterIndex == on.Attrs().Index && port.Type() != "veth" && port.Type() != "tuntap"
	})
}

func (l layout) linkAt(index int) netlink.Link {
	if at := slices.IndexFunc(l.links, func(on netlink.Link) bool { return on.Attrs().Index == index }); at >= 0 {
		return l.links[at]
	}
	return nil
}

func (l layout) linkCalled(name string) netlink.Link {
	if at := slices.IndexFunc(l.links, func(on netlink.Link) bool { return on.Attrs().Name == name }); at >= 0 {
		return l.links[at]
	}
	return nil
}

func traceLink(on netlink.Link) trace.Link {
	if on == nil {
		return trace.Link{}
	}
	return trace.Link{Name: on.Attrs().Name, Index: on.Attrs().Index}
}

// doorsAt returns the doors with an address, or with 0.0.0.0 or :: all of a family.
func (l layout) doorsAt(addr netip.Addr) []door {
	return slices.DeleteFunc(slices.Clone(l.doors), func(d door) bool {
		return d.prefix.Addr().Is6() != addr.Is6() || !addr.IsUnspecified() && d.prefix.Addr() != addr
	})
}

// peers returns machines beyond d: a neighbour, and past an uplink a distant one.
func (d door) peers() []netip.Addr {
	var peers []netip.Addr
	if next, prev := d.prefix.Addr().Next(), d.prefix.Addr().Prev(); d.prefix.Contains(next.Next()) {
		peers = append(peers, next)
	} else if d.prefix.Contains(prev) {
		peers = append(peers, prev)
	}
	if d.uplink || peers == nil {
		peers = append(peers, faraway(d.prefix.Addr().Is6()))
	}
	return peers
}

// anyAddress returns 0.0.0.0 or ::, in addr's family.
func anyAddress(addr netip.Addr) netip.Addr { return netip.PrefixFrom(addr, 0).Masked().Addr() }
