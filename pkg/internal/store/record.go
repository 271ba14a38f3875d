package store

import (
	"cmp"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"iter"
	"math"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

const (
	// Network managers and monitoring leave "veth*" alone. The g is no hex
	// digit, so the names that other plugins draw never collide with these.
	namePrefix = "vethg"
	nameLength = 15
)

// Key identifies an attachment, as it does in the CNI specification.
type Key struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifName"`
}

// Name returns the attachment's short name. It names the host veth and the
// record, and marks the attachment's map elements.
func (k Key) Name() string {
	sum := sha256.Sum256([]byte(k.ContainerID + "\x00" + k.IfName))
	return (namePrefix + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:10])))[:nameLength]
}

// IsName reports whether name has the form that Key.Name returns.
func IsName(name string) bool {
	hash, ok := strings.CutPrefix(name, namePrefix)
	return ok && len(name) == nameLength && strings.Trim(hash, "abcdefghijklmnopqrstuvwxyz234567") == ""
}

// Record describes one attachment, fully enough to check it, mend it and
// remove it without a conflist.
type Record struct {
	Format int `json:"format"`
	Key
	// Name is the key's name. It is the file's name too, and so is not stored.
	Name     string          `json:"-"`
	Parts    config.Parts    `json:"parts"`
	Network  config.Network  `json:"network"`
	Workload config.Workload `json:"workload,omitzero"`
	// WorkloadLost marks a rebuilt record whose container may have had a Workload.
	WorkloadLost bool      `json:"workloadLost,omitzero"`
	Created      time.Time `json:"created"`
	Origin       Origin    `json:"origin"`
	// Epoch is that of the plan under which the record was written.
	Epoch   int64   `json:"epoch,omitzero"`
	Sandbox Sandbox `json:"sandbox,omitzero"`

	Addresses []Address `json:"addresses,omitempty"`
	LeaseDir  string    `json:"leaseDir,omitzero"`
	Delegate  *Delegate `json:"delegate,omitzero"`
	// Later are the addresses that plugins after gangway's bridge added to the result.
	// firewall opens them, but they have no lease here.
	Later []netip.Addr `json:"later,omitempty"`
	// Targets are where ports lead in place of Addresses that such a plugin replaced.
	Targets []netip.Addr `json:"targets,omitempty"`
	// Adopted marks leases that another program wrote. Origin is then the
	// boot in which gangway first saw them.
	Adopted bool `json:"adopted,omitzero"`

	// NoResolver is the ipam.resolvConf that gave the container no name server.
	NoResolver string `json:"noResolver,omitzero"`

	// Routes are those that gangway put in the container.
	Routes     []config.Route `json:"routes,omitempty"`
	MAC        string         `json:"mac,omitzero"`
	SpoofCheck bool           `json:"spoofCheck,omitzero"`
	LeaveDown  bool           `json:"leaveDown,omitzero"`
	// Fallback says that Routes all stand behind default routes that the container had before.
	Fallback bool `json:"fallback,omitzero"`
	// IPSpoofCheck is ipspoofchk, where SpoofCheck is macspoofchk.
	IPSpoofCheck bool             `json:"ipSpoofCheck,omitzero"`
	VLANs        config.VLANs     `json:"vlans,omitzero"`
	Bandwidth    config.Bandwidth `json:"bandwidth,omitzero"`

	Ports Ports `json:"ports,omitempty"`
}

// Sandbox is the container's network namespace.
type Sandbox struct {
	Path  string `json:"path"`
	Inode uint64 `json:"inode,omitzero"`
}

