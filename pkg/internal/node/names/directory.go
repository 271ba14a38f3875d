package names

import (
	"net/netip"
	"slices"

	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Directory says where the cluster's allocations are. It never changes.
type Directory struct {
	ranges      []netip.Prefix
	hosts       []netip.Addr
	allocations map[string]*store.Allocation
}

// NewDirectory takes the cluster's ranges, its clients' addresses, and each client's allocations.
func NewDirectory(ranges []netip.Prefix, hosts []netip.Addr, clients ...[]store.Allocation) *Directory {
	d := &Directory{ranges, hosts, map[string]*store.Allocation{}}
	for _, all := range clients {
		for i, a := range all {
			if slices.ContainsFunc(a.Addrs, d.inCluster) {
				d.allocations[a.ID] = &all[i]
			}
		}
	}
	return d
}

func (d *Directory) inCluster(addr netip.Addr) bool {
	return ipconv.Contains(d.ranges, addr)
}

// An endpoint is where a registration leads: to addresses, or to another name.
type endpoint struct {
	allocation string
	addrs      []netip.Addr
	alias      string
	port       uint16
}

// locate reports false for a registration that leads nowhere.
func (d *Directory) locate(r store.Registration) (endpoint, bool) {
	e := endpoint{allocation: r.Allocation, port: r.Port}
	addr, err := netip.ParseAddr(r.Address)
	if addr = addr.Unmap().WithZone(""); err != nil && r.Address != "" {
		e.alias = dns.Fqdn(r.Address)
		_, valid := dns.IsDomainName(e.alias)
		return e, valid
	}
	if a := d.allocations[r.Allocation]; a != nil {
		// For a service with no port, Nomad registers the client's address.
		portless := r.Port == 0 && slices.Contains(d.hosts, addr)
		if portless || !addr.IsValid() || slices.Contains(a.Addrs, addr) {
			e.addrs = a.Addrs
			return e, true
		}
		for port := range a.Ports.All() {
			if port.HostPort == r.Port {
				e.addrs, e.port = a.Addrs, port.ContainerPort
				return e, true
			}
		}
	}
	// An address of the cluster that is not this allocation's any more may be another tenant's.
	e.addrs = []netip.Addr{addr}
	return e, addr.IsValid() && (!d.inCluster(addr) || d.allocations[r.Allocation] != nil)
}
