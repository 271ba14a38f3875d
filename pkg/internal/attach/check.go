package attach

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Check compares an attachment with its record. It changes nothing, unless
// hints.RepairOnCheck has it mend the host's side first.
func (h *Host) Check(call Call, hints config.Hints) error {
	name, lock, err := compat.Lock(h.inv, call, hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()
	if hints.RepairOnCheck && call.Role.Parts().Has(config.PartLink) {
		if err := resumeOnCheck(h.inv, call, name); err != nil {
			return err
		}
	}
	if known, err := compat.Check(h.inv, call, name, hints); known || err != nil {
		return err
	}
	r, faults, err := examine(h.inv, call, name, hints)
	if err == nil && hints.RepairOnCheck && slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Mend != nil }) {
		_, _ = h.Repair() // the second look says whether that was enough for this attachment
		r, faults, err = examine(h.inv, call, name, hints)
	}
	if err != nil {
		return err
	}
	if err := summarize(faults); err != nil || r == nil || r.Delegate == nil || !call.Role.Parts().Has(config.PartAddress) {
		return err
	}
	return checkDelegate(r.Delegate, call, hints)
}

// examine returns the attachment's record, and the faults that concern it.
func examine(h *inventory.Host, call Call, name string, hints config.Hints) (r *store.Record, faults []drift.Fault, err error) {
	parts, w := call.Role.Parts(), &walk{one: true}
	err = look(h, w, func(tx *inventory.Tx) (err error) {
		// A firewall or portmap that had nothing to do has no record.
		if r, err = tx.Find(name); err != nil || r == nil && !parts.Has(config.PartAddress) {
			return err
		}
		if err := requireAlive(h, r, call.Key); err != nil {
			return err
		}
		parts &= r.Parts
		w.steps, w.records = stepsOf(parts), []*store.Record{r}
		return tx.CompletePlan()
	})
	if err != nil || r == nil {
		return nil, nil, err
	}
	faults = slices.DeleteFunc(w.found, func(f drift.Fault) bool {
		return f.Network != "" && f.Network != r.Network.Name || f.Address.IsValid() && !r.Holds(f.Address)
	})
	if !parts.Has(config.PartLink) {
		return r, faults, nil
	}
	inside, err := verifyInside(h, r, call.Netns, hints)
	return r, append(inside, faults...), err
}

func requireAlive(h *inventory.Host, r *store.Record, key store.Key) error {
	if r == nil {
		return cnierr.New(types.ErrUnknownContainer, "container %s has no attachment on %s; ADD it", key.ContainerID, key.IfName)
	}
	switch h.Life(r) {
	case Dead:
		return fmt.Errorf("link %s of %s is gone; ADD it again", r.Name, r)
	case Elsewhere:
		return inventory.ErrElsewhere(r)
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
	inside := *r
	if listed := address.InResult(hints.Prev, r.IfName); len(listed) > 0 {
		inside.Addresses = slices.DeleteFunc(listed, func(a store.Address) bool { return !r.Holds(a.Prefix.Addr()) && !onInterface(hints.Prev, a) })
	}
	return h.Links.VerifyInside(&inside, sandbox, routes)
}

// onInterface reports whether a result says which interface has a. One that
// names none may come from an earlier plugin.
func onInterface(result *types100.Result, a store.Address) bool {
	return slices.ContainsFunc(result.IPs, func(ip *types100.IPConfig) bool { return ip.Interface != nil && ipconv.Prefix(ip.Address) == a.Prefix })
}

// checkDelegate sends the plugin what it got at ADD, with the result to check.
// Without a result there is nothing that it could compare.
func checkDelegate(d *store.Delegate, call Call, hints config.Hints) error {
	if hints.Prev == nil {
		return nil
	}
	result, err := hints.Prev.GetAsVersion(hints.CNIVersion)
	if err == nil {
		d, err = ipam.With(d, result, "prevResult")
	}
	if err == nil {
		d, err = ipam.With(d, hints.CNIVersion, "cniVersion")
	}
	if err == nil {
		_, err = ipam.Call(d, "CHECK", call.Key, call.Netns)
	}
	return err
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
