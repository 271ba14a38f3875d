package attach

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Call is what a runtime says of every request, outside its JSON.
type Call struct {
	Role config.Role
	Key  state.Key
	// Netns, Path and Args are CNI_NETNS, CNI_PATH and CNI_ARGS.
	Netns, Path, Args string

	// name is that of the record, once the call has its lock.
	name string
}

func (c Call) delegate(d *config.Delegate) *state.Delegate {
	if d == nil {
		return nil
	}
	return &state.Delegate{Delegate: *d, Path: c.Path, Args: c.Args}
}

// Outcome is what an ADD made.
type Outcome struct {
	// Grant has the addresses, and the routes and DNS to report.
	ipam.Grant
	// Pair is nil under a role that makes no link.
	Pair *link.Pair
}

// addition is an ADD under way.
type addition struct {
	*Host
	call    Call
	request *config.Request
	parts   config.Parts
	sandbox *link.Sandbox

	record *state.Record
	// previous is the record that this one replaces, and returning says that it
	// is known to be dead.
	previous  *state.Record
	returning bool
	grant     ipam.Grant
	// byLeases says that the leases alone showed the addresses to be free.
	byLeases bool
	// unheard says that no neighbour can have the addresses in its cache.
	unheard bool
	// routes are those to report.
	routes []config.Route
	pair   *link.Pair

	// network is the network as it will be, and before as it was, or nil.
	network, before *state.Network
	// changed says that the bridge and the rules cannot be taken to be right.
	changed bool
	rivals  map[nat.Slot]nat.Element

	// written and planned say what a failure has to take back.
	written, planned bool
}

// Add attaches a container, or does the part of that which is the role's. It
// does all of it or none.
func (h *Host) Add(call Call, request *config.Request) (Outcome, error) {
	a := &addition{Host: h, call: call, request: request, parts: call.Role.Parts()}
	err := a.prepare()
	if a.sandbox != nil {
		defer a.sandbox.Close()
	}
	if err != nil {
		return Outcome{}, err
	}
	lock, err := a.call.lock(request.IPAM.LeaseDir)
	if err != nil {
		return Outcome{}, err
	}
	defer lock.Unlock()

	a.keepApart()
	if err := a.run(); err != nil {
		a.rollBack()
		return Outcome{}, err
	}
	return Outcome{ipam.Grant{Addresses: a.record.Addresses, Routes: a.routes, DNS: a.grant.DNS}, a.pair}, nil
}

// prepare checks the input that config could not, having no I/O.
func (a *addition) prepare() (err error) {
	if a.parts.Has(config.PartLink) {
		if a.sandbox, err = link.OpenSandbox(a.call.Netns); err != nil {
			return err
		}
	}
	if path := a.request.IPAM.ResolvConf; path != "" {
		if a.grant.DNS, err = ipam.ReadResolvConf(path); err != nil {
			return err
		}
	}
	if d := a.call.delegate(a.request.IPAM.Delegate); d != nil {
		return ipam.Find(d)
	}
	return nil
}

func (a *addition) run() error {
	// Another plugin may take its time, so it is asked outside the host's lock.
	if a.request.IPAM.Delegate != nil {
		if err := a.askDelegate(); err != nil {
			return err
		}
	}
	if err := a.patiently(a.attempt); err != nil || a.pair == nil {
		return err
	}
	if err := a.pair.Settle(!a.unheard); err != nil {
		return err
	}
	return a.pair.Commit()
}

// attempt claims everything, writes the record, and only then acts.
func (a *addition) attempt() error {
	if err := a.begin(); err != nil {
		return err
	}
	for _, s := range steps() {
		if s.claim != nil && a.parts.Has(s.parts) {
			if err := s.claim(a); err != nil {
				return err
			}
		}
	}
	settled := a.plan.Settled
	if err := a.writeRecord(); err != nil {
		return err
	}
	for _, s := range steps() {
		if s.apply != nil && a.parts.Has(s.parts) {
			if err := s.apply(a); err != nil {
				return err
			}
		}
	}
	a.plan.Settled = settled
	tookGateway := slices.ContainsFunc(a.record.Addresses, func(own state.Address) bool { return a.isGateway(own.Prefix.Addr()) })
	if a.planned && a.before != nil || tookGateway {
		a.repairQuietly() // new settings reach the old containers, and unused subnets go
	}
	a.sweep()
	return nil
}

