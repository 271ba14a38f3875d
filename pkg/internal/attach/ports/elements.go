package ports

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// elementsOf returns the elements that some parts of r need.
func elementsOf(r *store.Record, parts config.Parts) []nat.Element {
	var elements []nat.Element
	if parts.Has(config.PartPorts) {
		elements = nat.PortElements(r)
	}
	if parts.Has(config.PartLink) {
		elements = append(elements, nat.SpoofElements(r)...)
	}
	return elements
}

// plannedElements is elementsOf, with those that the plan adds to what r asks for.
func plannedElements(plan *store.Plan, r *store.Record, parts config.Parts) []nat.Element {
	elements := elementsOf(plan.UnderPolicy(r), parts)
	if n := plan.Find(r.Network); n != nil && n.Shared && parts.Has(config.PartLink) {
		elements = append(elements, nat.MemberElements(r)...)
	}
	return elements
}

// Publish adds the elements of some parts of r.
func (c Claimed) Publish(tx *inventory.Tx, r *store.Record, parts config.Parts) error {
	unknown := parts
	if c.vacant {
		unknown &^= config.PartPorts
	}
	held, err := tx.Tables.Holders(plannedElements(tx.Plan, r, unknown))
	if err != nil {
		return err
	}
	return drift.Ensure(compare(tx, r, plannedElements(tx.Plan, r, parts), held))
}

// Verify checks that r has its elements.
func Verify(tx *inventory.Tx, r *store.Record) ([]drift.Fault, error) {
	want := plannedElements(tx.Plan, r, r.Parts)
	held, err := tx.Tables.Holders(want)
	if err != nil {
		return nil, err
	}
	return compare(tx, r, want, held)
}

// compare returns one fault for the elements of want that held lacks, and one for
// each other container that has some.
func compare(tx *inventory.Tx, r *store.Record, want []nat.Element, held map[nat.Slot]nat.Element) ([]drift.Fault, error) {
	holders := map[string]*store.Record{r.Name: nil}
	for _, e := range held {
		if _, known := holders[e.Owner]; known {
			continue
		}
		holder, err := tx.Find(e.Owner)
		if err != nil {
			return nil, err
		}
		if holder != nil && tx.Life(holder) != inventory.Alive {
			holder = nil
		}
		holders[e.Owner] = holder
	}
	d := differ(r, want, held, holders)
	for _, name := range d.sharing {
		if !slices.Contains(tx.Plan.Sharing, name) {
			tx.Plan.Sharing = append(tx.Plan.Sharing, name)
		}
	}
	var faults []drift.Fault
	for _, e := range d.taken {
		faults = append(faults, drift.Fault{Piece: drift.Port, Network: r.Network.Name, Text: fmt.Sprintf("%s of %s is taken by %s", describe(e), r, holders[e.Owner])})
	}
	if len(d.add) == 0 {
		return faults, nil
	}
	return append(faults, drift.Fault{
		Piece: drift.Port, Network: r.Network.Name, Minor: !d.missing, Text: fmt.Sprintf("%s of %s is not in place", describeAll(d.add), r),
		Mend: func() error {
			if err := tx.Tables.Change(d.remove, d.add, tx.Plan.Networks...); err != nil {
				return err
			}
			return tx.Tables.Redirect(d.add)
		},
	}), nil
}

// difference is how the tables differ from what one attachment wants.
type difference struct {
	remove, add []nat.Element
	// missing says that some of add do not even lead to the container's other network.
	missing bool
	// taken has one element of each other container that is in the way.
	taken []nat.Element
	// sharing names the attachments of one container that want the same port.
	sharing []string
}

// differ takes the live holder of each element in held, by its owner's name.
//
// A container on two networks asks for the same ports on both. One attachment
// holds them, by choice the one that its replies leave by.
func differ(r *store.Record, want []nat.Element, held map[nat.Slot]nat.Element, holders map[string]*store.Record) (d difference) {
	for _, e := range want {
		have, filled := held[e.Slot]
		if have == e {
			continue
		}
		switch holder := holders[have.Owner]; {
		case holder == nil:
			d.missing = true
		case holder.ContainerID != r.ContainerID:
			if !slices.ContainsFunc(d.taken, func(t nat.Element) bool { return t.Owner == have.Owner }) {
				d.taken = append(d.taken, have)
			}
			continue
		default:
			if !slices.Contains(d.sharing, holder.Name) {
				d.sharing = append(d.sharing, r.Name, holder.Name)
			}
			if b, _ := e.Binding(); !r.Outranks(holder, b.Host.Addr().Is6()) {
				continue
			}
		}
		d.add = append(d.add, e)
		if filled {
			d.remove = append(d.remove, have)
		}
	}
	return d
}

func describe(e nat.Element) string {
	if b, ok := e.Binding(); ok {
		return "host port " + b.Port().String()
	}
	if addr, ok := e.Member(); ok {
		return "the entry for address " + addr.String()
	}
	if e.ChecksAddresses() {
		return "ipspoofchk"
	}
	return "macspoofchk"
}

func describeAll(elements []nat.Element) string {
	if len(elements) == 1 {
		return describe(elements[0])
	}
	return fmt.Sprintf("%s (and %d more)", describe(elements[0]), len(elements)-1)
}

// VerifyOwners finds the elements that no live attachment asks for.
func VerifyOwners(tx *inventory.Tx) ([]drift.Fault, error) {
	live, err := tx.Live()
	if err != nil {
		return nil, err
	}
	held, err := tx.Elements()
	if err != nil {
		return nil, err
	}
	for _, r := range live {
		for _, e := range plannedElements(tx.Plan, r, r.Parts) {
			if held[e.Slot].Owner == r.Name {
				delete(held, e.Slot)
			}
		}
	}
	orphans := slices.DeleteFunc(slices.Collect(maps.Values(held)), func(e nat.Element) bool {
		// Those of a DEL that is running are no fault, though a repair need not wait for it.
		return slices.Contains(tx.Unreadable(), e.Owner) || tx.ReadOnly() && store.Busy(e.Owner)
	})
	if len(orphans) == 0 {
		return nil, nil
	}
	slices.SortFunc(orphans, func(x, y nat.Element) int { return cmp.Compare(describe(x), describe(y)) })
	return []drift.Fault{{
		Piece: drift.Port, Minor: true, Text: describeAll(orphans) + " has no live owner",
		Mend: func() error {
			if err := tx.Tables.Change(orphans, nil, tx.Plan.Networks...); err != nil {
				return err
			}
			return tx.Tables.Forget(orphans)
		},
	}}, nil
}

// ForgetSharing comes before every attachment is verified, which notes it anew.
func ForgetSharing(tx *inventory.Tx) error {
	tx.Plan.Sharing = nil
	return nil
}

// ResumeFlows catches up with the flows that began while the table was missing.
// It comes after every attachment has its elements.
func ResumeFlows(tx *inventory.Tx) error {
	handle, err := tx.NewTable()
	if handle == 0 {
		return err
	}
	if err := tx.Tables.Resume(tx.Plan.Networks); err != nil {
		return err
	}
	tx.TrustTable(handle)
	return nil
}
