package attach

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// To resume an attachment is to take its ADD again, into the namespace that Docker
// has made in place of the old one. It is a whole ADD, so whatever an ADD gives
// comes back.

// Resumed is the outcome of Resume.
type Resumed struct {
	Mended []drift.Fault
	// Waiting counts the allocations that are still without a namespace or a link.
	Waiting int
}

// Resume attaches the namespaces that Docker has made again, and frees the allocations
// that Docker no longer has, but for those that spare, if given, keeps waiting. It asks
// Docker nothing unless one is waiting.
func (h *Host) Resume(spare func(name string) bool) (out Resumed, errs error) {
	sandboxes, errs := nomad.Repair(h.inv)
	var unanswered error
	for _, s := range sandboxes {
		if s.Fate == nomad.Removed && spare != nil && spare(s.Record.Name) {
			s.Fate = nomad.Stopped
		}
		mended, err := follow(h.inv, s)
		if mended.Text == "" {
			out.Waiting++
		} else {
			out.Mended = append(out.Mended, mended)
		}
		if s.Fate == nomad.Unknown && !docker.IsDown(s.Why) {
			unanswered = cmp.Or(unanswered, s.Why)
		} else if !store.IsBusy(err) {
			errs = errors.Join(errs, err)
		}
	}
	return out, errors.Join(errs, unanswered)
}

// follow acts on what became of a namespace, and says what it mended, if anything.
func follow(h *inventory.Host, s nomad.Sandbox) (mended drift.Fault, _ error) {
	switch r := s.Record; s.Fate {
	case nomad.Removed:
		if done, err := evict(h, r, Dead, "which Docker no longer has"); !done {
			return mended, err
		}
		return sandboxFault(r, " has ended, and no DEL came for it", "freed the addresses and ports of %s, which has ended"), nil
	case nomad.Stuck:
		return mended, s.Refusal()
	case nomad.Remade:
		lock, err := store.TryLockAttachment(r.Name)
		if err != nil {
			return mended, err
		}
		defer lock.Unlock()
		if now, err := reread(h, r); !s.Holds(h, now) {
			return mended, err
		}
		if err := resume(h, s); err != nil {
			return mended, err
		}
		return resumedFault(r), nil
	default:
		return mended, nil
	}
}

func sandboxFault(r *store.Record, text, done string) drift.Fault {
	return drift.Fault{Piece: drift.Sandbox, Network: r.Network.Name, Text: r.String() + text, Done: fmt.Sprintf(done, r)}
}

func resumedFault(r *store.Record) drift.Fault {
	return sandboxFault(r, " had no link in its new network namespace", "attached %s in its new network namespace")
}

// resumeOnCheck resumes the attachment that a CHECK is about, if Docker has made
// its namespace again. The caller holds its lock.
func resumeOnCheck(h *inventory.Host, call Call, name string) error {
	s, err := nomad.Check(h, call, name)
	if s == nil {
		return err
	}
	return resume(h, *s)
}

// resume takes the ADD of a record whose lock the caller holds. If that fails, the
// record goes on waiting.
func resume(h *inventory.Host, s nomad.Sandbox) error {
	if err := retake(h, s); err != nil {
		return fmt.Errorf("attach %s again: %w", s.Record, err)
	}
	h.CountRepair()
	drift.Log([]drift.Fault{resumedFault(s.Record)})
	return nil
}

func retake(h *inventory.Host, s nomad.Sandbox) (err error) {
	r := s.Record
	readInputs(h)
	a := &addition{host: h, resumed: r}
	if a.call, a.request, err = s.ADD(h); err != nil {
		return err
	}
	defer a.close()
	if err := a.open(); err != nil {
		return err
	}
	a.compat = compat.Add(h, a.call, r.Name, a.request)
	// The old namespace may linger for minutes, held by a socket that is closing.
	if err := h.DeleteLinks(r.Name); err != nil {
		return err
	}
	return a.run()
}

// Sandboxes says what has become of the namespace of every allocation in Docker.
// It changes nothing.
func (h *Host) Sandboxes() ([]nomad.Sandbox, error) { return nomad.Doctor(h.inv) }
