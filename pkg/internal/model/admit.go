package model

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Request is what one ADD asks for.
type Request struct {
	*config.Request
	// Record is the record as far as the request alone tells. With no Name, only the network is asked for.
	Record *store.Record
	// Granted and GrantedRoutes are what an IPAM plugin gave.
	Granted       []kernel.Address
	GrantedRoutes []config.Route
	// Reserved says that the key's record and veth are this ADD's own, from before it asked that plugin.
	Reserved bool
	// Resumed is the record that this ADD takes again, or nil.
	Resumed *store.Record
	// Answers are what the LAN has said so far.
	Answers Answers
}

// MakesLink reports whether the call is for a link, and not only for a later part of a chain or a lease.
func (r Request) MakesLink() bool { return r.Network.OwnsLinks() }

// AwaitsGrant reports whether an IPAM plugin is yet to be asked.
func (r Request) AwaitsGrant() bool { return r.IPAM.Delegate != nil && !r.Reserved }

// strict reports whether gangway may refuse what the reference plugins let pass.
func (r Request) strict() bool { return r.Role == config.RoleGangway }

// Vicinity is the facts that bear on one request.
type Vicinity struct {
	Leases Leases
	// Ports holds the published elements that the request's ports would clash with.
	Ports     map[nat.Slot]nat.Element
	Listeners []Listener

	// Unfinished says that the key's veth is there, and that the ADD that made it was cut short.
	Unfinished bool
	// InterfaceTaken says that another attachment has the interface's name in the container.
	InterfaceTaken bool
	// DefaultMetrics has the metrics of the container's default routes.
	DefaultMetrics map[netip.Prefix]int
	// MAC is who has the MAC that was asked for, or nil.
	MAC *link.MACUser
	// Unable says why the host cannot give a link what it asks for, or is nil.
	Unable error

	// Freed and Copied are read only for the cluster's bridge. Copied says that the
	// member was written on another machine.
	Freed  []store.Freed
	Copied bool

	// The rest is read only with a whole state.

	// Uses are the addresses that the host depends on.
	Uses []link.Use
	// Others has the addresses of other plugins' containers, by bridge.
	Others map[string][]netip.Addr
	// OthersAttached says that the request's bridge has ports that are not gangway's.
	OthersAttached bool
}

// Admission is what a request is granted.
type Admission struct {
	Record *store.Record
	// Networks is the state's networks as the request leaves them. Changed says
	// that the host's part differs for it.
	Networks []*store.Network
	Changed  bool
	// Network is the request's own among them. A lease alone has none.
	Network *store.Network
	// Gateways are the addresses that gangway is to put on the network's link.
	Gateways []netip.Prefix
	// Routes are those to report.
	Routes []config.Route
	// Unasked are addresses that the LAN must be asked for before the rest counts.
	Unasked []netip.Addr
	// Reused says that an address may have had another owner.
	Reused bool
	// LeasesSuffice says that from now on the leases alone tell which addresses are free.
	LeasesSuffice bool
}

// admission is an Admission in the making.
type admission struct {
	Admission
	state   State
	facts   Facts
	request Request
	// previous is the record that the key has, or nil.
	previous *store.Record
}

func newAdmission(s State, f Facts, r Request) *admission {
	a := &admission{Admission: Admission{Record: new(*r.Record), Networks: s.Networks, Routes: r.IPAM.Routes}, state: s, facts: f, request: r}
	if !r.Reserved {
		a.previous = s.Record(r.Record.Name)
	}
	a.proposeNetwork()
	return a
}

// Admit returns what a request would be granted, and all that is in its way. The
// state has the records of the key and of whoever holds its ports or its MAC. It is
// whole if NeedsWholeState says so.
func Admit(s State, f Facts, r Request) (Admission, []Conflict) {
	a := newAdmission(s, f, r)
	if r.Record.Name == "" {
		conflicts := a.admitNetwork()
		return a.Admission, conflicts
	}
	conflicts := slices.Concat(a.admitKey(), a.admitNetwork(), a.admitAddresses(), a.admitPorts(), a.admitInterface(), a.admitUnderPolicy(), a.admitToCluster())
	return a.Admission, conflicts
}

