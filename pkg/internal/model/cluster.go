package model

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The names of a Nomad cluster's network, of its bridge, and of the network of Nomad's mode = "bridge".
const (
	ClusterNetwork = "cluster"
	ClusterBridge  = "gw.cluster"
	NomadNetwork   = "nomad"
)

// jobBridges are Nomad's and Docker's own, which may hold jobs that gangway has no part in.
var jobBridges = []string{"nomad", "docker0"}

// Cluster is a Nomad cluster as its agent last heard it.
type Cluster struct {
	// Member is nil on a host that is in no cluster, or has lost that file.
	Member *store.Member
	// Clients are the others, oldest first. Only a whole state has them.
	Clients []store.Client
	// Allocations has each client's, by its key. It is nil but in a full diff, and
	// the tables may then hold more than Render says.
	Allocations map[string][]store.Allocation
}

// OnCluster reports whether any of networks is the cluster's.
func OnCluster(networks []*store.Network) bool {
	return slices.ContainsFunc(networks, func(n *store.Network) bool { return n.Bridge == ClusterBridge })
}

// ClusterRanges returns the ranges that hold the cluster's allocations. The networks
// have them too, so that they outlast the loss of the member.
func (s State) ClusterRanges() (ranges []netip.Prefix) {
	if m := s.Cluster.Member; m != nil {
		ranges = slices.Clone(m.Ranges)
	}
	for _, n := range s.Networks {
		if n.Bridge == ClusterBridge {
			ranges = append(ranges, n.Firewall.ClusterCIDRs...)
		}
	}
	if ranges == nil {
		return nil
	}
	return ipconv.Merge(ranges)
}

// Nodes returns the clients as the routes between them take them.
func (c Cluster) Nodes() (nodes overlay.Cluster) {
	if c.Member != nil {
		nodes.Self = nodeOf(c.Member.Claim, "")
	}
	for _, client := range c.Clients {
		nodes.Peers = append(nodes.Peers, nodeOf(client.Claim, client.Name))
	}
	return nodes
}

// nodeOf goes by the claim's ID, since Nomad lets clients share a name.
func nodeOf(c store.Claim, name string) overlay.Node {
	return overlay.Node{Name: name, ID: c.ID, Addrs: c.Addrs, Subnets: c.Subnets}
}

// Remote is an allocation on another client, less whatever it claims that is not that client's.
type Remote struct {
	store.Allocation
	Client string
	// Published has its ports, at each of the client's addresses.
	Published []nat.Binding
}

// Identity returns what selectors see of r.
func (r Remote) Identity() files.Identity {
	return Identity(r.Record())
}

// Record returns as much of r's record as other clients know.
func (r Remote) Record() *store.Record {
	record := &store.Record{}
	record.ContainerID, record.Network.Name, record.Workload = r.ID, r.Network, r.Workload
	return record
}

// owners has the key of the client that has each address and each subnet. This
// client's own have an empty key.
type owners map[netip.Prefix]string

func (o owners) give(c store.Claim, key string) {
	for _, addr := range c.Addrs {
		o[ipconv.Single(addr)] = key
	}
	for _, subnet := range c.Subnets {
		o[subnet] = key
	}
}

func (c Cluster) owners() owners {
	o := owners{}
	for _, client := range c.Clients {
		o.give(client.Claim, client.Key())
	}
	if c.Member != nil {
		o.give(c.Member.Claim, "")
	}
	return o
}

// Remotes returns the allocations that c holds. No two share an address or a port.
func (c Cluster) Remotes() (all []Remote) {
	owners, taken := c.owners(), map[netip.Addr]bool{}
	for _, client := range c.Clients {
		key, slots := client.Key(), map[nat.Binding]bool{}
		hosts := slices.DeleteFunc(slices.Clone(client.Addrs), func(addr netip.Addr) bool { return owners[ipconv.Single(addr)] != key })
		for _, a := range c.Allocations[key] {
			r := Remote{Allocation: a, Client: client.Name}
			r.Addrs = nil
			for _, addr := range a.Addrs {
				owned := slices.ContainsFunc(client.Subnets, func(s netip.Prefix) bool { return owners[s] == key && s.Contains(addr) })
				if owned && !taken[addr] {
					r.Addrs, taken[addr] = append(r.Addrs, addr), true
				}
			}
			r.publish(hosts, slots)
			all = append(all, r)
		}
	}
	return all
}

