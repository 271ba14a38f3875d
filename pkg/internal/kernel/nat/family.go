package nat

import (
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// family is what differs between IPv4 and IPv6.
type family struct {
	nft.Family
	// onLink is never masqueraded, since it does not leave the bridge.
	onLink []netip.Prefix
}

var (
	ip4 = family{nft.IP4, []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom4([4]byte{224}), 4), netip.PrefixFrom(netip.AddrFrom4([4]byte{255, 255, 255, 255}), 32),
	}}
	ip6 = family{nft.IP6, []netip.Prefix{
		netip.PrefixFrom(netip.AddrFrom16([16]byte{0xff}), 8), linkLocal6,
	}}
	families = []family{ip4, ip6}

	loopback4  = netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)
	loopback6  = netip.PrefixFrom(netip.IPv6Loopback(), 128)
	linkLocal6 = netip.PrefixFrom(netip.AddrFrom16([16]byte{0xfe, 0x80}), 10)
)

func (f family) String() string { return "IPv" + f.Suffix() }

func familyOf(addr netip.Addr) family {
	if addr.Is6() {
		return ip6
	}
	return ip4
}

const (
	is    = nft.Is
	isNot = nft.IsNot
)