// Address is one of a container's addresses.
type Address struct {
	Prefix  netip.Prefix `json:"address"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// OtherLink marks an address that a chain's result gives to another interface than
	// the attachment's. firewall opens it, but it has no lease here and gets no port.
	OtherLink bool `json:"otherLink,omitzero"`
}

// Delegate is how to reach the IPAM plugin that gave the addresses.
type Delegate struct {
	config.Delegate
	// Path and Args are CNI_PATH and CNI_ARGS.
	Path string `json:"path"`
	Args string `json:"args,omitzero"`
}

// String names the attachment for an operator, as in
// "job default/web (container 3f9a1c2e, network mynet)".
func (r *Record) String() string {
	if r.ContainerID == "" {
		return "the attachment on " + r.Name
	}
	if w := r.Workload; w.Name != "" {
		// Where an error is shown, a line break would pass for the start of another.
		name := strings.ReplaceAll(strings.TrimPrefix(w.Namespace+"/"+w.Name, "/"), "\n", `\n`)
		return fmt.Sprintf("%s %s (container %s, network %s)", w.Kind, name, r.ShortID(), r.Network.Name)
	}
	return fmt.Sprintf("container %s (network %s)", r.ShortID(), r.Network.Name)
}

// ShortID abbreviates a container ID that is a hash or a UUID.
func (r *Record) ShortID() string {
	if len(r.ContainerID) >= 32 && strings.Trim(r.ContainerID, "0123456789abcdef-") == "" {
		return r.ContainerID[:8]
	}
	return r.ContainerID
}

// Addr returns the first address of one family.
func (r *Record) Addr(ipv6 bool) (Address, bool) {
	for _, a := range r.Addresses {
		if a.Prefix.Addr().Is6() == ipv6 && !a.OtherLink {
			return a, true
		}
	}
	return Address{}, false
}

// Target returns the address of one family that r's ports lead to.
func (r *Record) Target(ipv6 bool) (netip.Addr, bool) {
	if at := slices.IndexFunc(r.Targets, func(addr netip.Addr) bool { return addr.Is6() == ipv6 }); at >= 0 {
		return r.Targets[at], true
	}
	a, ok := r.Addr(ipv6)
	return a.Prefix.Addr(), ok
}

// Holds reports whether addr is one of r's addresses.
func (r *Record) Holds(addr netip.Addr) bool {
	return slices.ContainsFunc(r.Addresses, func(a Address) bool { return a.Prefix.Addr() == addr })
}

// HasDefaultRoute reports whether this link gives the container the default route that it uses.
func (r *Record) HasDefaultRoute() bool {
	return !r.Fallback && slices.ContainsFunc(r.Routes, func(route config.Route) bool { return route.Dst.Bits() == 0 && inMainTable(route) })
}

// Outranks reports whether the container's replies in one family leave by r's
// link sooner than by other's. Of two equal IPv4 routes the later wins, and
// IPv6 uses both.
func (r *Record) Outranks(other *Record, ipv6 bool) bool {
	ours, theirs := r.defaultMetric(ipv6), other.defaultMetric(ipv6)
	return ours < theirs || ours == theirs && ours != noDefaultRoute && !ipv6 && r.Created.After(other.Created)
}

const noDefaultRoute = math.MaxInt

func (r *Record) defaultMetric(ipv6 bool) int {
	const usualIPv6Metric = 1024
	best := noDefaultRoute
	for _, route := range r.Routes {
		if route.Dst.Bits() != 0 || route.Dst.Addr().Is6() != ipv6 || !inMainTable(route) {
			continue
		}
		if ipv6 {
			route.Priority = cmp.Or(route.Priority, usualIPv6Metric)
		}
		best = min(best, route.Priority)
	}
	return best
}

func inMainTable(route config.Route) bool {
	return route.Table == nil || *route.Table == unix.RT_TABLE_UNSPEC || *route.Table == unix.RT_TABLE_MAIN
}

// Ports is a list of published ports with its runs folded.
type Ports []PortRun

// PortRun is Count ports that rise together on both sides.
type PortRun struct {
	Protocol      config.Protocol `json:"protocol"`
	HostIP        netip.Addr      `json:"hostIP,omitzero"`
	HostPort      uint16          `json:"hostPort"`
	ContainerPort uint16          `json:"containerPort"`
	Count         uint16          `json:"count"`
}

func (r PortRun) at(i uint16) config.Port {
	return config.Port{Protocol: r.Protocol, HostIP: r.HostIP, HostPort: r.HostPort + i, ContainerPort: r.ContainerPort + i}
}

// FoldPorts sorts ports and folds their runs.
func FoldPorts(ports []config.Port) Ports {
	ports = slices.Clone(ports)
	slices.SortFunc(ports, func(a, b config.Port) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP), cmp.Compare(a.HostPort, b.HostPort))
	})
	var runs Ports
	for _, p := range ports {
		if last := len(runs) - 1; last >= 0 && runs[last].at(runs[last].Count) == p {
			runs[last].Count++
		} else {
			runs = append(runs, PortRun{p.Protocol, p.HostIP, p.HostPort, p.ContainerPort, 1})
		}
	}
	return runs
}

// All yields each port.
func (p Ports) All() iter.Seq[config.Port] {
	return func(yield func(config.Port) bool) {
		for _, run := range p {
			for i := range run.Count {
				if !yield(run.at(i)) {
					return
				}
			}
		}
	}
}

// Span returns the lowest and highest host port of a protocol, or zeros.
func (p Ports) Span(protocol config.Protocol) (low, high uint16) {
	for _, run := range p {
		if run.Protocol == protocol {
			low, high = min(cmp.Or(low, run.HostPort), run.HostPort), max(high, run.HostPort+run.Count-1)
		}
	}
	return low, high
}
