package nat

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	conntrackGet        = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
	conntrackDelete     = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_DELETE
	conntrackStatistics = unix.NFNL_SUBSYS_CTNETLINK<<8 | 5
	attrFilter          = 25
	attrFilterOrig      = 1
	attrFilterReply     = 2
	attrStatusMask      = 26
	tcpPickedUp         = 0x08 // IP_CT_TCP_FLAG_BE_LIBERAL

	filterSrc, filterDst         = 1 << 0, 1 << 1
	filterProtocol               = 1 << 3
	filterSrcPort, filterDstPort = 1 << 4, 1 << 5
)

// flow is an entry in conntrack.
type flow struct {
	from, to netip.AddrPort
	// via is where replies go, and target where they come from: from and to, after NAT.
	via, target netip.AddrPort
	// guessed says that conntrack missed its TCP handshake, and took the first sender for the client.
	guessed bool
}

// A pattern picks the IPv4 flows that have one given end, and the given bits of status.
type pattern struct {
	from, to, target netip.AddrPort
	status           uint32
}

// anyProtocol stands for every protocol. Patterns then go by address alone.
const anyProtocol = 0

// mostPatterns is where one listing becomes cheaper than a flush for each.
const mostPatterns = 8

// ForgetAddresses ends every flow that has one of addrs at either end.
func (t *Tables) ForgetAddresses(addrs []netip.Addr) error {
	var patterns []pattern
	for _, addr := range addrs {
		if end := netip.AddrPortFrom(addr, 0); addr.Is4() {
			patterns = append(patterns, pattern{from: end}, pattern{target: end})
		}
	}
	return t.forget(anyProtocol, familiesAmong(addrs), patterns, func(f flow) bool {
		return slices.Contains(addrs, f.from.Addr()) || slices.Contains(addrs, f.target.Addr())
	})
}

// ForgetFlowsTo ends the flows that others have begun to addrs. For IPv4 that is
// one walk of the kernel's table, where ForgetAddresses takes two.
func (t *Tables) ForgetFlowsTo(addrs []netip.Addr) error {
	var patterns []pattern
	for _, addr := range addrs {
		if addr.Is4() {
			patterns = append(patterns, pattern{target: netip.AddrPortFrom(addr, 0)})
		}
	}
	return t.forget(anyProtocol, familiesAmong(addrs), patterns, func(f flow) bool { return slices.Contains(addrs, f.target.Addr()) })
}

// ForgetGuesses ends the TCP flows between two of addrs whose direction conntrack has
// guessed. A policy would believe the guess. With no flow, it judges both directions.
func (t *Tables) ForgetGuesses(addrs []netip.Addr) error {
	return t.forget(config.TCP, familiesAmong(addrs), nil, func(f flow) bool {
		return f.guessed && f.from == f.via && slices.Contains(addrs, f.from.Addr()) && slices.Contains(addrs, f.to.Addr())
	})
}

func familiesAmong(addrs []netip.Addr) []family {
	return slices.DeleteFunc(slices.Clone(families), func(f family) bool {
		return !slices.ContainsFunc(addrs, func(addr netip.Addr) bool { return addr.Is6() == f.IPv6 })
	})
}

// errNoFlowModule is what the kernel means by EINVAL when it lacks the module.
var errNoFlowModule = cnierr.New(types.ErrPluginNotAvailable,
	"the kernel cannot load the module nf_conntrack_netlink, without which open flows do not follow a port; install it and allow it to load")

// CanListFlows has the kernel load nf_conntrack_netlink, and reports whether it could.
func (t *Tables) CanListFlows() bool {
	_, err := t.reader.Get(conntrackStatistics, nlquery.NetfilterHeader(unix.AF_UNSPEC))
	return !errors.Is(err, unix.EINVAL)
}

