package attach

import (
	"errors"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/address"
	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/network"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/attach/policies"
	"github.com/gangway-cni/gangway/pkg/internal/attach/ports"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Outcome is what an ADD made.
type Outcome struct {
	// Grant has the addresses, and the routes and DNS to report.
	ipam.Grant
	// Pair is nil under a role that makes no link.
	Pair *link.Pair
}

// addition is the input of an ADD. Nothing in it changes while claims are heard.
type addition struct {
	host    *inventory.Host
	call    Call
	request *config.Request
	parts   config.Parts
	sandbox *link.Sandbox
	compat  *compat.Addition
	nomad   nomad.Addition
	// grant has the DNS of ipam.resolvConf, or all that an IPAM plugin gave.
	grant ipam.Grant
	// reservation is the first pass of an ADD that has asked an IPAM plugin. The
	// key's record and veth are then this ADD's own.
	reservation *draft
	// resumed is the record that this ADD takes again, or nil. See resume.go.
	resumed *store.Record
	// policyFiles may have been read ahead. See policyDrifted.
	policyFiles policies.Reading
}

// draft is what one hearing of the claims would take. Each hearing has a new one.
type draft struct {
	addition
	// record replaces previous, which may be nil.
	record, previous *store.Record

	change    network.Change
	addresses address.Claimed
	ports     ports.Claimed
	// routes are those to report.
	routes []config.Route

	// applied says that the claims were granted, so that a failure has something to take back.
	applied bool
	// opens says that the host's firewalls are to be opened for the record's addresses.
	opens bool
	// plan is as the transaction left it.
	plan     *store.Plan
	pair     *link.Pair
	announce bool
}

func (a addition) newDraft(tx *inventory.Tx) *draft {
	r := &store.Record{
		Key: a.call.Key, Name: a.compat.Name, Network: a.request.Network, Workload: a.request.Workload,
		Created: time.Now().UTC(), Origin: tx.Links.Origin, Epoch: tx.Plan.Epoch, Sandbox: store.Sandbox{Path: a.call.Netns},
		LeaseDir: a.request.IPAM.LeaseDir, Delegate: a.call.Delegate(a.request.IPAM.Delegate),
	}
	if a.sandbox != nil {
		r.Sandbox = a.sandbox.Sandbox
	}
	if a.resumed != nil {
		r.Created, r.NoResolver = a.resumed.Created, a.resumed.NoResolver
	} else if a.lacksResolver() {
		r.NoResolver = a.request.IPAM.ResolvConf
	}
	return &draft{addition: a, record: r, routes: a.request.IPAM.Routes, plan: tx.Plan}
}

// Add attaches a container, or does the part of that which is the role's. It
// does all of it or none.
func (h *Host) Add(call Call, request *config.Request) (Outcome, error) {
	a := addition{host: h.inv, call: call, request: request, parts: call.Role.Parts()}
	if a.parts.Has(config.PartLink) {
		a.policyFiles = policies.ReadAhead()
	}
	err := a.open()
	if a.sandbox != nil {
		defer a.sandbox.Close()
	}
	if err != nil {
		return Outcome{}, err
	}
	name, lock, err := compat.Lock(h.inv, call, request.IPAM.LeaseDir)
	if err != nil {
		return Outcome{}, err
	}
	defer lock.Unlock()
	if a.nomad, err = nomad.Add(h.inv, call, name, request); err != nil {
		return Outcome{}, err
	}
	if a.compat, err = compat.Add(h.inv, call, name, request); err != nil {
		return Outcome{}, err
	}
	d, err := a.allOrNothing(stepsOf(a.parts))
	if err != nil {
		return Outcome{}, err
	}
	if path := d.record.NoResolver; path != "" {
		journal.Notice("%s gets no name server, since ipam.resolvConf %s lists none that a container can reach; name one in dns.nameservers", d.record, path)
	}
	sweep(h.inv, d.plan, d.record.Network.Name)
	return Outcome{ipam.Grant{Addresses: d.record.Addresses, Routes: d.routes, DNS: d.grant.DNS}, d.pair}, nil
}

// SetUp gives a network the bridge and rules that its first ADD would, and
// reports whether that was needed. A cluster's node forwards Service traffic
// before it has a pod, and no runtime calls a plugin for that.
func (h *Host) SetUp(request *config.Request) (bool, error) {
	a := addition{host: h.inv, call: Call{Role: request.Role}, request: request, parts: request.Role.Parts(), compat: &compat.Addition{}}
	d, err := a.allOrNothing(in(stepsOf(a.parts), ofNetwork, ofHost))
	return err == nil && d.change.Differs, err
}

// open checks the input that config could not, having no I/O.
func (a *addition) open() (err error) {
	if a.parts.Has(config.PartLink) {
		if a.sandbox, err = link.OpenNetns(a.call.Netns); err != nil {
			return err
		}
	}
	if path := a.request.IPAM.ResolvConf; path != "" {
		read := ipam.ReadResolvConf
		if a.call.Role == config.RoleGangway {
			read = ipam.ReadResolvers
		}
		if a.grant.DNS, err = read(path); err != nil {
			return err
		}
	}
	if d := a.call.Delegate(a.request.IPAM.Delegate); d != nil {
		return ipam.Find(d)
	}
	return nil
}

// lacksResolver reports whether the container's name servers were to come from
// ipam.resolvConf, which has none.
func (a addition) lacksResolver() bool {
	return a.request.IPAM.ResolvConf != "" && a.request.DNS.IsEmpty() && len(a.grant.DNS.Nameservers) == 0
}

// startOverFor bounds how long an ADD keeps trying while others flush or wipe.
const startOverFor = 5 * time.Second

// allOrNothing takes some steps, and takes them back if any fails. If the cause
// was a flush or a deletion of state under its feet, it starts over.
func (a addition) allOrNothing(some []step) (*draft, error) {
	var deadline time.Time
	for {
		d, err := a.take(some)
		if err == nil {
			return d, nil
		}
		rollBack(d, some)
		if !errors.Is(err, nat.ErrChanged) && !errors.Is(err, store.ErrChanged) && !store.IsBusy(err) {
			return nil, err
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(startOverFor)
		} else if time.Now().After(deadline) {
			return nil, cnierr.New(types.ErrTryAgainLater, "%w; try again", err)
		}
	}
}

// take is one ADD from start to end. With an error, it returns the draft that got
// furthest, if there is one.
func (a addition) take(some []step) (*draft, error) {
	if a.awaitsGrant() {
		var err error
		if a.reservation, a.grant, err = a.reserve(some); err != nil {
			return a.reservation, err
		}
	}
	if err := a.requireFirewalls(); err != nil {
		return a.reservation, err
	}
	d, err := a.settle(some)
	if a.reservation != nil && (d == nil || !d.applied) {
		d = a.reservation
	} else if a.reservation != nil {
		d.change.Follow(a.reservation.change)
	}
	for _, s := range some {
		if err == nil && s.finish != nil {
			err = s.finish(a.host, d)
		}
	}
	return d, err
}

func (a addition) requireFirewalls() error {
	given := slices.Concat(a.grant.Addresses, address.InResult(a.request.Prev, a.call.Key.IfName))
	if a.parts.Has(config.PartLink) {
		given = a.grant.Addresses
	}
	return network.RequireFirewalls(a.host, a.request.Network, append(network.Subnets(a.request.IPAM.Ranges), store.SubnetsOf(given)...))
}

// rollBack is a DEL that also takes back what the ADD changed of its network.
func rollBack(d *draft, some []step) {
	if d == nil {
		return
	}
	if d.applied {
		if err := undo(d.host, removal{record: d.record, parts: d.parts, change: d.change, resumed: d.resumed}, some); err != nil {
			journal.Failure("undo the failed ADD of %s: %v", d.record, err)
		}
	}
	if d.plan.FirewallsDue != 0 { // a repair on the way has left its other half
		catchUp(d.host).log()
	}
}
