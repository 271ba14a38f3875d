package ipam

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"
)

const (
	// HostResolvConf is absent on a host that has no resolver.
	HostResolvConf = "/etc/resolv.conf"
	// UpstreamResolvConf is where systemd-resolved lists the servers that it asks.
	UpstreamResolvConf = "/run/systemd/resolve/resolv.conf"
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
	if len(dns.Nameservers) > 0 || !slices.ContainsFunc(listed.Nameservers, IsResolvedStub) {
		return dns, nil
	}
	upstream, _ := ReadResolvConf(UpstreamResolvConf) // absent while systemd-resolved is stopped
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

// IsResolvedStub reports whether a name server is systemd-resolved.
func IsResolvedStub(server string) bool { return server == "127.0.0.53" || server == "127.0.0.54" }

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

// ReadResolvConfIn returns the settings of a process whose root folder is root.
// The file is a workload's, so its links stay within root, and only the start of
// a regular file is read.
func ReadResolvConfIn(root string) (types.DNS, error) {
	const longest = 64 << 10
	dir, err := os.Open(root)
	if err != nil {
		return types.DNS{}, err
	}
	defer dir.Close()
	fd, err := unix.Openat2(int(dir.Fd()), HostResolvConf, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if errors.Is(err, unix.ENOENT) {
		return types.DNS{}, nil
	} else if err != nil {
		return types.DNS{}, err
	}
	found := os.NewFile(uintptr(fd), root+HostResolvConf)
	defer found.Close()
	if info, err := found.Stat(); err != nil || !info.Mode().IsRegular() {
		return types.DNS{}, err
	}
	file, err := os.Open(fmt.Sprint("/proc/self/fd/", fd))
	if err != nil {
		return types.DNS{}, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, longest))
	return parseResolvConf(string(text)), err
}