// forget deletes the flows that stale picks. Patterns, if there are any, stand
// in for it among the IPv4 flows. They may also pick flows of the same port that
// were right, which their next packet sets up again.
func (t *Tables) forget(protocol config.Protocol, families []family, patterns []pattern, stale func(flow) bool) error {
	if len(families) == 0 || conntrackIsEmpty() {
		return nil
	}
	for _, f := range families {
		if !f.IPv6 && t.flush(protocol, patterns) {
			continue
		}
		var deletions []nlquery.Attrs
		err := t.reader.Stream(conntrackGet, pattern{}.request(f, protocol), func(reply []byte) {
			attrs := nlquery.NetfilterAttrs(reply)
			orig := attrs.Get(nl.CTA_TUPLE_ORIG)
			if protocol != anyProtocol && orig.Get(nl.CTA_TUPLE_PROTO, nl.CTA_PROTO_NUM).Number() != uint64(protocol) {
				return // before Linux 5.8 the kernel does not filter
			}
			var found flow
			found.from, found.to = parseTuple(orig)
			found.target, found.via = parseTuple(attrs.Get(nl.CTA_TUPLE_REPLY))
			flags := attrs.Get(nl.CTA_PROTOINFO, nl.CTA_PROTOINFO_TCP, nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL)
			found.guessed = len(flags) > 0 && flags[0]&tcpPickedUp != 0
			if stale(found) {
				request := nlquery.NetfilterHeader(f.Proto).Nest(nl.CTA_TUPLE_ORIG, orig).Put(nl.CTA_ID, attrs.Get(nl.CTA_ID)...)
				if zone := attrs.Get(nl.CTA_ZONE); zone != nil {
					request = request.Put(nl.CTA_ZONE, zone...)
				}
				deletions = append(deletions, request)
			}
		})
		if errors.Is(err, unix.EINVAL) && !t.CanListFlows() {
			return errNoFlowModule
		} else if err != nil {
			return fmt.Errorf("list flows: %w", err)
		}
		for _, request := range deletions {
			if err := t.reader.Change(conntrackDelete, request); err != nil && !errors.Is(err, unix.ENOENT) {
				return fmt.Errorf("end a flow: %w", err)
			}
		}
	}
	return nil
}

// flush has the kernel delete the flows that patterns pick, and reports whether it
// did. That takes a fraction of a listing's time, which locks every bucket.
//
// A kernel that cannot flush by filter takes the request for one flow, finds half
// of it missing, and refuses. Some that can have their test of IPv6 addresses
// the wrong way round, so patterns are for IPv4 only. None compares SCTP's ports.
func (t *Tables) flush(protocol config.Protocol, patterns []pattern) bool {
	return protocol != config.SCTP && len(patterns) > 0 && len(patterns) <= mostPatterns &&
		!slices.ContainsFunc(patterns, func(p pattern) bool { return t.reader.Change(conntrackDelete, p.request(ip4, protocol)) != nil })
}

func conntrackIsEmpty() bool {
	count, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	return string(count) == "0\n"
}

// request is the filter that p stands for. The kernel compares only the fields
// that it is told to.
func (p pattern) request(f family, protocol config.Protocol) nlquery.Attrs {
	tuple := func(src, dst netip.AddrPort) (nlquery.Attrs, uint32) {
		fields, ip, proto := uint32(filterProtocol), nlquery.Attrs{}, nlquery.Attrs{}.Put(nl.CTA_PROTO_NUM, uint8(protocol))
		if src.IsValid() {
			fields, ip = fields|filterSrc|filterSrcPort, ip.Put(nl.CTA_IP_V4_SRC, src.Addr().AsSlice()...)
			proto = proto.Put(nl.CTA_PROTO_SRC_PORT, binary.BigEndian.AppendUint16(nil, src.Port())...)
		}
		if dst.IsValid() {
			fields, ip = fields|filterDst|filterDstPort, ip.Put(nl.CTA_IP_V4_DST, dst.Addr().AsSlice()...)
			proto = proto.Put(nl.CTA_PROTO_DST_PORT, binary.BigEndian.AppendUint16(nil, dst.Port())...)
		}
		if protocol == anyProtocol {
			fields &= filterSrc | filterDst
		}
		return nlquery.Attrs{}.Nest(nl.CTA_TUPLE_IP, ip).Nest(nl.CTA_TUPLE_PROTO, proto), fields
	}
	orig, origFields := tuple(p.from, p.to)
	reply, replyFields := tuple(p.target, netip.AddrPort{})
	request := nlquery.NetfilterHeader(f.Proto).Nest(nl.CTA_TUPLE_ORIG, orig).Nest(nl.CTA_TUPLE_REPLY, reply).
		Nest(attrFilter, nlquery.Attrs{}.PutNative(attrFilterOrig, origFields).PutNative(attrFilterReply, replyFields))
	if p.status != 0 {
		status := binary.BigEndian.AppendUint32(nil, p.status)
		request = request.Put(nl.CTA_STATUS, status...).Put(attrStatusMask, status...)
	}
	return request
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