// NeedsWholeState reports whether Admit needs every record for a request. The usual
// ADD does not: its network is as it was, and the leases tell which address is next.
func NeedsWholeState(s State, f Facts, r Request) bool {
	a := newAdmission(s, f, r)
	switch {
	case a.Changed, a.unsafeOnLAN():
		return true
	case r.Record.Name == "":
		return false
	case r.IPAM.LeaseDir == "":
		return len(r.Granted) > 0
	case !f.Leases.Suffice, slices.ContainsFunc(r.IPAM.Fixed, a.outsideRanges):
		return true
	case a.previous != nil && (a.previous.LeaseDir != r.Record.LeaseDir || f.alive(a.previous)):
		return true
	default:
		return len(a.admitAddresses()) > 0
	}
}

// ChangesNetwork reports whether a request's network is new, or is to be otherwise.
func ChangesNetwork(s State, f Facts, r Request) bool { return newAdmission(s, f, r).Changed }

// admitKey meets the record that the key already has.
func (a *admission) admitKey() []Conflict {
	old := a.previous
	switch {
	case old == nil:
		return nil
	case a.facts.Presence[old.Name].InUseElsewhere:
		return refuse(ErrElsewhere(old))
	case !a.request.Network.Parts.Has(config.PartAddress): // each plugin of a chain adds its part to the same record
		return nil
	case a.facts.alive(old) && old.OwnsLink():
		c := a.facts.heldByLive(old, fmt.Sprintf("interface %s is already attached for", old.IfName), "DEL it first")
		if c.Holder = old; a.facts.Unfinished {
			c.Action = Evict
		}
		return []Conflict{c}
	case old.Delegate != nil, old.LeaseDir != "" && old.LeaseDir != a.Record.LeaseDir:
		// Its addresses came from elsewhere, and go back before the record is replaced.
		c := a.facts.heldByLive(old, "the container's ID is held by", "DEL it first")
		c.Action, c.Holder = Evict, old
		return []Conflict{c}
	default:
		return nil
	}
}

// admitInterface decides what the container will see.
func (a *admission) admitInterface() []Conflict {
	if !a.request.MakesLink() {
		return nil
	}
	a.chooseRoutes()
	switch {
	case a.facts.InterfaceTaken:
		return refuse(cnierr.New(types.ErrInvalidEnvironmentVariables,
			"CNI_IFNAME %q: the container already has a link of that name; pick another, or DEL the attachment that made it", a.Record.IfName))
	case a.facts.Unable != nil:
		return refuse(a.facts.Unable)
	default:
		return a.admitMAC()
	}
}

// admitMAC returns the conflict over a MAC that was asked for, if it is in use on the bridge.
func (a *admission) admitMAC() []Conflict {
	r, user := a.Record, a.facts.MAC
	if user == nil || user.Link == r.Name { // an earlier link of this key is admitKey's
		return nil
	}
	switch holder := a.state.Record(user.Link); {
	case holder != nil:
		return []Conflict{a.facts.heldBy(holder, fmt.Sprintf("MAC %s is in use by", r.MAC), "ask for another")}
	case user.Learned && r.LeaveDown: // it may be for a VM that is moving here, and still runs on its old host
		return nil
	case user.Learned:
		return refuse(cnierr.New(types.ErrTryAgainLater,
			"MAC %s is in use by a machine beyond port %s of bridge %s; ask for another or, if that machine has gone, run `bridge fdb del %[1]s dev %[2]s master`",
			r.MAC, user.Link, r.Network.Bridge))
	default: // another plugin's container may have ended, and the kernel be about to remove its link
		return []Conflict{{Action: Wait, Refusal: cnierr.New(types.ErrInvalidNetworkConfig,
			"MAC %s is in use on bridge %s, by link %s; ask for another", r.MAC, r.Network.Bridge, user.Link)}}
	}
}