// publish gives r those of its ports at hosts that are not yet in slots.
func (r *Remote) publish(hosts []netip.Addr, slots map[nat.Binding]bool) {
	for port := range r.Ports.All() {
		for _, host := range hosts {
			target := slices.IndexFunc(r.Addrs, func(addr netip.Addr) bool { return addr.Is6() == host.Is6() })
			b := nat.Binding{Protocol: port.Protocol, Host: netip.AddrPortFrom(host, port.HostPort)}
			if target < 0 || !answersAt(port, host) || slots[b] {
				continue
			}
			slots[b] = true
			b.Target = netip.AddrPortFrom(r.Addrs[target], port.ContainerPort)
			r.Published = append(r.Published, b)
		}
	}
}

func answersAt(port config.Port, host netip.Addr) bool {
	if port.HostIP.IsUnspecified() {
		return port.HostIP.Is6() == host.Is6()
	}
	return !port.HostIP.IsValid() || port.HostIP == host
}

func published(remotes []Remote) (ports []nat.Binding) {
	for _, r := range remotes {
		ports = append(ports, r.Published...)
	}
	return ports
}

func remoteWorkloads(set *files.Set, remotes []Remote) []policy.Workload {
	all := make([]policy.Workload, len(remotes))
	for i, r := range remotes {
		all[i] = policy.Workload{Name: r.ID, Remote: true, Addrs: r.Addrs, Namespace: r.Workload.Namespace, Groups: set.Groups(r.Identity())}
	}
	return all
}

// clusterTables returns none while the member is lost, so that the kernel's stays.
func clusterTables(s State, networks []*kernel.Network, remotes []Remote) []nft.Table {
	switch {
	case !OnCluster(s.Networks):
		return []nft.Table{{ID: nat.ClusterTable}}
	case s.Cluster.Member == nil:
		return nil
	}
	c := nat.Cluster{
		Bridge: ClusterBridge, Networks: networks, OtherBridges: jobBridges, ToTunnel: overlay.ToTunnel(s.Cluster.Member.TunnelPort),
		Ranges: s.ClusterRanges(), Gateways: slices.Collect(maps.Keys(s.Cluster.Nodes().Gateways())),
	}
	for prefix, key := range s.Cluster.owners() {
		if key != "" && prefix.IsSingleIP() {
			c.Clients = append(c.Clients, prefix.Addr())
		}
	}
	return []nft.Table{c.Describe(published(remotes), s.Cluster.Allocations != nil)}
}

// acrossClients returns rs as a client of a cluster enforces it.
func acrossClients(rs policy.Ruleset, s State, remotes []Remote) policy.Ruleset {
	ranges := s.ClusterRanges()
	if ranges == nil {
		return rs
	}
	gateways, unnamed := s.Cluster.Nodes().Gateways(), policy.Unnamed{Job: nat.JobLabel, Masqueraded: nat.MasqueradedLabel}
	for i, p := range rs.Policies {
		rs.Policies[i] = policy.WithGateways(policy.WithCluster(p, ranges, unnamed), gateways)
	}
	rs.Workloads = append(rs.Workloads, remoteWorkloads(s.Policies.Set, remotes)...)
	rs.Exempt = []uint8{nat.NamesLabel}
	rs.MoreRemote = s.Cluster.Allocations == nil
	return rs
}

// RemotePart returns the share of the tables that some other clients' allocations have.
func RemotePart(s State, remotes []Remote) (tables []nft.Table) {
	if OnCluster(s.Networks) {
		tables = append(tables, nat.ClusterPart(published(remotes)))
	}
	if p := s.Policies; p.Set != nil && len(s.Networks) > 0 {
		tables = append(tables, policy.TablesCalled(PolicyTable).Part(p.program(), remoteWorkloads(p.Set, remotes)...)...)
	}
	return tables
}

// Outdated returns what open flows must follow when some allocations replace others:
// the addresses whose owner has gone, and the ports that are new.
func Outdated(before, after []Remote) (gone []netip.Addr, ports []nat.Binding) {
	holders, known := map[netip.Addr]string{}, map[nat.Binding]bool{}
	for _, r := range after {
		for _, addr := range r.Addrs {
			holders[addr] = r.ID
		}
	}
	for _, r := range before {
		gone = append(gone, slices.DeleteFunc(slices.Clone(r.Addrs), func(addr netip.Addr) bool { return holders[addr] == r.ID })...)
		for _, b := range r.Published {
			known[b] = true
		}
	}
	return gone, slices.DeleteFunc(published(after), func(b nat.Binding) bool { return known[b] })
}
