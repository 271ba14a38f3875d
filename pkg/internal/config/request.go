// Package config turns what a runtime sends (JSON, CNI_ARGS and runtimeConfig)
// into checked values. It does no I/O, and nothing below it checks again.
package config

import (
	"encoding/json"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// Role is the name that the binary was called by. It picks the keys, the
// defaults and the share of the work.
type Role string

// The names that the binary answers to.
const (
	RoleGangway   Role = "gangway"
	RoleBridge    Role = "bridge"
	RoleHostLocal Role = "host-local"
	RoleFirewall  Role = "firewall"
	RolePortmap   Role = "portmap"
	RoleLoopback  Role = "loopback"
)

// Parts is a set of the jobs that make up an attachment. Records store it, so
// the values never change.
type Parts uint8

// The jobs, one for each reference plugin.
const (
	PartAddress Parts = 1 << iota
	PartLink
	PartFirewall
	PartPorts

	AllParts = PartAddress | PartLink | PartFirewall | PartPorts
)

// Has reports whether p holds any of other.
func (p Parts) Has(other Parts) bool { return p&other != 0 }

// Parts returns the jobs that r does.
func (r Role) Parts() Parts {
	switch r {
	case RoleGangway:
		return AllParts
	case RoleBridge:
		return PartAddress | PartLink
	case RoleHostLocal:
		return PartAddress
	case RoleFirewall:
		return PartFirewall
	case RolePortmap:
		return PartPorts
	default:
		return 0
	}
}

// Request is a checked ADD, with every default filled in. Fields that belong
// to a part that the role does not do are zero.
type Request struct {
	Role       Role
	CNIVersion string
	Network    Network
	Interface  Interface
	IPAM       IPAM
	// Ports holds no duplicates, and no two entries that claim one host port,
	// except that under RolePortmap one with an address may precede a wildcard.
	Ports []Port
	// NeedsAgent refuses ADD while the host lacks the rules of gangway-agent.
	NeedsAgent bool
	// TakeOverHostPorts publishes a port although a host process listens on it.
	TakeOverHostPorts bool
	// TakeOverJobsPorts lets an ended allocation of any job give up a port, and not
	// only one of the same job. The reference portmap refuses no port.
	TakeOverJobsPorts bool
	// KeepLoopbackResolvers hands on those of ipam.resolvConf that no container can
	// reach, as the reference does.
	KeepLoopbackResolvers bool
	// DNS is the dns capability or, failing that, the dns key. When it is
	// empty, IPAM's applies.
	DNS      types.DNS
	Workload Workload
	// Prev is the earlier plugins' result in the current format, or nil.
	Prev *types100.Result
}

// Interface holds the settings of one container's link.
type Interface struct {
	// MTU is 0 where it is to follow the bridge or the uplink.
	MTU int
	// BridgeMTUFirst says that MTU is the reference's default, and so holds only on
	// an empty bridge of gangway's.
	BridgeMTUFirst bool
	// MAC is nil where gangway is to choose one.
	MAC          net.HardwareAddr
	DefaultRoute DefaultRoute
	// SpoofCheck is macspoofchk, and IPSpoofCheck is ipspoofchk.
	SpoofCheck, IPSpoofCheck bool
	DAD                      bool
	VLANs                    VLANs
	Bandwidth                Bandwidth
	// HearRouters leaves the container's accept_ra as it is, as the reference does.
	HearRouters bool
	// Delegated says that an IPAM plugin gives the addresses, once the link is there.
	Delegated bool
	// LeaveDown is disableContainerInterface.
	LeaveDown bool
}

// DefaultRoute says whether the container gets a default route by its gateway.
type DefaultRoute uint8

// The meanings of isDefaultGateway.
const (
	DefaultRouteNever DefaultRoute = iota
	// DefaultRouteIfNone yields to a default route that the container has.
	DefaultRouteIfNone
	DefaultRouteAlways
)

// IPAM says where addresses come from: Ranges, Delegate, or, for a network of
// layer 2 only, neither.
type IPAM struct {
	// Ranges gives one address from each set. The order is host-local's (the
	// ipRanges capability, subnet, ranges), which numbers its cursor files.
	Ranges []RangeSet
	// LeaseDir is <dataDir>/<network>, set along with Ranges.
	LeaseDir string
	// Fixed holds the addresses asked for. Each belongs to a different set of
	// Ranges, as SetOf says, and is no gateway.
	Fixed      []netip.Addr
	Routes     []Route
	ResolvConf string
	Delegate   *Delegate
}

// SetOf returns the index of the set that a fixed address belongs to, or -1, and a range
// with its subnet and gateway. That is the range that holds it, or else the first in whose
// subnet a machine may have it.
func (m IPAM) SetOf(addr netip.Addr) (int, Range) {
	inSubnet := func(r Range) bool { return r.Subnet.Addr().Less(addr) && addr.Compare(lastHost(r.Subnet)) <= 0 }
	for _, holds := range []func(Range) bool{func(r Range) bool { return r.Contains(addr) }, inSubnet} {
		for i, set := range m.Ranges {
			if at := slices.IndexFunc(set, holds); at >= 0 {
				return i, set[at]
			}
		}
	}
	return -1, Range{}
}

// Delegate is another IPAM plugin and what to send it.
type Delegate struct {
	// Type is a plain file name.
	Type string `json:"type"`
	// Config is the request as the runtime sent it.
	Config json.RawMessage `json:"config"`
}

// RangeSet is a list of ranges of one family that do not overlap.
type RangeSet []Range

// Range is the addresses from Start to End, both included, less the gateway.
type Range struct {
	Subnet  netip.Prefix `json:"subnet"`
	Start   netip.Addr   `json:"start"`
	End     netip.Addr   `json:"end"`
	Gateway netip.Addr   `json:"gateway"`
}

// Contains reports whether addr lies between r's ends.
func (r Range) Contains(addr netip.Addr) bool {
	return r.Start.Compare(addr) <= 0 && addr.Compare(r.End) <= 0
}

// Overlaps reports whether r and other share an address.
func (r Range) Overlaps(other Range) bool {
	return r.Contains(other.Start) || other.Contains(r.Start)
}

// Find returns the range of s that holds addr.
func (s RangeSet) Find(addr netip.Addr) (Range, bool) {
	for _, r := range s {
		if r.Contains(addr) {
			return r, true
		}
	}
	return Range{}, false
}

// Route is a route in the container. Without Via it uses the gateway of the
// container's first address of its family.
type Route struct {
	Dst      netip.Prefix `json:"dst"`
	Via      netip.Addr   `json:"via,omitzero"`
	MTU      int          `json:"mtu,omitzero"`
	AdvMSS   int          `json:"advmss,omitzero"`
	Priority int          `json:"priority,omitzero"`
	Table    *int         `json:"table,omitzero"`
	Scope    *int         `json:"scope,omitzero"`
}

// Workload is what the runtime calls the container. It is text from users.
type Workload struct {
	// Kind is "job" (Nomad), "pod" (Kubernetes) or empty.
	Kind      string `json:"kind,omitzero"`
	Namespace string `json:"namespace,omitzero"`
	Name      string `json:"name,omitzero"`
	// Group is a job's task group. It is empty in a record from before 0.3.0.
	Group string `json:"group,omitzero"`
}

// SameJob reports whether w and other differ at most in their groups.
func (w Workload) SameJob(other Workload) bool {
	w.Group = other.Group
	return w == other
}

// Hints is what could be read of a request for DEL, CHECK or GC. Those verbs
// work from the record, so no fault in the conflist may stop them: whatever is
// missing or invalid is zero here.
type Hints struct {
	CNIVersion string
	// Network is the network's name, if it is a valid one.
	Network string
	// Bridge is set where the role makes links.
	Bridge string
	// LeaseDir is set where the role has addresses from ranges.
	LeaseDir string
	Delegate *Delegate
	// RepairOnCheck is always set under the reference plugins' names.
	RepairOnCheck bool
	Prev          *types100.Result
	// Valid is GC's list of attachments to keep: nil where it is absent, null
	// or unreadable, and empty but not nil for [].
	Valid []types.GCAttachment
}
