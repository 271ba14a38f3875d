// Package model decides what the host should be. Admit says whether a request can be
// granted, and Render what the host should then have. Both go by a State and by Facts
// that the caller has read, and do no I/O.
package model

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// State is gangway's inputs.
type State struct {
	Networks []*store.Network
	// Records are oldest first. Unless Whole, they are only those that a call is about.
	Records []*store.Record
	Whole   bool
	// Newer names the records that a later release wrote. What they own is left alone.
	Newer    []string
	Policies Policies
	Cluster  Cluster
	Undo     store.Undo
}

// Record returns the record called name, or nil.
func (s State) Record(name string) *store.Record {
	if at := slices.IndexFunc(s.Records, func(r *store.Record) bool { return r.Name == name }); at >= 0 {
		return s.Records[at]
	}
	return nil
}

// Facts is what the kernel has said.
type Facts struct {
	// Links has each network's bridge and its link on a VLAN, by name.
	Links map[string]Link
	// Presence has each of the state's records, by name.
	Presence map[string]Presence
	// Ruled names the networks with lost settings whose rules are still in nftables.
	Ruled map[string]bool
	// Transit4 and Transit6 have their Links only with a whole state.
	Transit4, Transit6 kernel.Transit
	// Vicinity is read only for Admit.
	Vicinity
}

// Link is a bridge, or a network's link on a VLAN.
type Link struct {
	// Type is empty if the link is missing.
	Type string
	// Made says that gangway made it.
	Made bool
	// Uplink is a port by which another program's bridge may be the LAN.
	Uplink string
	// Addresses are those of a link that gangway did not make. Primary leaves out those that come and go.
	Addresses, Primary []netip.Prefix
	// Unguarded is as in kernel.Network.
	Unguarded bool
	// Unfiltered says why policy cannot see the traffic within a bridge, if only the operator can mend that.
	Unfiltered string
}

// KindOf says whose bridge n is on. Nothing else decides that.
func (f Facts) KindOf(n *store.Network) kernel.BridgeKind {
	bridge := f.Links[n.Bridge]
	missing := bridge.Type == ""
	switch {
	case n.Bridge == "":
		return kernel.NoBridge
	case bridge.Uplink != "", missing && n.LAN:
		return kernel.LANBridge
	case bridge.Made, missing && n.OwnsLinks():
		return kernel.OwnBridge
	case isReferenceBridge(n.Bridge):
		return kernel.ReferenceBridge
	default:
		return kernel.SharedBridge
	}
}

// isReferenceBridge reports whether name is what the reference plugin or Nomad calls
// a bridge for containers alone.
func isReferenceBridge(name string) bool { return name == "cni0" || name == "nomad" }

// Life says whether an attachment's container is still there.
type Life string

// What can be known of an attachment.
const (
	// Alive is also the answer where another plugin made the link in this boot:
	// when unsure, gangway never reclaims.
	Alive Life = "alive"
	Dead  Life = "dead"
	// Elsewhere is another network namespace, from which every veth looks gone.
	Elsewhere Life = "elsewhere"
)

// Presence is what shows of an attachment.
type Presence struct {
	Life Life
	// Busy says that its ADD, CHECK or DEL is running.
	Busy bool
	// Mounted says that its namespace is still where its runtime put it.
	Mounted bool
	// InUseElsewhere says that the host namespace that attached it still runs gangway.
	InUseElsewhere bool
	// Enforced says that it is dead, and that its policy's rules are left for its DEL.
	Enforced bool
	// Link is the host's own link to a container that is on no bridge.
	Link string
}

// LifeOf goes by the host veth, which the kernel removes with the container's
// namespace. That one test covers reboots and lost DELs. hasVeth says that gangway
// made one for r, and that it is there.
func LifeOf(r *store.Record, here kernel.Origin, hasVeth bool) Life {
	switch {
	case hasVeth:
		return Alive
	case r.Origin.Boot != here.Boot:
		return Dead
	case r.Origin.Netns != here.Netns:
		return Elsewhere
	case r.OwnsLink():
		return Dead
	default:
		return Alive
	}
}

func (f Facts) alive(r *store.Record) bool { return f.Presence[r.Name].Life == Alive }

// Live returns those of records that are alive.
func (f Facts) Live(records []*store.Record) []*store.Record {
	return slices.DeleteFunc(slices.Clone(records), func(r *store.Record) bool { return !f.alive(r) })
}

// waiting reports whether r is dead only until Docker makes its namespace again.
func (f Facts) waiting(r *store.Record) bool { return r.InDocker() && f.Presence[r.Name].Life == Dead }

// mayBeEnding reports whether r's namespace is on its way out, or its ADD or DEL
// is running and may yet remove it.
func (f Facts) mayBeEnding(r *store.Record) bool {
	p := f.Presence[r.Name]
	return p.Busy || r.OwnsLink() && p.Life != Elsewhere && !p.Mounted
}

// ErrElsewhere says where to run gangway for r.
func ErrElsewhere(r *store.Record) error {
	return fmt.Errorf("%s was attached from another network namespace than this one; run gangway there", r)
}
