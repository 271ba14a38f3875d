package nlquery

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// RouteFilter picks routes. A field that is zero picks any.
type RouteFilter struct {
	Table, Type uint8
	// Link is the index of a link that the route leaves by.
	Link int
}

// Destinations returns the prefixes of the routes that f picks, on a socket of
// NETLINK_ROUTE. The kernel does the picking, where the library would fetch and
// parse every route of a router's table.
func (c *Conn) Destinations(f RouteFilter) ([]netip.Prefix, error) {
	var prefixes []netip.Prefix
	for family, unspecified := range map[uint8]netip.Addr{unix.AF_INET: netip.IPv4Unspecified(), unix.AF_INET6: netip.IPv6Unspecified()} {
		request := Attrs((&nl.RtMsg{RtMsg: unix.RtMsg{Family: family, Table: f.Table, Type: f.Type}}).Serialize())
		if f.Link != 0 {
			request = request.PutNative(unix.RTA_OIF, uint32(f.Link))
		}
		replies, err := c.Dump(unix.RTM_GETROUTE, request)
		if err != nil && !errors.Is(err, unix.ENOENT) { // there is no such table
			return nil, fmt.Errorf("list routes: %w", err)
		}
		for _, reply := range replies {
			// A kernel without IPv6 answers for the families that it has.
			if len(reply) < unix.SizeofRtMsg || reply[0] != family {
				continue
			}
			addr, ok := netip.AddrFromSlice(Attrs(reply[unix.SizeofRtMsg:]).Get(unix.RTA_DST))
			if !ok {
				addr = unspecified
			}
			prefixes = append(prefixes, netip.PrefixFrom(addr, int(nl.DeserializeRtMsg(reply).Dst_len)))
		}
	}
	return prefixes, nil
}
