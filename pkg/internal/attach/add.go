package attach

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/attach/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Outcome is what an ADD made.
type Outcome struct {
	// Grant has the addresses, and the routes and DNS to report.
	ipam.Grant
	// Pair is nil under a role that makes no link.
	Pair *link.Pair
}

// addition is one ADD.
type addition struct {
	host *inventory.Host
	call Call
	// request is as the runtime sent it.
	request *config.Request
	// sandbox is nil unless the ADD makes a link.
	sandbox *link.Sandbox
	compat  *compat.Addition
	nomad   nomad.Addition
	// resumed is the record that this ADD takes again, or nil. See resume.go.
	resumed *store.Record
	// dns is that of ipam.resolvConf.
	dns types.DNS
	// announced says that the network managers have heard of its bridge.
	announced bool
	// announcement is held from then until the plan has the bridge, or the ADD fails.
	announcement *store.Lock
	// answers are what the LAN has said of the addresses that it was asked for.
	answers model.Answers

	progress
}

// progress is what an ADD has done so far. rollBack takes it back.
type progress struct {
	// Admission is zero until the ADD has begun to write.
	model.Admission
	// earlier and earlierNetwork are what it has replaced. Either may be nil.
	earlier        *store.Record
	earlierNetwork *store.Network
	changedNetwork bool

	// described is the admitted network, as the kernel's packages take it.
	described *kernel.Network
	pair      *link.Pair
	// grant is what an IPAM plugin gave, once it has been asked.
	grant *ipam.Grant
	// plan is as the last transaction left it.
	plan *store.Plan
}

// Add attaches a container, or does the part of that which is the role's. It
// does all of it or none.
func (h *Host) Add(call Call, request *config.Request) (Outcome, error) {
	readInputs(h.inv)
	a := &addition{host: h.inv, call: call, request: request}
	defer a.close()
	if err := a.open(); err != nil {
		return Outcome{}, err
	}
	request = a.request
	name, lock, err := compat.Lock(h.inv, call, request.IPAM.LeaseDir)
	if err != nil {
		return Outcome{}, err
	}
	defer lock.Unlock()
	if a.nomad, err = nomad.Add(h.inv, call, name, request); err != nil {
		return Outcome{}, err
	}
	a.compat = compat.Add(h.inv, call, name, request)
	if err := a.run(); err != nil {
		return Outcome{}, err
	}
	sweep(h.inv, a.plan, request.Network.Name)
	return a.outcome(), nil
}

// attach is ADD. It fails with conflicts if something is in the way, and run then
// calls it again once that has gone.
func (a *addition) attach() error {
	if err := a.askIPAMPlugin(); err != nil {
		return err
	}
	if err := a.requireFirewalls(); err != nil {
		return err
	}
	if err := a.host.Update(func(tx *inventory.Tx) error { return a.admitAndApply(tx, a.request) }); err != nil {
		return err
	}
	// What follows may wait for others, and so comes after the host's lock.
	if err := a.openFirewalls(); err != nil {
		return err
	}
	// Forwarding is the last change to the host, so that every firewall is ready for it.
	if a.described != nil {
		if err := drift.Ensure(link.VerifyRouting(a.described), nil); err != nil {
			return err
		}
	}
	return a.awaitLink()
}

// admitAndApply is the part of ADD that holds the host's lock.
func (a *addition) admitAndApply(tx *inventory.Tx, request *config.Request) error {
	a.plan = tx.Plan
	if err := refresh(tx, request.Network); err != nil {
		return err
	}
	asked, err := a.ask(tx, request)
	if err != nil {
		return err
	}
	state, facts, err := tx.Survey(asked, a.sandbox)
	if err != nil {
		return err
	}
	admitted, inTheWay := model.Admit(state, facts, asked)
	if err := a.checkConflicts(tx, admitted, facts, inTheWay); err != nil {
		return err
	}
	return a.apply(tx, asked, admitted, state.Record(asked.Record.Name))
}

// SetUp gives a network the bridge and rules that its first ADD would, and
// reports whether that was needed. A cluster's node forwards Service traffic
// before it has a pod, and no runtime calls a plugin for that.
func (h *Host) SetUp(request *config.Request) (bool, error) {
	a := &addition{host: h.inv, request: request, compat: &compat.Addition{}}
	err := a.run()
	return err == nil && a.changedNetwork, err
}

