package nat

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// ClusterTable keeps a job's identity at the ports that a cluster's other clients publish.
//
// The caller's client translates such a port straight to its allocation, so both
// policies see the real ends. What it cannot translate is masqueraded, and a hop
// limit keeps that from passing for the client's own: see hoplimit.go.
var ClusterTable = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_cluster"}

// Cluster describes ClusterTable.
type Cluster struct {
	// Bridge holds the cluster's jobs. Networks and OtherBridges may hold other jobs.
	Bridge       string
	Networks     []*kernel.Network
	OtherBridges []string
	ToTunnel     nft.Phrase
	// Ranges hold the allocations. Clients and Gateways are the other clients' addresses.
	Ranges            []netip.Prefix
	Clients, Gateways []netip.Addr
}

func clientsSet(f family) string  { return "clients" + f.Suffix() }
func gatewaysSet(f family) string { return "gateways" + f.Suffix() }
func rangesSet(f family) string   { return "ranges" + f.Suffix() }

func (f family) addressSet(name string, addrs []netip.Addr) nft.Set {
	set := nft.Set{Name: name, Key: nft.Type{f.AddrType}, Declared: true}
	for _, addr := range addrs {
		if addr.Is6() == f.IPv6 {
			set.Elements = append(set.Elements, nft.Element{Key: string(addr.AsSlice())})
		}
	}
	return set
}

func (f family) remotePorts(p config.Protocol) nft.Set {
	endpoint := nft.Type{f.AddrType, nftables.TypeInetService}
	return nft.Set{Name: p.String() + "_ports" + f.Suffix(), Key: endpoint, Data: endpoint}
}

// ClusterPart returns the part of ClusterTable that holds some ports.
func ClusterPart(ports []Binding) nft.Table {
	table := nft.Table{ID: ClusterTable}
	for _, f := range families {
		for _, p := range protocols {
			set := f.remotePorts(p)
			for _, b := range ports {
				if b.Protocol == p && b.Host.Addr().Is6() == f.IPv6 {
					set.Elements = append(set.Elements, nft.Element{Key: endpointKey(b.Host), Value: endpointKey(b.Target)})
				}
			}
			table.Sets = append(table.Sets, set)
		}
	}
	return table
}

func endpointKey(e netip.AddrPort) string { return nft.Concat(e.Addr().AsSlice(), nft.Port(e.Port())) }

// Describe returns the table. whole says that the other clients publish no more than ports.
//
// The agent guards the tunnel too, but a flush may come while it is stopped.
func (c Cluster) Describe(ports []Binding, whole bool) nft.Table {
	table := ClusterPart(ports)
	for i := range table.Sets {
		table.Sets[i].Declared = whole
	}
	var translate, input []nft.Rule
	for _, f := range families {
		table.Sets = append(table.Sets, f.addressSet(clientsSet(f), c.Clients), f.addressSet(gatewaysSet(f), c.Gateways), f.PrefixSet(rangesSet(f), c.Ranges))
		for _, p := range protocols {
			translate = append(translate, nft.NewRule("other clients' "+p.String()+" ports",
				nft.From(is, c.Bridge), f.Only(), nft.Protocol(uint8(p)), f.DNATByMap(f.remotePorts(p).Name, f.Dst(), nft.Dport)))
		}
		input = append(input, nft.NewRule("the tunnel is for clients", f.Only(), c.ToTunnel, nft.NotIn(clientsSet(f), f.Src()), nft.Drop()))
	}
	table.Provides = "jobs' identity at other clients' ports"
	table.Chains = append(c.hopLimitChains(),
		nft.Chain{Name: "prerouting", Type: "nat", Hook: unix.NF_INET_PRE_ROUTING, Priority: DNATPriority + 1, Rules: translate},
		nft.Chain{Name: "input", Type: "filter", Hook: unix.NF_INET_LOCAL_IN, Priority: -11, Rules: input})
	return table
}

// ForgetRemote ends the flows that a change on other clients has outdated: those of
// the addresses that are gone, and those from subnets that miss one of the new ports.
func (t *Tables) ForgetRemote(gone []netip.Addr, ports []Binding, subnets []netip.Prefix) error {
	addrs, ended, targets := slices.Clone(gone), map[netip.Addr]bool{}, map[netip.AddrPort][]netip.AddrPort{}
	for _, addr := range gone {
		ended[addr] = true
	}
	for _, b := range ports {
		addrs, targets[b.Host] = append(addrs, b.Host.Addr()), append(targets[b.Host], b.Target)
	}
	return t.forget(anyProtocol, familiesAmong(addrs), nil, func(f flow) bool {
		if right, published := targets[f.to]; published && ipconv.Contains(subnets, f.from.Addr()) {
			return !slices.Contains(right, f.target)
		}
		return ended[f.from.Addr()] || ended[f.target.Addr()]
	})
}
