package store

import (
	"cmp"
	"iter"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Record describes one attachment, fully enough to check it, mend it and
// remove it without a conflist.
type Record struct {
	Format int `json:"format"`
	kernel.Attachment
	// Parts are the jobs that gangway did for it. Other plugins did the rest.
	Parts config.Parts `json:"parts"`
	// WorkloadLost marks a rebuilt record whose container may have had a Workload.
	WorkloadLost bool          `json:"workloadLost,omitzero"`
	Created      time.Time     `json:"created"`
	Origin       kernel.Origin `json:"origin"`
	// Epoch is that of the plan under which the record was written.
	Epoch   int64          `json:"epoch,omitzero"`
	Sandbox kernel.Sandbox `json:"sandbox,omitzero"`

	LeaseDir string    `json:"leaseDir,omitzero"`
	Delegate *Delegate `json:"delegate,omitzero"`
	// Later are the addresses that plugins after gangway's bridge added to the result.
	// firewall opens them, but they have no lease here.
	Later []netip.Addr `json:"later,omitempty"`
	// Adopted marks leases that another program wrote. Origin is then the
	// boot in which gangway first saw them.
	Adopted bool `json:"adopted,omitzero"`
	// NoResolver is the ipam.resolvConf that gave the container no name server.
	NoResolver string `json:"noResolver,omitzero"`
	// Fallback says that Routes all stand behind default routes that the container had before.
	Fallback bool `json:"fallback,omitzero"`
}

// Blank is the record of a dead attachment of which only the name is known.
func Blank(name string) *Record {
	return &Record{Attachment: kernel.Attachment{Name: name}, Parts: config.AllParts}
}

// IsBlank reports whether r stands for a torn file.
func (r *Record) IsBlank() bool { return r.Created.IsZero() && r.ContainerID == "" }

// ExtraName names the record of a key's leases in dir, where the key's own record
// is about another folder.
func ExtraName(key kernel.Key, dir string) string {
	return kernel.Key{ContainerID: key.ContainerID, IfName: key.IfName + "\x00" + dir}.Name()
}

// OldestFirst sorts records by age.
func OldestFirst(all iter.Seq[*Record]) []*Record {
	return slices.SortedFunc(all, func(a, b *Record) int {
		return cmp.Or(a.Created.Compare(b.Created), strings.Compare(a.Name, b.Name))
	})
}

// Networked is the parts that need a network set up. An address alone does not.
const Networked = config.PartLink | config.PartFirewall | config.PartPorts

// OwnsLink reports whether gangway made r's veth.
func (r *Record) OwnsLink() bool { return r.Parts.Has(config.PartLink) }

// IsNetworked reports whether r is more than a lease.
func (r *Record) IsNetworked() bool { return r.Parts.Has(Networked) }

// On reports whether r is on n. A lease alone names no bridge.
func (r *Record) On(n config.Network) bool {
	return r.Network.Name == n.Name && (r.Network.Bridge == n.Bridge || !r.IsNetworked())
}

// InPrefix reports whether r is on n with an address in prefix.
func (r *Record) InPrefix(n config.Network, prefix netip.Prefix) bool {
	return r.On(n) && slices.ContainsFunc(kernel.Addrs(r.Addresses), prefix.Contains)
}

// InSubnet is InPrefix, but tells one gateway from another where r says which it has.
func (r *Record) InSubnet(n config.Network, s kernel.Subnet) bool {
	if !r.IsNetworked() {
		return r.InPrefix(n, s.Prefix)
	}
	return r.On(n) && slices.ContainsFunc(kernel.SubnetsOf(r.Addresses), s.Is)
}

// Delegate is how to reach the IPAM plugin that gave the addresses.
type Delegate struct {
	config.Delegate
	// Path and Args are CNI_PATH and CNI_ARGS.
	Path string `json:"path"`
	Args string `json:"args,omitzero"`
}

// HasDefaultRoute reports whether this link gives the container the default route that it uses.
func (r *Record) HasDefaultRoute() bool {
	return !r.Fallback && slices.ContainsFunc(r.Routes, func(route config.Route) bool { return route.Dst.Bits() == 0 && inMainTable(route) })
}

// Outranks reports whether the container's replies in one family leave by r's
// link sooner than by other's. Of two equal IPv4 routes the later wins, and
// IPv6 uses both.
func (r *Record) Outranks(other *Record, ipv6 bool) bool {
	ours, theirs := r.defaultMetric(ipv6), other.defaultMetric(ipv6)
	return ours < theirs || ours == theirs && ours != noDefaultRoute && !ipv6 && r.Created.After(other.Created)
}

const noDefaultRoute = math.MaxInt

func (r *Record) defaultMetric(ipv6 bool) int {
	const usualIPv6Metric = 1024
	best := noDefaultRoute
	for _, route := range r.Routes {
		if route.Dst.Bits() != 0 || route.Dst.Addr().Is6() != ipv6 || !inMainTable(route) {
			continue
		}
		if ipv6 {
			route.Priority = cmp.Or(route.Priority, usualIPv6Metric)
		}
		best = min(best, route.Priority)
	}
	return best
}

func inMainTable(route config.Route) bool {
	return route.Table == nil || *route.Table == unix.RT_TABLE_UNSPEC || *route.Table == unix.RT_TABLE_MAIN
}
