package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// A host may have 100,000 routes, so nothing here reads a whole table.

// Route is one of a namespace's routes, or its answer for one packet.
type Route struct {
	Dst netip.Prefix
	// Via is its next hop, if it has just one.
	Via netip.Addr
	// Source is the address that the namespace's own packets would have.
	Source netip.Addr
	// Index is that of its link, and 0 for a route that leads nowhere or many ways.
	Index, Metric, Table int
	// Local says that the destination is the namespace's own.
	Local bool
	// Discards says that there is no route, or that a route or a rule refuses the packet.
	Discards bool
}

// Query describes a packet to the routing rules. Only Dst's address is needed.
type Query struct {
	Protocol config.Protocol
	Src, Dst netip.AddrPort
	// In is the link that it came in by, or 0 for the namespace's own packet.
	// Out leaves only that link's routes to choose from.
	In, Out int
	Mark    uint32
}

// Lookup returns where the kernel would send a packet, as `ip route get` does.
// For one that comes in, that includes the reverse path filter.
func (n namespace) Lookup(q Query) (Route, error) { return n.askRoute(q, 0) }

// Match returns the entry that Lookup goes by.
func (n namespace) Match(q Query) (Route, error) { return n.askRoute(q, unix.RTM_F_FIB_MATCH) }

func (n namespace) askRoute(q Query, flags uint32) (Route, error) {
	dst, src := q.Dst.Addr(), q.Src.Addr()
	header := []byte{0: familyOf(dst.Is6()), 1: byte(dst.BitLen()), 2: byte(src.BitLen()), 7: 0}
	if dst.Is4() {
		flags |= unix.RTM_F_LOOKUP_TABLE // IPv6 always names the table, and refuses the flag
	}
	request := nlquery.Attrs(binary.NativeEndian.AppendUint32(header, flags)).Put(unix.RTA_DST, dst.AsSlice()...).
		PutNative(unix.RTA_IIF, uint32(q.In)).PutNative(unix.RTA_OIF, uint32(q.Out)).PutNative(unix.RTA_MARK, q.Mark)
	if src.IsValid() {
		request = request.Put(unix.RTA_SRC, src.AsSlice()...)
	}
	if q.Protocol == config.TCP || q.Protocol == config.UDP { // the kernel takes no SCTP here
		request = request.Put(unix.RTA_IP_PROTO, byte(q.Protocol)).
			Put(unix.RTA_SPORT, binary.BigEndian.AppendUint16(nil, q.Src.Port())...).Put(unix.RTA_DPORT, binary.BigEndian.AppendUint16(nil, q.Dst.Port())...)
	}
	reply, err := n.raw.Get(unix.RTM_GETROUTE, request)
	// EOPNOTSUPP is from a kernel with no IPv6.
	refusals := []unix.Errno{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EACCES, unix.EINVAL, unix.EXDEV, unix.EAGAIN, unix.ENODEV, unix.EOPNOTSUPP}
	if errno, _ := errors.AsType[unix.Errno](err); slices.Contains(refusals, errno) || err == nil && reply == nil {
		return Route{Discards: true}, nil
	} else if err != nil {
		return Route{Discards: true}, fmt.Errorf("look up the route to %s: %w", dst, err)
	}
	return parseRoute(reply), nil
}

func familyOf(ipv6 bool) byte {
	if ipv6 {
		return unix.AF_INET6
	}
	return unix.AF_INET
}

func parseRoute(message []byte) Route {
	family, bits, kind, attrs := message[0], message[1], message[7], nlquery.Attrs(message[unix.SizeofRtMsg:])
	number := func(attr uint16) int {
		if value := attrs.Get(attr); len(value) == 4 {
			return int(binary.NativeEndian.Uint32(value))
		}
		return 0
	}
	address := func(attr uint16) netip.Addr {
		addr, _ := netip.AddrFromSlice(attrs.Get(attr))
		return addr
	}
	dst := address(unix.RTA_DST)
	if !dst.IsValid() && family == unix.AF_INET6 {
		dst = netip.IPv6Unspecified()
	} else if !dst.IsValid() {
		dst = netip.IPv4Unspecified()
	}
	return Route{
		Dst: netip.PrefixFrom(dst, int(bits)), Via: address(unix.RTA_GATEWAY), Source: address(unix.RTA_PREFSRC),
		Index: number(unix.RTA_OIF), Metric: number(unix.RTA_PRIORITY), Table: number(unix.RTA_TABLE), Local: kind == unix.RTN_LOCAL,
		Discards: kind == unix.RTN_BLACKHOLE || kind == unix.RTN_UNREACHABLE || kind == unix.RTN_PROHIBIT,
	}
}

// SomeRoutes returns the first few routes of an RTN type, from any table, and by
// one link unless index is 0.
func (*Host) SomeRoutes(ipv6 bool, kind uint8, index int) ([]Route, error) {
	request := nlquery.Attrs{0: familyOf(ipv6), 7: kind, unix.SizeofRtMsg - 1: 0}
	if index != 0 {
		request = request.PutNative(unix.RTA_OIF, uint32(index))
	}
	replies, err := nlquery.Head(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, request)
	if err != nil {
		return nil, fmt.Errorf("list routes: %w", err)
	}
	var routes []Route
	for _, reply := range replies {
		routes = append(routes, parseRoute(reply))
	}
	return routes, nil
}

// RoutesByMark reports whether a routing rule of one family looks at packets' marks.
func (h *Host) RoutesByMark(ipv6 bool) (bool, error) {
	rules, err := nlquery.Whole(func() ([]netlink.Rule, error) { return h.nl.RuleList(int(familyOf(ipv6))) })
	if err != nil {
		return false, fmt.Errorf("list routing rules: %w", err)
	}
	return slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Mark != 0 || r.Mask != nil }), nil
}
