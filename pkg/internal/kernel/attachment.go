package kernel

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

const (
	// Network managers and monitoring leave "veth*" alone. The g is no hex
	// digit, so the names that other plugins draw never collide with these.
	namePrefix = "vethg"
	nameLength = 15
)

// VethGroup is the device group of each host veth, "gw" in ASCII. A rule can match only
// the start of a name, and other programs' links may start as gangway's do.
const VethGroup = 0x6777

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

// Attachment describes one container's link to a network, and its ports. Records
// store it, so its JSON form only ever gains fields.
type Attachment struct {
	Key
	// Name is the key's name. It is the name of the record's file too, and so is not stored.
	Name     string          `json:"-"`
	Network  config.Network  `json:"network"`
	Workload config.Workload `json:"workload,omitzero"`

	Addresses []Address `json:"addresses,omitempty"`
	// Targets are where ports lead in place of Addresses that a later plugin replaced.
	Targets []netip.Addr `json:"targets,omitempty"`
	// Routes are those that gangway puts in the container.
	Routes []config.Route `json:"routes,omitempty"`
	Ports  Ports          `json:"ports,omitempty"`

	MAC string `json:"mac,omitzero"`
	// SpoofCheck is macspoofchk, and IPSpoofCheck is ipspoofchk.
	SpoofCheck   bool             `json:"spoofCheck,omitzero"`
	IPSpoofCheck bool             `json:"ipSpoofCheck,omitzero"`
	LeaveDown    bool             `json:"leaveDown,omitzero"`
	VLANs        config.VLANs     `json:"vlans,omitzero"`
	Bandwidth    config.Bandwidth `json:"bandwidth,omitzero"`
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

// LoneAddress returns addr as an address whose subnet is not known.
func LoneAddress(addr netip.Addr) Address {
	return Address{Prefix: ipconv.Single(addr)}
}

// Addrs returns addresses without their subnets.
func Addrs(addresses []Address) []netip.Addr {
	var addrs []netip.Addr
	for _, a := range addresses {
		addrs = append(addrs, a.Prefix.Addr())
	}
	return addrs
}

// String names the attachment for an operator, as in
// "job default/web (container 3f9a1c2e, network mynet)".
func (r *Attachment) String() string {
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
func (r *Attachment) ShortID() string {
	if len(r.ContainerID) >= 32 && strings.Trim(r.ContainerID, "0123456789abcdef-") == "" {
		return r.ContainerID[:8]
	}
	return r.ContainerID
}

// Addr returns the first address of one family.
func (r *Attachment) Addr(ipv6 bool) (Address, bool) {
	for _, a := range r.Addresses {
		if a.Prefix.Addr().Is6() == ipv6 && !a.OtherLink {
			return a, true
		}
	}
	return Address{}, false
}

// Target returns the address of one family that r's ports lead to.
func (r *Attachment) Target(ipv6 bool) (netip.Addr, bool) {
	if at := slices.IndexFunc(r.Targets, func(addr netip.Addr) bool { return addr.Is6() == ipv6 }); at >= 0 {
		return r.Targets[at], true
	}
	a, ok := r.Addr(ipv6)
	return a.Prefix.Addr(), ok
}

// Holds reports whether addr is one of r's addresses.
func (r *Attachment) Holds(addr netip.Addr) bool {
	return slices.ContainsFunc(r.Addresses, func(a Address) bool { return a.Prefix.Addr() == addr })
}

// IsAllocation reports whether the container's ID has the form of a Nomad allocation's.
func (k Key) IsAllocation() bool {
	id := k.ContainerID
	return len(id) == 36 && strings.Count(id, "-") == 4 && strings.Trim(id, "0123456789abcdef-") == ""
}

// IsDockers reports whether dockerd made the namespace. It keeps them in a
// folder of its own, such as /var/run/docker/netns, each named by 12 hex digits.
func (s Sandbox) IsDockers() bool {
	dir, name := filepath.Dir(s.Path), filepath.Base(s.Path)
	return filepath.Base(dir) == "netns" && (strings.Contains(dir, "docker") || len(name) == 12 && strings.Trim(name, "0123456789abcdef") == "")
}
