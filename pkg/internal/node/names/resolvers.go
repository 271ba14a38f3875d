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
// one that containers can be handed to. systemd-resolved's stub takes no such lookup.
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
	first := upstreams[0].Addr()
	if names.Resolver = first; ipam.IsResolvedStub(first.String()) || first.Is6() && ipam.HostOnly(first.String()) {
		names.Resolver = netip.Addr{}
		if reachable, _ := ipam.ReadResolvers(ipam.HostResolvConf); len(reachable.Nameservers) > 0 {
			names.Resolver, _ = netip.ParseAddr(reachable.Nameservers[0])
		}
	}
	own, err := net.InterfaceAddrs()
	names.Local = names.Resolver.IsLoopback() || slices.ContainsFunc(own, func(a net.Addr) bool { return ipconv.Addr(a.(*net.IPNet).IP) == names.Resolver })
	return upstreams, names, err
}
