package attach

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// Check compares an attachment with its record. It changes nothing, unless it is a
// new release's first call, or hints.RepairOnCheck has it mend the host's side first.
func (h *Host) Check(call Call, hints config.Hints) error {
	name, lock, err := compat.Lock(h.inv, call, hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	if plan, err := store.LoadPlan(h.inv.Links.Origin); err == nil && plan.Stamp.Release != "" && plan.Stamp.Release != version.Version {
		_, _ = h.Repair() // what follows says whether that was enough for this attachment
	}
	makesLinks := call.Role.Parts().Has(config.PartLink)
	if hints.RepairOnCheck && makesLinks {
		if err := resumeOnCheck(h.inv, call, name); err != nil {
			return err
		}
	}
	if known, err := compat.Check(h.inv, call, name, hints); known || err != nil {
		return err
	}

	r, faults, err := examine(h.inv, call, name, (*inventory.Tx).StateOfRules)
	if err == nil && len(faults) > 0 { // only a whole state shows who should have a port that two want
		r, faults, err = examine(h.inv, call, name, wholeState)
	}
	if err == nil && hints.RepairOnCheck && slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Mend != nil }) {
		_, _ = h.Repair() // the next look says whether that was enough for this attachment
		r, faults, err = examine(h.inv, call, name, wholeState)
	}
	if r == nil || err != nil {
		return err
	}
	if makesLinks && r.OwnsLink() {
		inside, err := verifyInside(h.inv, r, call.Netns, hints)
		if err != nil {
			return err
		}
		faults = append(inside, faults...)
	}
	if err := summarize(faults); err != nil || r.Delegate == nil || !makesLinks {
		return err
	}
	return checkDelegate(r.Delegate, call, hints)
}

// stateReader is one of a transaction's ways to read the state around some records.
type stateReader func(*inventory.Tx, ...*store.Record) (model.State, model.Facts, error)

func wholeState(tx *inventory.Tx, _ ...*store.Record) (model.State, model.Facts, error) {
	return tx.WholeState()
}

// examine returns the attachment's record, and the faults on the host that concern it.
func examine(h *inventory.Host, call Call, name string, read stateReader) (r *store.Record, _ []drift.Fault, _ error) {
	d := &diff{host: h}
	var want model.Host
	var plan *store.Plan
	err := h.Read(func(tx *inventory.Tx) (err error) {
		// A firewall or portmap that had nothing to do has no record.
		if r, err = tx.Find(name); err != nil || r == nil && !call.Role.Parts().Has(config.PartAddress) {
			return err
		}
		if err := requireAlive(h, r, call.Key); err != nil {
			return err
		}
		d.take(tx.VerifyLeases(r))
		if !(r.Parts & call.Role.Parts()).Has(store.Networked) {
			return nil
		}
		state, facts, err := read(tx, r)
		if err == nil && !state.Whole && state.Policies.Active() { // whose tables are rendered only whole
			state, facts, err = tx.WholeState()
		}
		if err != nil {
			return err
		}
		want, plan = model.Render(state, facts), tx.Plan
		d.compareBridges(tx, slices.DeleteFunc(slices.Clone(want.Networks), func(n *kernel.Network) bool { return !r.On(n.Network) }))
		d.compareTables(tx, want)
		d.compareNetfilter(tx, want, state.Policies)
		d.compareParts(tx, slices.DeleteFunc(slices.Clone(want.Parts), func(p model.Part) bool { return p.Record.Name != r.Name }))
		d.take(want.Denied, nil)
		return nil
	})
	if r == nil || err != nil {
		return nil, nil, err
	}
	if plan != nil {
		d.compareOutside(want, plan, r, firewall.Quick)
	}
	return r, slices.DeleteFunc(d.found, func(f drift.Fault) bool { return !concerns(f, r) }), d.failure()
}

// concerns reports whether a fault is about r, or about something that it shares.
func concerns(f drift.Fault, r *store.Record) bool {
	switch {
	case f.Attachment != "":
		return f.Attachment == r.Name
	case f.Address.IsValid() && !r.Holds(f.Address):
		return false
	default:
		return f.Network == "" || f.Network == r.Network.Name
	}
}

func requireAlive(h *inventory.Host, r *store.Record, key kernel.Key) error {
	if r == nil {
		return cnierr.New(types.ErrUnknownContainer, "container %s has no attachment on %s; ADD it", key.ContainerID, key.IfName)
	}
	switch h.Life(r) {
	case Dead:
		return fmt.Errorf("link %s of %s is gone; ADD it again", r.Name, r)
	case Elsewhere:
		return model.ErrElsewhere(r)
	default:
		return nil
	}
}

func verifyInside(h *inventory.Host, r *store.Record, netns string, hints config.Hints) ([]drift.Fault, error) {
	sandbox, err := link.OpenNetns(netns)
	if err != nil {
		return nil, err
	}
	defer sandbox.Close()
	// A later plugin that removes a route takes it out of the result too.
	routes := slices.DeleteFunc(slices.Clone(r.Routes), func(route config.Route) bool {
		return hints.Prev != nil && !slices.ContainsFunc(hints.Prev.Routes, func(listed *types.Route) bool {
			return listed != nil && ipconv.Prefix(listed.Dst).Masked() == route.Dst && (listed.GW == nil || ipconv.Addr(listed.GW) == route.Via)
		})
	})
	// One that changes an address says so there as well.
	inside := r.Attachment
	if listed := ipam.InResult(hints.Prev, r.IfName); len(listed) > 0 {
		inside.Addresses = slices.DeleteFunc(listed, func(a kernel.Address) bool { return !r.Holds(a.Prefix.Addr()) && !onInterface(hints.Prev, a) })
	}
	return h.Links.VerifyInside(&inside, sandbox, routes)
}

// onInterface reports whether a result says which interface has a. One that
// names none may come from an earlier plugin.
func onInterface(result *types100.Result, a kernel.Address) bool {
	return slices.ContainsFunc(result.IPs, func(ip *types100.IPConfig) bool { return ip.Interface != nil && ipconv.Prefix(ip.Address) == a.Prefix })
}

// summarize makes one line of the faults that are not minor.
func summarize(faults []drift.Fault) error {
	const shown = 3
	var texts []string
	remedy := "run `gangway repair`"
	for _, f := range faults {
		if !f.Minor && !slices.Contains(texts, f.Text) {
			if texts = append(texts, f.Text); f.Mend == nil {
				remedy = "restart the container"
			}
		}
	}
	if len(texts) == 0 {
		return nil
	}
	if len(texts) > shown {
		texts = append(texts[:shown], fmt.Sprintf("and %d more", len(texts)-shown))
	}
	return errors.New(strings.Join(append(texts, remedy), "; "))
}
