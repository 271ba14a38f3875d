package attach

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/docker"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// To resume an attachment is to take its ADD again, into the namespace that Docker
// has made in place of the old one. It takes every step, so whatever an ADD gives
// comes back. The addresses and the MAC are the record's, since Nomad and the
// neighbours still know them.

// Resumed is the outcome of Resume.
type Resumed struct {
	Mended []drift.Fault
	// Waiting counts the allocations that are still without a namespace or a link.
	Waiting int
}

// Resume attaches the namespaces that Docker has made again, and frees the allocations
// that Docker no longer has. It asks Docker nothing unless one is waiting.
func (h *Host) Resume() (out Resumed, errs error) {
	records, err := state.InDocker()
	if err != nil {
		return out, err
	}
	parted := slices.DeleteFunc(records, func(r *state.Record) bool { return !nomad.Parted(h.inv, r) })
	out.Waiting = len(parted)
	for _, r := range inventory.OldestFirst(slices.Values(parted)) {
		sandbox, err := nomad.Locate(h.inv, r)
		if docker.IsDown(err) {
			break
		} else if err != nil { // the others would wait as long
			return out, errors.Join(errs, err)
		}
		mended, err := follow(h.inv, r, sandbox)
		if mended != "" {
			out.Waiting--
			out.Mended = append(out.Mended, drift.Fault{Piece: drift.Sandbox, Network: r.Network.Name, Text: mended})
		}
		if !state.IsBusy(err) {
			errs = errors.Join(errs, err)
		}
	}
	return out, errs
}

// follow acts on what became of r's namespace, and says what it mended, if anything.
func follow(h *inventory.Host, r *state.Record, sandbox nomad.Sandbox) (string, error) {
	switch sandbox.Fate {
	case nomad.Removed:
		if done, err := evict(h, r, Dead, "which Docker no longer has"); !done {
			return "", err
		}
		return r.String() + " has ended, and no DEL came for it", nil
	case nomad.Stuck:
		return "", sandbox.Refusal(r)
	case nomad.Remade:
		lock, err := state.TryLockAttachment(r.Name)
		if err != nil {
			return "", err
		}
		defer lock.Unlock()
		// Nomad's DEL, ADD or CHECK may have come while Docker was being asked.
		if now, err := reread(h, r); now == nil || !nomad.Parted(h, now) || now.Sandbox != r.Sandbox {
			return "", err
		}
		if err := resume(h, r, sandbox); err != nil {
			return "", err
		}
		return resumedText(r), nil
	default:
		return "", nil
	}
}

func resumedText(r *state.Record) string {
	return r.String() + " had no link in its new network namespace"
}

// resumeOnCheck resumes the attachment that a CHECK is about, if Docker has made
// its namespace again. The caller holds its lock.
func resumeOnCheck(h *inventory.Host, call Call, name string) error {
	r, err := state.Load(name)
	if err != nil || !nomad.Parted(h, r) {
		return nil // CHECK goes on to say what is wrong
	}
	sandbox, err := nomad.Locate(h, r)
	switch {
	case err != nil:
		return fmt.Errorf("%s has lost its link: %w", r, err)
	case sandbox.Fate == nomad.Stuck:
		return sandbox.Refusal(r)
	case sandbox.Fate != nomad.Remade || sandbox.Path != call.Netns:
		return nil
	}
	return resume(h, r, sandbox)
}

// resume takes the ADD of r, whose lock the caller holds. If it fails, r goes on waiting.
func resume(h *inventory.Host, r *state.Record, sandbox nomad.Sandbox) error {
	request := sandbox.Request
	a := addition{host: h, request: request, parts: r.Parts, resumed: r, call: Call{Role: request.Role, Key: r.Key, Netns: sandbox.Path}}
	if r.Delegate != nil {
		a.call.Path, a.call.Args = r.Delegate.Path, r.Delegate.Args
	}
	if err := a.retake(); err != nil {
		return fmt.Errorf("attach %s again: %w", r, err)
	}
	drift.Log([]drift.Fault{{Text: resumedText(r)}})
	return nil
}

func (a addition) retake() (err error) {
	if err := a.askForTheSame(); err != nil {
		return err
	}
	err = a.open()
	if a.sandbox != nil {
		defer a.sandbox.Close()
	}
	if err != nil {
		return err
	}
	if a.compat, err = compat.Add(a.host, a.call, a.resumed.Name, a.request); err != nil {
		return err
	}
	// The old namespace may linger for minutes, held by a socket that is closing.
	if err := a.host.Links.Delete(a.resumed.Name); err != nil {
		return err
	}
	_, err = a.allOrNothing(stepsOf(a.parts))
	return err
}

// askForTheSame has the request name the record's addresses and MAC. The network
// keeps its latest settings, which an old conflist must not loosen.
func (a addition) askForTheSame() (err error) {
	r, request := a.resumed, a.request
	if request.Interface.MAC, err = net.ParseMAC(r.MAC); err != nil {
		return err
	}
	request.IPAM.Fixed, request.IPAM.ResolvConf = nil, ""
	if r.LeaseDir != "" {
		for _, held := range r.Addresses {
			request.IPAM.Fixed = append(request.IPAM.Fixed, held.Prefix.Addr())
		}
	}
	return a.host.Read(func(tx *inventory.Tx) error {
		all, err := tx.All()
		latest := r.Network
		for _, other := range all {
			if other.Network.Name == latest.Name && other.Network.Bridge == latest.Bridge {
				latest = latest.Merge(other.Network)
			}
		}
		if n := tx.Plan.Find(latest); n != nil {
			latest = latest.Merge(n.Network)
		}
		latest.Parts &= request.Network.Parts
		request.Network = request.Network.Merge(latest)
		return err
	})
}

// requireSameAddresses fails where an IPAM plugin gives a resumed attachment others.
func (d *draft) requireSameAddresses() error {
	if d.resumed == nil {
		return nil
	}
	for _, given := range d.record.Addresses {
		if !d.resumed.Holds(given.Prefix.Addr()) {
			return fmt.Errorf("it would get %s, and Nomad knows it by another address; run `nomad alloc stop %s` to have it replaced", given.Prefix.Addr(), d.record.ContainerID)
		}
	}
	return nil
}

// Locate asks Docker what has become of the namespace of a record that is InDocker.
func (h *Host) Locate(r *state.Record) (nomad.Sandbox, error) { return nomad.Locate(h.inv, r) }
