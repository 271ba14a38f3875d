package ipam

import (
	"cmp"
	"errors"
	"io/fs"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
)

const (
	// HostResolvConf is absent on a host that has no resolver.
	HostResolvConf = "/etc/resolv.conf"
	// upstreamResolvConf is where systemd-resolved lists the servers that it asks.
	upstreamResolvConf = "/run/systemd/resolve/resolv.conf"
)

// ReadResolvers is ReadResolvConf for a container, in which the host's loopback
// is out of reach. The result may have no server.
func ReadResolvers(path string) (types.DNS, error) {
	listed, err := ReadResolvConf(path)
	if err != nil && (path != HostResolvConf || !errors.Is(err, fs.ErrNotExist)) {
		return types.DNS{}, err
	}
	dns := listed
	dns.Nameservers = reachable(listed.Nameservers)
	if len(dns.Nameservers) > 0 || !slices.ContainsFunc(listed.Nameservers, isResolvedStub) {
		return dns, nil
	}
	upstream, _ := ReadResolvConf(upstreamResolvConf) // absent while systemd-resolved is stopped
	dns.Nameservers, dns.Domain = reachable(upstream.Nameservers), cmp.Or(dns.Domain, upstream.Domain)
	for _, domain := range upstream.Search {
		if !slices.Contains(dns.Search, domain) {
			dns.Search = append(dns.Search, domain)
		}
	}
	// The stub's word that an answer is signed can be trusted. That of a server across the network cannot.
	dns.Options = slices.DeleteFunc(dns.Options, func(option string) bool { return option == "trust-ad" })
	return dns, nil
}

func isResolvedStub(server string) bool { return server == "127.0.0.53" || server == "127.0.0.54" }

func reachable(servers []string) []string {
	return slices.DeleteFunc(slices.Clone(servers), HostOnly)
}

// HostOnly reports whether a name server's address means nothing outside the
// host's own network namespace.
func HostOnly(server string) bool {
	addr, err := netip.ParseAddr(server)
	addr = addr.Unmap()
	return err != nil || addr.IsLoopback() || addr.IsUnspecified() || addr.Is6() && addr.IsLinkLocalUnicast()
}
