package attach

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Check compares an attachment with its record. It changes nothing, unless
// hints.RepairOnCheck has it mend the host's side first.
func (h *Host) Check(call Call, hints config.Hints) error {
	lock, err := call.lock(hints.LeaseDir)
	if err != nil {
		return err
	}
	defer lock.Unlock()

	if r, err := state.Load(call.name); call.Role.Parts().Has(config.PartAddress) && h.mayBeForeign(call, r, err) {
		if known, err := h.checkForeign(call, hints, r); known || err != nil {
			return err
		}
	}
	r, faults, err := h.examine(call, hints)
	if err == nil && hints.RepairOnCheck && slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Mend != nil }) {
		if err = h.writing(func() error { h.repairQuietly(); return nil }); err == nil {
			r, faults, err = h.examine(call, hints)
		}
	}
	if err != nil {
		return err
	}
	if err := summarize(faults); err != nil || r == nil || r.Delegate == nil || !call.Role.Parts().Has(config.PartAddress) {
		return err
	}
	return checkDelegate(r.Delegate, call, hints)
}

// checkDelegate sends the plugin what it got at ADD, with the result to check.
// Without a result there is nothing that it could compare.
func checkDelegate(d *state.Delegate, call Call, hints config.Hints) error {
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

// examine returns the attachment's record, and the faults that concern it.
func (h *Host) examine(call Call, hints config.Hints) (r *state.Record, faults []drift.Fault, err error) {
	parts, run := call.Role.Parts(), &walk{}
	err = h.reading(func() (err error) {
		if r, err = h.find(call.name); err != nil {
			return err
		}
		if r == nil && !parts.Has(config.PartAddress) {
			return nil // a firewall or portmap that had nothing to do
		}
		if err := h.requireAlive(r, call.Key); err != nil {
			return err
		}
		if !h.plan.Settled {
			live, err := h.alive()
			if err != nil {
				return err
			}
			h.replan(live)
		}
		n := h.plan.Find(r.Network)
		for _, s := range steps() {
			if s.verify != nil && (parts & r.Parts).Has(s.parts) && (n != nil || s.parts == config.PartAddress) {
				run.handle(s.verify(h, r, n))
			}
		}
		return run.failure()
	})
	if err != nil || r == nil {
		return nil, nil, err
	}
	faults = slices.DeleteFunc(run.found, func(f drift.Fault) bool { return f.Network != "" && f.Network != r.Network.Name })
	if !(parts & r.Parts).Has(config.PartLink) {
		return r, faults, nil
	}
	inside, err := h.verifyInside(r, call.Netns, hints)
	return r, append(inside, faults...), err
}

func (h *Host) requireAlive(r *state.Record, key state.Key) error {
	if r == nil {
		return cnierr.New(types.ErrUnknownContainer, "container %s has no attachment on %s; ADD it", key.ContainerID, key.IfName)
	}
	switch h.lifeOf(r) {
	case Dead:
		return fmt.Errorf("link %s of %s is gone; ADD it again", r.Name, r)
	case Elsewhere:
		return errElsewhere(r)
	default:
		return nil
	}
}

func (h *Host) verifyInside(r *state.Record, netns string, hints config.Hints) ([]drift.Fault, error) {
	sandbox, err := link.OpenSandbox(netns)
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
	return h.links.VerifyInside(r, sandbox, routes)
}
