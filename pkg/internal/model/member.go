package model

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// FreedFor is how long an address of the cluster is kept from other workloads once
// it is free. By then every client that hears the servers knows that its owner has gone.
const FreedFor = 5 * time.Minute

// Joins reports whether a call for Nomad's own bridge network belongs on the cluster's.
// prev has the addresses that the chain has given so far, and resumed is as in Request.
// A job that asks for a fixed address stays on the bridge that has it.
func Joins(m *store.Member, r *config.Request, prev []kernel.Address, resumed *store.Record) bool {
	switch {
	case m == nil, m.Entry == nil:
		return false
	case resumed != nil:
		return resumed.Network.Bridge == ClusterBridge
	case r.Role == config.RoleBridge:
		return m.Bridge && len(r.IPAM.Fixed) == 0
	default:
		return r.Role == config.RoleFirewall && len(prev) > 0 && ipconv.Contains(m.Subnets, prev[0].Prefix.Addr())
	}
}

// Join returns r with the settings of the cluster's network. It keeps its network's
// name, by which policies select it and Nomad keeps its ADD.
func Join(r, cluster *config.Request) *config.Request {
	joined, settings := *r, cluster.Network
	settings.Parts = r.Network.Parts
	joined.Network = r.Network.Merge(settings)
	if r.Network.OwnsLinks() {
		joined.Network.Bridge, joined.Interface, joined.IPAM = ClusterBridge, cluster.Interface, cluster.IPAM
		joined.Interface.MAC, joined.IPAM.Fixed, joined.IPAM.ResolvConf = r.Interface.MAC, r.IPAM.Fixed, r.IPAM.ResolvConf
	}
	return &joined
}

// admitToCluster refuses an address that may be another client's.
func (a *admission) admitToCluster() []Conflict {
	r, m := a.Record, a.state.Cluster.Member
	if a.request.Network.Bridge != ClusterBridge {
		return nil
	}
	const remedy = "if this lasts, read the log of the job gangway on this client"
	switch {
	case a.facts.Copied:
		return refuse(cnierr.New(types.ErrTryAgainLater, "this client has a copy of another's disk, and gangway-agent has not given it a subnet of its own yet; %s", remedy))
	case m == nil, slices.ContainsFunc(kernel.Addrs(r.Addresses), func(addr netip.Addr) bool { return !ipconv.Contains(m.Subnets, addr) }):
		return refuse(cnierr.New(types.ErrTryAgainLater, "this client does not hold the subnet that network %s names; %s", r.Network.Name, remedy))
	}
	return nil
}

// Free returns the freed addresses once r has given up its own at now.
func Free(freed []store.Freed, r *store.Record, now time.Time) []store.Freed {
	freed = slices.DeleteFunc(StillFreed(freed, now), func(f store.Freed) bool { return r.Holds(f.Addr) })
	for _, addr := range kernel.Addrs(r.Addresses) {
		freed = append(freed, store.Freed{Addr: addr, Network: r.Network.Name, Workload: r.Workload, Time: now})
	}
	return freed
}

// StillFreed returns those of freed that are still kept at now.
func StillFreed(freed []store.Freed, now time.Time) []store.Freed {
	return slices.DeleteFunc(slices.Clone(freed), func(f store.Freed) bool { return now.Sub(f.Time) >= FreedFor })
}

// othersFreed returns the addresses that other clients may still take for another workload's, oldest first.
func (a *admission) othersFreed() (addrs []netip.Addr) {
	for _, f := range a.facts.Freed {
		if f.Network != a.Record.Network.Name || f.Workload != a.Record.Workload {
			addrs = append(addrs, f.Addr)
		}
	}
	return addrs
}

// next is Leases.Next, but gives another workload's freed address only if the set has no other.
func (a *admission) next(index int, set config.RangeSet, reserved []netip.Addr) (addr netip.Addr, fresh bool) {
	leases, freed := a.facts.Leases, a.othersFreed()
	if addr, fresh = leases.Next(index, set, slices.Concat(reserved, freed)...); addr.IsValid() {
		return addr, fresh
	}
	addr, _ = firstIn(set, slices.DeleteFunc(freed, func(addr netip.Addr) bool { return leases.taken(addr) || slices.Contains(reserved, addr) }))
	return addr, false
}

// admitFreed refuses an address that was asked for, and that another workload has just had.
func (a *admission) admitFreed(addr netip.Addr) []Conflict {
	if a.facts.Leases.taken(addr) || !slices.Contains(a.othersFreed(), addr) {
		return nil
	}
	return refuse(fmt.Errorf("address %s was another workload's less than %.0f minutes ago, and other clients may still give it that one's rights; ask for another, or wait",
		addr, FreedFor.Minutes()))
}
