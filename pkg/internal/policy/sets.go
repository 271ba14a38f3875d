package policy

import (
	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

func declare(name string, key ...nftables.SetDatatype) nft.Set {
	return nft.Set{Name: name, Key: key, Declared: true}
}

// workloadsSet holds the addresses of the workloads on this host. In the inet
// table, each has its workload as a comment.
func workloadsSet(f nft.Family) nft.Set { return declare("workloads"+f.Suffix(), f.AddrType) }

// dispatchMap leads from a limited workload's address to its chain.
func dispatchMap(f nft.Family, v view) nft.Set {
	set := declare(v.name(v.String()+f.Suffix()), f.AddrType)
	set.Data = nft.Type{nftables.TypeVerdict}
	return set
}

// selfSet holds each address of a limited workload, twice over.
func selfSet(f nft.Family) nft.Set { return declare("self"+f.Suffix(), f.AddrType, f.AddrType) }

// pinnedSet holds the addresses that may come from one device only, and
// originsSet each with that device: a bridge in the inet table, and a veth in
// the bridge table.
func pinnedSet(f nft.Family) nft.Set { return declare("pinned"+f.Suffix(), f.AddrType) }

func originsSet(f nft.Family) nft.Set {
	return declare("origins"+f.Suffix(), nftables.TypeIFName, f.AddrType)
}

// These start the names of the sets that remote workloads are in.
const groupPrefix, namespacePrefix = "group", "namespace"

func groupSet(f nft.Family, group string) nft.Set {
	return declare(groupPrefix+f.Suffix()+"_"+identifier(group), f.AddrType)
}

// namespaceSet exists only while it has members, since no policy names it.
func namespaceSet(f nft.Family, namespace string) nft.Set {
	set := declare(namespacePrefix+f.Suffix()+"_"+identifier(namespace), f.AddrType)
	set.Transient = true
	return set
}

// namedPortSet holds each server that has the named port, with its number.
func namedPortSet(f nft.Family, port Port) nft.Set {
	return declare(port.Protocol.String()+f.Suffix()+"_"+identifier(port.Name), f.AddrType, nftables.TypeInetService)
}

// Sets of the bridge table alone.
var (
	vethsSet      = declare("veths", nftables.TypeIFName)
	dhcpSet       = declare("dhcp", nftables.TypeIFName)
	unfilteredSet = declare("unfiltered", nftables.TypeIFName)
)

// limitedVeths holds the veths of the workloads that are limited in direction d.
func limitedVeths(d Direction) nft.Set { return declare(d.String()+"_veths", nftables.TypeIFName) }

// limitedSet holds the addresses of the workloads whose ingress is limited.
func limitedSet(f nft.Family) nft.Set { return declare("limited"+f.Suffix(), f.AddrType) }

// builder collects a table, or a part of one. A set or a chain may be added
// several times.
type builder struct {
	nft.Table
	labels labels
	sets   map[string]int
	chains map[string]bool
}

func newBuilder(table nft.Table) *builder {
	return &builder{Table: table, sets: map[string]int{}, chains: map[string]bool{}}
}

// set returns the table's set of that name, valid until the next is added.
func (t *builder) set(set nft.Set) *nft.Set {
	if _, known := t.sets[set.Name]; !known {
		t.sets[set.Name] = len(t.Sets)
		t.Sets = append(t.Sets, set)
	}
	return &t.Sets[t.sets[set.Name]]
}

func (t *builder) addElement(set nft.Set, element nft.Element) {
	into := t.set(set)
	into.Elements = append(into.Elements, element)
}

func (t *builder) addKey(set nft.Set, fields ...[]byte) {
	t.addElement(set, nft.Element{Key: nft.Concat(fields...)})
}

func (t *builder) addChain(chain nft.Chain) {
	if !t.chains[chain.Name] {
		t.chains[chain.Name] = true
		t.Chains = append(t.Chains, chain)
	}
}