// open completes and checks the input as config could not, having no I/O.
func (a *addition) open() (err error) {
	if err := a.joinCluster(); err != nil {
		return err
	}
	if a.request.Network.OwnsLinks() {
		if a.sandbox, err = link.OpenNetns(a.call.Netns); err != nil {
			return err
		}
	}
	if path := a.request.IPAM.ResolvConf; path != "" {
		read := ipam.ReadResolvers
		if a.request.KeepLoopbackResolvers {
			read = ipam.ReadResolvConf
		}
		if a.dns, err = read(path); err != nil {
			return err
		}
	}
	if d := a.call.Delegate(a.request.IPAM.Delegate); d != nil {
		return ipam.Find(d)
	}
	return nil
}

func (a *addition) close() {
	if a.sandbox != nil {
		a.sandbox.Close()
	}
}

// ask returns request as the model takes it.
func (a *addition) ask(tx *inventory.Tx, request *config.Request) (asked model.Request, err error) {
	asked = model.Request{Request: request, Record: a.draft(tx, request), Resumed: a.resumed, Answers: a.answers}
	if a.grant != nil {
		asked.Reserved, asked.Granted, asked.GrantedRoutes = true, a.grant.Addresses, a.grant.Routes
		asked.Record.MAC = a.Record.MAC
	}
	asked.Record, err = a.compat.Follow(tx, asked.Record)
	return asked, err
}

// draft returns the record as far as request alone tells.
func (a *addition) draft(tx *inventory.Tx, request *config.Request) *store.Record {
	settings := request.Interface
	r := &store.Record{
		Attachment: kernel.Attachment{
			Key: a.call.Key, Name: a.compat.Name, Network: request.Network, Workload: request.Workload, Ports: kernel.FoldPorts(request.Ports),
			SpoofCheck: settings.SpoofCheck, IPSpoofCheck: settings.IPSpoofCheck, LeaveDown: settings.LeaveDown, VLANs: settings.VLANs, Bandwidth: settings.Bandwidth,
		},
		Parts: request.Network.Parts, Created: time.Now().UTC(), Origin: tx.Links.Origin, Epoch: tx.Plan.Epoch, Sandbox: kernel.Sandbox{Path: a.call.Netns},
		LeaseDir: request.IPAM.LeaseDir, Delegate: a.call.Delegate(request.IPAM.Delegate),
	}
	if a.sandbox != nil {
		r.Sandbox, r.MAC = a.sandbox.Sandbox, link.NewMAC(settings).String()
	}
	if a.resumed != nil {
		r.Created, r.NoResolver = a.resumed.Created, a.resumed.NoResolver
	} else if request.DNS.IsEmpty() && len(model.Resolvers(a.host.Member(), r, a.dns).Nameservers) == 0 {
		r.NoResolver = request.IPAM.ResolvConf
	}
	return r
}

// awaitLink waits until the first packet will get through, and marks the attachment as finished.
func (a *addition) awaitLink() error {
	if a.pair == nil {
		return nil
	}
	// Flows that were allowed pass unjudged, and the agent may have been down when the address's last pod went.
	if a.request.NeedsAgent && a.Reused {
		if err := a.host.Tables.ForgetAddresses(kernel.Addrs(a.Record.Addresses)); err != nil {
			return err
		}
	}
	// An announcement goes to every port of the bridge, so it is saved for the
	// addresses that may have been there before.
	if err := a.pair.Settle(a.Reused); err != nil {
		return err
	}
	if len(a.pair.Unset) > 0 {
		warn("/proc/sys is read-only, so %s lacks %s", a.Record, strings.Join(a.pair.Unset, ", "))
	}
	if err := awaitNetworkPolicy(a.host, a.Record.Name); err != nil {
		return err
	}
	return a.pair.Commit()
}

func (a *addition) outcome() Outcome {
	if path := a.Record.NoResolver; path != "" {
		journal.Notice("%s gets no name server, since ipam.resolvConf %s lists none that a container can reach; name one in dns.nameservers", a.Record, path)
	}
	if a.grant != nil {
		a.dns = a.grant.DNS
	}
	a.dns = model.Resolvers(a.host.Member(), a.Record, a.dns)
	return Outcome{ipam.Grant{Addresses: a.Record.Addresses, Routes: a.Routes, DNS: a.dns}, a.pair}
}

// warn tells of something that an ADD goes on without. Some runtimes discard stderr.
func warn(format string, args ...any) {
	journal.Notice(format, args...)
	fmt.Fprintln(os.Stderr, "gangway:", journal.OneLine(fmt.Sprintf(format, args...)))
}
