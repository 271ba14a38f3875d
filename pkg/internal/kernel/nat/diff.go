package nat

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// Verify compares whole tables with the kernel: those of Describe, and any others
// that must change in the same transaction. The faults share one mend.
func (t *Tables) Verify(want []nft.Table, attachments []*kernel.Attachment) ([]drift.Fault, error) {
	d, err := t.Diff(want...)
	if err != nil {
		return nil, err
	}
	missing, extra := joined(d.Missing), joined(d.Extra)
	faults := append(d.Faults, elementFaults(missing, extra, attachments)...)
	mend := sync.OnceValue(func() error {
		if err := d.Mend(); err != nil {
			return err
		}
		return errors.Join(t.Forget(extra), t.Redirect(missing))
	})
	for i := range faults {
		faults[i].Mend = mend
	}
	return faults, nil
}

// Add puts one attachment's part in place, and makes earlier flows follow its ports.
func (t *Tables) Add(part []nft.Table) error {
	d, err := t.DiffPart(nil, part)
	if err == nil {
		err = d.Mend()
	}
	if err != nil {
		return err
	}
	return t.Redirect(joined(d.Missing))
}

// Remove takes one attachment's part away. Its flows are left to Forget.
func (t *Tables) Remove(part []nft.Table) error {
	d, err := t.DiffPart(part, nil)
	if err != nil {
		return err
	}
	return d.Mend()
}

// elementFaults returns one fault for each attachment that lacks elements, and one
// for all the elements that nobody wants.
func elementFaults(missing, extra []Element, attachments []*kernel.Attachment) (faults []drift.Fault) {
	if len(missing)+len(extra) == 0 {
		return nil
	}
	containers := map[string]string{}
	for _, a := range attachments {
		containers[a.Name] = a.ContainerID
	}
	orphans, lacks, cutOff := bySlot(extra), map[string][]Element{}, map[string]bool{}
	for _, e := range missing {
		// A port that leads to the container's other network still answers.
		holder := orphans[e.Slot].Owner
		if id, live := containers[holder]; !live || holder == e.Owner || id != containers[e.Owner] {
			cutOff[e.Owner] = true
		}
		lacks[e.Owner] = append(lacks[e.Owner], e)
		delete(orphans, e.Slot)
	}
	if len(orphans) > 0 {
		what := describeAll(slices.Collect(maps.Values(orphans)))
		faults = append(faults, drift.Fault{Piece: drift.Port, Minor: true, Text: what + " has no live owner", Done: "removed " + what + ", whose container has gone"})
	}
	if len(lacks[""]) > 0 {
		faults = append(faults, drift.Fault{Piece: drift.Port, Minor: true, Text: "the guard of the host's address on a bridge is not in place"})
	}
	for _, a := range attachments {
		if elements := lacks[a.Name]; len(elements) > 0 {
			faults = append(faults, drift.Fault{
				Piece: drift.Port, Network: a.Network.Name, Attachment: a.Name, Minor: !cutOff[a.Name],
				Text: fmt.Sprintf("%s of %s is not in place", describeAll(elements), a), Done: fmt.Sprintf("restored %s of %s", describeAll(elements), a),
			})
		}
	}
	return faults
}

// describeAll names the first of some elements, by choice a port.
func describeAll(elements []Element) string {
	named := slices.DeleteFunc(slices.Clone(elements), func(e Element) bool { _, port := e.Binding(); return !port })
	if len(named) == 0 {
		named = elements
	}
	first := slices.MinFunc(named, func(x, y Element) int { return strings.Compare(x.String(), y.String()) })
	if len(elements) == 1 {
		return first.String()
	}
	return fmt.Sprintf("%s (and %d more)", first, len(elements)-1)
}