// begin mends the host if it needs that, and starts the record.
func (a *addition) begin() error {
	healthy, err := a.recoverHost(a.request.Network)
	if err != nil {
		return err
	}
	a.changed = !healthy
	if a.written {
		return nil
	}
	a.record = &state.Record{
		Key: a.call.Key, Name: a.call.name, Network: a.request.Network, Workload: a.request.Workload,
		Created: time.Now().UTC(), Origin: a.links.Origin, Epoch: a.plan.Epoch, Sandbox: state.Sandbox{Path: a.call.Netns},
		LeaseDir: a.request.IPAM.LeaseDir, Delegate: a.call.delegate(a.request.IPAM.Delegate),
	}
	if a.sandbox != nil {
		a.record.Sandbox = a.sandbox.Sandbox
	}
	if err := a.meetPrevious(); err != nil {
		return err
	}
	if !a.parts.Has(config.PartAddress) {
		a.followEarlierPlugin()
	}
	a.record.Parts |= a.parts
	if a.parts.Has(config.PartPorts) {
		a.record.Ports = state.FoldPorts(a.request.Ports)
	}
	return nil
}

// meetPrevious deals with a record that the key already has.
func (a *addition) meetPrevious() error {
	old, err := a.find(a.record.Name)
	if old == nil {
		return err
	}
	a.previous, a.returning = old, false
	switch life := a.lifeOf(old); {
	case life == Elsewhere && state.HasPlan(old.Origin):
		return errElsewhere(old)
	case life != Alive:
		a.returning = true
	case !a.parts.Has(config.PartAddress) && a.cameAsGuest(old):
		a.previous = nil
		return a.moveGuest(old)
	case !a.parts.Has(config.PartAddress):
		// A later plugin of the chain adds its part to the same record.
		extended := *old
		extended.Network = old.Network.Merge(a.request.Network)
		a.record = &extended
	case old.Parts.Has(config.PartLink):
		veth, err := a.links.Link(old.Name)
		if err != nil {
			return err
		}
		if veth != nil && !link.Unfinished(veth) {
			return a.heldBy(old, fmt.Sprintf("interface %s is already attached for", old.IfName), "DEL it first")
		}
		// Its ADD was killed. The lock is dropped before the kernel's slow part.
		if err := a.links.Delete(old.Name); err != nil {
			return err
		}
		return errAgain
	}
	return nil
}

// followEarlierPlugin takes the addresses of a link that gangway did not make
// from the chain's result.
func (a *addition) followEarlierPlugin() {
	r := a.record
	if r.Parts.Has(config.PartLink) {
		return
	}
	r.Addresses = ContainerAddresses(a.request.Prev, r.IfName)
	if len(r.Addresses) > 0 {
		if by := a.links.LinkTo(r.Addresses[0].Prefix.Addr()); by != nil && by.Type() == "bridge" {
			r.Network.Bridge = by.Attrs().Name
		}
	}
}

// writeRecord replaces the previous record, after what only that one describes.
func (a *addition) writeRecord() error {
	if old := a.previous; old != nil {
		stale := config.AllParts
		if !a.returning && !a.parts.Has(config.PartAddress) {
			stale = a.parts // the record lives on, with another part
		}
		if err := a.removeElements(old, stale); err != nil {
			return err
		}
		if a.parts.Has(config.PartAddress) {
			if err := a.releaseAddresses(unreused(old, a.record)); err != nil {
				return err
			}
		}
		a.previous = nil
	}
	if err := a.save(a.record); err != nil {
		return err
	}
	a.written = true
	return nil
}

func (a *addition) askDelegate() error {
	err := a.patiently(func() error {
		if err := a.begin(); err != nil {
			return err
		}
		return a.writeRecord()
	})
	if err != nil {
		return err
	}
	a.grant, err = ipam.Ask(a.record.Delegate, a.call.Key, a.call.Netns)
	return err
}

// rollBack is a DEL, and then takes back what the ADD changed of its network.
func (a *addition) rollBack() {
	var err error
	if a.written {
		if a.record.Delegate != nil && len(a.grant.Addresses) == 0 {
			// The plugin refused, and may refuse the DEL for the same reason.
			err = a.releaseAddresses(a.record)
			a.record.Delegate = nil
		}
		if a.planned {
			err = errors.Join(err, a.writing(a.unplanNetwork))
		}
		err = errors.Join(err, a.remove(a.record, a.parts))
	}
	if err != nil {
		journal.Failure("undo the failed ADD of %s: %v", a.record, err)
	}
}

// Status fails if no ADD of request could work.
func (h *Host) Status(call Call, request *config.Request) error {
	if call.Role.Parts().Has(networked) {
		if _, err := h.reader.Generation(); err != nil {
			return err
		}
		if err := firewall.Require(&state.Network{Network: request.Network, Subnets: subnetsOf(request.IPAM.Ranges)}); err != nil {
			return err
		}
	}
	if err := state.Writable(); err != nil {
		return err
	}
	if d := call.delegate(request.IPAM.Delegate); d != nil {
		_, err := ipam.Call(d, "STATUS", state.Key{}, "")
		return err
	}
	return nil
}
