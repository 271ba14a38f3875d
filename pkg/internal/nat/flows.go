package nat

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// NAT is decided on a flow's first packet, and a UDP sender with a fixed source
// port is one flow for ever. So when a port changes hands, its flows must go.
//
// Listing flows walks the whole conntrack table, which takes longer than all the
// rest of an ADD. seenSet says when it can be skipped.

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	conntrackGet    = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
	conntrackDelete = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_DELETE
	attrFilter      = 25
	attrFilterOrig  = 1
	filterProtocol  = 1 << 3
	filterPort      = 1 << 5
)

// flow is a UDP entry in conntrack.
type flow struct {
	from, to netip.AddrPort
	// via is where replies go, and target where they come from: from and to, after NAT.
	via, target netip.AddrPort
}

// Redirect makes flows that began before added was published follow it.
func (t *Tables) Redirect(added []Element) error {
	var probes []Element
	for _, e := range added {
		if b, ok := e.Binding(); ok && b.Protocol == config.UDP {
			probes = append(probes, seenElement(b.Host.Port()))
		}
	}
	seen, err := t.Holders(probes)
	if err != nil || len(seen) == 0 {
		return err
	}
	local, err := localAddresses()
	if err != nil {
		return err
	}
	var onlyPort uint16
	if len(seen) == 1 {
		for slot := range seen {
			onlyPort = binary.BigEndian.Uint16([]byte(slot.key))
		}
	}
	published := bySlot(added)
	return t.forget(familiesOf(added), onlyPort, func(f flow) bool { return local(f.to.Addr()) && astray(f, published) })
}

// Forget ends the flows to and from the targets of elements, which are no
// longer published. A flow that a container began counts too: its peer reaches
// the published port through it.
func (t *Tables) Forget(removed []Element) error {
	removed = slices.DeleteFunc(slices.Clone(removed), func(e Element) bool {
		b, _ := e.Binding()
		return b.Protocol != config.UDP
	})
	targets := map[netip.AddrPort]bool{}
	for _, e := range removed {
		b, _ := e.Binding()
		targets[b.Target] = true
	}
	return t.forget(familiesOf(removed), 0, func(f flow) bool {
		return targets[f.target] && f.target != f.to || targets[f.from] && f.from != f.via
	})
}

// Resume catches up with the flows that began while the table was missing: it
// ends those that lack the NAT they should have, and notes the rest in seenSet.
func (t *Tables) Resume(networks []*state.Network) error {
	published, err := t.Elements()
	if err != nil {
		return err
	}
	local, err := localAddresses()
	if err != nil {
		return err
	}
	ports := map[uint16]bool{}
	err = t.forget(families, 0, func(f flow) bool {
		if !local(f.to.Addr()) {
			return f.via == f.from && wantsMasquerade(f, networks)
		}
		ports[f.to.Port()] = true
		return astray(f, published)
	})
	if err != nil {
		return err
	}
	var notes []Element
	for port := range ports {
		notes = append(notes, seenElement(port))
	}
	return t.Change(nil, notes)
}

func seenElement(port uint16) Element {
	return Element{Slot: Slot{seenSet, string(binary.BigEndian.AppendUint16(nil, port))}}
}

// astray reports whether a flow to a local address misses the port published there.
func astray(f flow, published map[Slot]Element) bool {
	addr := f.to.Addr()
	e, ok := published[familyOf(addr).slot(config.UDP, addr, f.to.Port())]
	if !ok && Covers(addr) {
		e = published[familyOf(addr).slot(config.UDP, netip.Addr{}, f.to.Port())]
	}
	b, ok := e.Binding()
	return ok && b.Target != f.target
}

func wantsMasquerade(f flow, networks []*state.Network) bool {
	family := familyOf(f.from.Addr())
	return slices.ContainsFunc(networks, func(n *state.Network) bool {
		return n.Link.Masquerade && within(n.Prefixes(family.ipv6), f.from.Addr()) && !within(unmasqueraded(n, family), f.target.Addr())
	})
}

func within(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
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

// localAddresses returns the test that "fib daddr type local" makes.
func localAddresses() (func(netip.Addr) bool, error) {
	routes, err := netlinksafe.RouteListFiltered(netlink.FAMILY_ALL,
		&netlink.Route{Table: unix.RT_TABLE_LOCAL, Type: unix.RTN_LOCAL}, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_TYPE)
	if err != nil {
		return nil, fmt.Errorf("list local addresses: %w", err)
	}
	var local []netip.Prefix
	for _, route := range routes {
		if route.Dst != nil {
			local = append(local, ipconv.Prefix(*route.Dst))
		}
	}
	return func(addr netip.Addr) bool { return within(local, addr) }, nil
}

// forget deletes the UDP flows that stale picks, among those to port if it is not 0.
func (t *Tables) forget(families []family, port uint16, stale func(flow) bool) error {
	if len(families) == 0 || conntrackIsEmpty() {
		return nil
	}
	for _, f := range families {
		var deletions []nlquery.Attrs
		err := t.reader.Stream(conntrackGet, flowRequest(f, port), func(reply []byte) {
			attrs := nlquery.NetfilterAttrs(reply)
			orig := attrs.Get(nl.CTA_TUPLE_ORIG)
			if orig.Get(nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM).Number() != unix.IPPROTO_UDP {
				return // before Linux 5.8 the kernel does not filter
			}
			var found flow
			found.from, found.to = parseTuple(orig)
			found.target, found.via = parseTuple(attrs.Get(nl.CTA_TUPLE_REPLY))
			if stale(found) {
				request := nlquery.NetfilterHeader(f.proto).Nest(nl.CTA_TUPLE_ORIG, orig).Put(nl.CTA_ID, attrs.Get(nl.CTA_ID)...)
				if zone := attrs.Get(nl.CTA_ZONE); zone != nil {
					request = request.Put(nl.CTA_ZONE, zone...)
				}
				deletions = append(deletions, request)
			}
		})
		if err != nil {
			return fmt.Errorf("list UDP flows: %w", err)
		}
		for _, request := range deletions {
			if err := t.reader.Change(conntrackDelete, request); err != nil && !errors.Is(err, unix.ENOENT) {
				return fmt.Errorf("end a UDP flow: %w", err)
			}
		}
	}
	return nil
}

func conntrackIsEmpty() bool {
	count, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	return string(count) == "0\n"
}

func flowRequest(f family, port uint16) nlquery.Attrs {
	fields, proto := uint32(filterProtocol), nlquery.Attrs{}.Put(nl.CTA_PROTO_NUM, unix.IPPROTO_UDP)
	if port != 0 {
		fields, proto = fields|filterPort, proto.Put(nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, port)...)
	}
	return nlquery.NetfilterHeader(f.proto).
		Nest(nl.CTA_TUPLE_ORIG, nlquery.Attrs{}.Nest(nl.CTA_TUPLE_PROTO, proto)).
		Nest(attrFilter, nlquery.Attrs{}.PutNative(attrFilterOrig, fields))
}

func parseTuple(tuple nlquery.Attrs) (src, dst netip.AddrPort) {
	end := func(ipv4, ipv6, port uint16) netip.AddrPort {
		raw := tuple.Get(nl.CTA_TUPLE_IP, ipv4)
		if raw == nil {
			raw = tuple.Get(nl.CTA_TUPLE_IP, ipv6)
		}
		addr, _ := netip.AddrFromSlice(raw)
		return netip.AddrPortFrom(addr, uint16(tuple.Get(nl.CTA_TUPLE_PROTO, port).Number()))
	}
	return end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
}
