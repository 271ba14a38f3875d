package nat

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// NAT is decided on a flow's first packet, and a UDP or SCTP sender with a fixed
// source port is one flow for ever. So when a port changes hands, its flows must go.
//
// Finding them walks the whole conntrack table. For UDP, seen.go says when that can be skipped.

// Redirect makes flows that began before added was published follow it.
func (t *Tables) Redirect(added []Element) error {
	used, err := t.mayHaveFlows(ofProtocol(added, config.UDP))
	if err != nil {
		return err
	}
	if err := t.redirect(config.UDP, used); err != nil {
		return err
	}
	return t.redirect(config.SCTP, ofProtocol(added, config.SCTP))
}

func (t *Tables) redirect(protocol config.Protocol, added []Element) error {
	if len(added) == 0 {
		return nil
	}
	local, err := localAddresses()
	if err != nil {
		return err
	}
	var patterns []pattern
	for _, e := range added {
		if b, _ := e.Binding(); b.Host.Addr().Is4() {
			for _, addr := range answersOn(b.Host.Addr(), local) {
				patterns = append(patterns, pattern{to: netip.AddrPortFrom(addr, b.Host.Port())})
			}
		}
	}
	published := bySlot(added)
	return t.forget(protocol, familiesOf(added), patterns, func(f flow) bool { return ipconv.Contains(local, f.to.Addr()) && astray(protocol, f, published) })
}

// ofProtocol returns the elements that publish a port of protocol.
func ofProtocol(elements []Element, protocol config.Protocol) []Element {
	var found []Element
	for _, e := range elements {
		if b, ok := e.Binding(); ok && b.Protocol == protocol {
			found = append(found, e)
		}
	}
	return found
}

// answersOn returns the local IPv4 addresses at which a port published on host
// takes traffic. Past mostPatterns it may leave some out.
func answersOn(host netip.Addr, local []netip.Prefix) []netip.Addr {
	if !host.IsUnspecified() {
		return slices.DeleteFunc([]netip.Addr{host}, func(netip.Addr) bool { return !ipconv.Contains(local, host) })
	}
	addrs := slices.Clone(config.Localhosts)
	for _, p := range local {
		for addr := p.Addr(); addr.Is4() && !addr.IsLoopback() && p.Contains(addr) && len(addrs) <= mostPatterns; addr = addr.Next() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Forget ends the flows to and from the targets of elements, which are no
// longer published. A flow that a container began counts too: its peer reaches
// the published port through it.
//
// A kernel that cannot list flows is no error here, or no container could ever go.
func (t *Tables) Forget(removed []Element) error {
	for _, protocol := range []config.Protocol{config.UDP, config.SCTP} {
		if err := t.forgetTargets(protocol, ofProtocol(removed, protocol)); errors.Is(err, errNoFlowModule) {
			journal.Failure("end the flows of a withdrawn port: %v", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (t *Tables) forgetTargets(protocol config.Protocol, removed []Element) error {
	targets := map[netip.AddrPort]bool{}
	var patterns []pattern
	for _, e := range removed {
		b, _ := e.Binding()
		if b.Target.Addr().Is4() && !targets[b.Target] {
			patterns = append(patterns, pattern{target: b.Target, status: nft.StatusDNAT}, pattern{from: b.Target, status: nft.StatusSNAT})
		}
		targets[b.Target] = true
	}
	return t.forget(protocol, familiesOf(removed), patterns, func(f flow) bool {
		return targets[f.target] && f.target != f.to || targets[f.from] && f.from != f.via
	})
}

// Resume catches up with the flows that began while the table was missing: it
// ends those that lack the NAT they should have, and notes the ports of the rest.
func (t *Tables) Resume(networks []*kernel.Network) error {
	sets := portMaps()
	for _, n := range networks {
		for _, set := range memberSets(n) {
			sets = append(sets, set.Name)
		}
	}
	published, err := t.list(sets...)
	if err != nil {
		return err
	}
	local, err := localAddresses()
	if err != nil {
		return err
	}
	var ports []uint16
	err = t.forget(config.UDP, families, nil, func(f flow) bool {
		if !ipconv.Contains(local, f.to.Addr()) {
			return f.via == f.from && wantsMasquerade(f, networks, published)
		}
		ports = append(ports, f.to.Port())
		return astray(config.UDP, f, published)
	})
	if err == nil {
		err = t.redirect(config.SCTP, ofProtocol(slices.Collect(maps.Values(published)), config.SCTP))
	}
	if err != nil {
		return err
	}
	return t.noteFlows(ports)
}

// astray reports whether a flow to a local address misses the port published there.
func astray(protocol config.Protocol, f flow, published map[Slot]Element) bool {
	addr := f.to.Addr()
	e, ok := published[familyOf(addr).slot(protocol, addr, f.to.Port())]
	if !ok && Covers(addr) {
		e = published[familyOf(addr).slot(protocol, netip.Addr{}, f.to.Port())]
	}
	b, ok := e.Binding()
	return ok && b.Target != f.target
}

func wantsMasquerade(f flow, networks []*kernel.Network, elements map[Slot]Element) bool {
	family := familyOf(f.from.Addr())
	return slices.ContainsFunc(networks, func(n *kernel.Network) bool {
		_, member := elements[memberSlot(n.Network, f.from.Addr())]
		return n.Link.Masquerade && (member || !n.Shared()) && ipconv.Contains(n.Prefixes(family.IPv6), f.from.Addr()) &&
			!ipconv.Contains(unmasqueraded(n, family), f.target.Addr())
	})
}

func bySlot(elements []Element) map[Slot]Element {
	indexed := make(map[Slot]Element, len(elements))
	for _, e := range elements {
		indexed[e.Slot] = e
	}
	return indexed
}

func familiesOf(elements []Element) []family {
	return slices.DeleteFunc(slices.Clone(families), func(f family) bool {
		return !slices.ContainsFunc(elements, func(e Element) bool { return e.set == f.portMap(false) || e.set == f.portMap(true) })
	})
}

// localAddresses returns what "fib daddr type local" matches.
func localAddresses() ([]netip.Prefix, error) {
	conn, err := nlquery.Dial(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Destinations(nlquery.RouteFilter{Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL})
}
