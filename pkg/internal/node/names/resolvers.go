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
		if takesLookups(upstream.Addr()) {
			addrs = append(addrs, upstream.Addr())
		}
	}
	if addrs == nil {
		reachable, _ := ipam.ReadResolvers(ipam.HostResolvConf)
		for _, server := range reachable.Nameservers {
			addrs = append(addrs, netip.MustParseAddr(server).Unmap()) // what does not parse is not reachable
		}
		if slices.ContainsFunc(listed.Nameservers, ipam.IsResolvedStub) {
			addrs = append(addrs, loopbackServers()...) // last, since such a one may serve a single zone
		}
	}
	own, err := net.InterfaceAddrs()
	for _, addr := range addrs {
		local := addr.IsLoopback() || slices.ContainsFunc(own, func(a net.Addr) bool { return ipconv.Addr(a.(*net.IPNet).IP) == addr })
		names.Resolvers = append(names.Resolvers, store.Resolver{Addr: addr, Local: local})
	}
	return upstreams, names, err
}

// takesLookups reports whether a container's lookup can be translated to addr.
func takesLookups(addr netip.Addr) bool {
	if addr.Is6() {
		return !ipam.HostOnly(addr.String())
	}
	return !ipam.IsResolvedStub(addr.String())
}

// loopbackServers returns the servers that systemd-resolved asks on the client's loopback.
func loopbackServers() (addrs []netip.Addr) {
	listed, _ := ipam.ReadResolvConf(ipam.UpstreamResolvConf) // absent while systemd-resolved is stopped
	for _, server := range listed.Nameservers {
		if addr, _ := netip.ParseAddr(server); addr.IsLoopback() && takesLookups(addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
