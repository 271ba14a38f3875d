package attach

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Attachment is a record, and whether its container is still there.
type Attachment struct {
	*store.Record
	Life Life
	// Busy says that its ADD, CHECK or DEL is running.
	Busy bool
}

// WorkloadName is what the operator's commands call r's workload.
func WorkloadName(r *store.Record) string {
	return strings.TrimPrefix(r.Workload.Namespace+"/"+cmp.Or(r.Workload.Name, r.ShortID(), r.Name), "/")
}

// View is what gangway knows of the host at one moment.
type View struct {
	// Attachments are oldest first. One whose record is torn has only its Name.
	Attachments []Attachment
	Networks    []*kernel.Network
	// Unreadable names the records that a newer release wrote.
	Unreadable []string

	planned []*store.Network
}

// View reads the attachments and the networks. It changes nothing.
func (h *Host) View() (View, error) { return viewBy(h.inv.Read) }

// Peek is View without the host's lock. It holds nobody up, and may see a call halfway.
func (h *Host) Peek() (View, error) { return viewBy(h.inv.Peek) }

func viewBy(read func(func(*inventory.Tx) error) error) (view View, err error) {
	err = read(func(tx *inventory.Tx) error {
		state, facts, err := tx.WholeState()
		if err != nil {
			return err
		}
		state.Policies = model.Policies{}
		view.Networks, view.planned, view.Unreadable = model.Render(state, facts).Networks, state.Networks, state.Newer
		for _, r := range state.Records {
			a := Attachment{r, facts.Presence[r.Name].Life, facts.Presence[r.Name].Busy}
			if a.Life == Dead && r.InDocker() {
				a.Life = Waiting
			}
			view.Attachments = append(view.Attachments, a)
		}
		return nil
	})
	return view, err
}

// On returns the attachments of a network.
func (v View) On(n *kernel.Network) []Attachment {
	return slices.DeleteFunc(slices.Clone(v.Attachments), func(a Attachment) bool { return !a.On(n.Network) })
}

// Usage counts the addresses in each subnet of n, other programs' leases included.
func (v View) Usage(n *kernel.Network) ([]Usage, error) {
	held := map[netip.Addr]bool{}
	for _, a := range v.On(n) {
		for _, own := range a.Addresses {
			held[own.Prefix.Addr()] = a.Life == Dead || a.Life == Waiting
		}
	}
	return countAddresses(store.Find(v.planned, n.Network), held)
}
