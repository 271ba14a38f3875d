package names

import (
	"net"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// ReadResolvers returns the client's resolvers as its own programs see them, and the
// ones that containers can be handed to. systemd-resolved's stub takes no such lookup.
func ReadResolvers() (upstreams []netip.AddrPort, names store.DNS, err error) {
	const most = 3                                        // as in glibc and musl
	listed, _ := ipam.ReadResolvConf(ipam.HostResolvConf) // which may be missing
	for _, server := range listed.Nameservers {
		if addr, err := netip.ParseAddr(server); err == nil && len(upstreams) < most {
			upstreams = append(upstreams, netip.AddrPortFrom(addr.Unmap(), kernel.DNSPort))
		}
	}
	if upstreams == nil || upstreams[0].Addr().IsUnspecified() {
		upstreams = []netip.AddrPort{netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), kernel.DNSPort)}
	}
	var addrs []netip.Addr
	for _, upstream := range upstreams {
		addr := upstream.Addr()
		if hostOnly := addr.Is6() && ipam.HostOnly(addr.String()); !hostOnly && !ipam.IsResolvedStub(addr.String()) {
			addrs = append(addrs, addr)
		}
	}
	if addrs == nil {
		reachable, _ := ipam.ReadResolvers(ipam.HostResolvConf)
		for _, server := range reachable.Nameservers {
			addrs = append(addrs, netip.MustParseAddr(server).Unmap()) // what does not parse is not reachable
		}
	}
	own, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		local := addr.IsLoopback() || slices.ContainsFunc(own, func(a net.Addr) bool { return ipconv.Addr(a.(*net.IPNet).IP) == addr })
		names.Resolvers = append(names.Resolvers, store.Resolver{Addr: addr, Local: local})
	}
	return upstreams, names, err
}
