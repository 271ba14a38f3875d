// Package policy says who may talk to whom, and compiles that to nftables.
//
// The meaning is that of Kubernetes' NetworkPolicy. A workload that no policy
// selects is open. One that a policy selects for a direction gets only what some
// policy allows. Replies pass, and so does what the host sends to a workload and
// what a workload sends to itself. A connection lasts only while it is allowed.
//
// Selectors belong to the front ends, which are package files and the Kubernetes
// agent. They say which policies select each workload and which groups it is in.
// So the rules follow from the policies, and a workload adds only what names it.
package policy

import (
	"net/netip"

	"go4.org/netipx"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// Ruleset is everything that one front end wants enforced.
type Ruleset struct {
	Policies  []Policy
	Workloads []Workload
	// CloseUnknown cuts off each of gangway's veths that is not a workload's. It
	// goes by the veth, which is never reused, so a new container does not
	// inherit the rules of its address's last owner.
	CloseUnknown bool
	// Unfiltered holds the veths on bridges whose traffic the kernel does not pass
	// to the inet table: see link.Host.VerifyNetfilter. What a policy should have
	// judged there is dropped instead.
	Unfiltered []string
	// OnlyAudit says that no workload is limited. The guards that policy needs are then off too.
	OnlyAudit bool
	// Exempt holds the conntrack labels of the flows that another table judges.
	Exempt []uint8
	// MoreRemote says that Workloads lacks the remote ones, which the kernel is to keep.
	MoreRemote bool
}

// Direction is Ingress or Egress, as the selected workload sees it.
type Direction int

// The directions.
const (
	Ingress Direction = iota
	Egress
)

// Directions lists both directions.
var Directions = [...]Direction{Ingress, Egress}

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Policy limits the workloads that it selects.
type Policy struct {
	// Name is any text, and is unique in a ruleset.
	Name string
	// Limits says, by Direction, whether the policy limits that direction.
	Limits [2]bool
	// Audits takes the place of Limits in a policy that changes no verdict. Where no
	// policy limits a workload, what its audited policies would refuse is reported.
	Audits [2]bool
	// Rules holds, by Direction, what it then allows.
	Rules [2][]Rule

	// masqueraded is set by WithCluster.
	masqueraded masqueraded
}

// Audited reports whether p only reports what it would refuse.
func (p Policy) Audited() bool { return p.Audits != [2]bool{} }

// Rule allows traffic with any of its peers on any of its ports.
type Rule struct {
	// Peers is empty for anyone, the host included.
	Peers []Peer
	// Ports is empty for every protocol.
	Ports []Port
}

// PeerKind says how a peer is known.
type PeerKind int

// The kinds of peer.
const (
	// Group is the workloads that have the peer's Group among their Groups.
	Group PeerKind = iota
	// SameNamespace is the workloads in the selected workload's Namespace.
	SameNamespace
	// Block is the addresses in CIDR and not in Except. It never covers the host.
	Block
	// Host is the host itself. A CIDR, if given, narrows it as it does a Block.
	Host
	// Outside is whatever is neither the host nor a workload on it, nor in Except.
	Outside
)

// Peer is the other end of a connection.
type Peer struct {
	Kind PeerKind
	// Group is any text. Peers with the same text share one set.
	Group  string
	CIDR   netip.Prefix
	Except []netip.Prefix
}

// Addrs returns the addresses in CIDR and not in Except.
func (p Peer) Addrs() *netipx.IPSet { return ipconv.Set([]netip.Prefix{p.CIDR}, p.Except...) }

// Protocol is an IP protocol that has ports.
type Protocol uint8

// The protocols.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

func (p Protocol) String() string {
	return map[Protocol]string{TCP: "tcp", UDP: "udp", SCTP: "sctp"}[p]
}

// Port is a range of the server's own ports, after any DNAT. A Name stands for
// the port that the server has under that name and protocol. With neither a
// range nor a name, it is every port of the protocol.
type Port struct {
	Protocol    Protocol
	First, Last uint16
	Name        string
}

// Workload is one link of a container, on this host or another. An address
// belongs to one workload at a time.
type Workload struct {
	// Name is any text, and is unique in a ruleset.
	Name  string
	Addrs []netip.Addr
	// Namespace is empty for a workload that shares one with nobody.
	Namespace string
	// Groups that no policy mentions cost nothing.
	Groups []string
	// Ports are its named ports, each with its number as First.
	Ports []Port

	// Remote workloads are only ever peers, and the fields below are not read.
	Remote bool
	// Policies names the policies that select the workload.
	Policies []string
	// Veth is the host's end of its link, and Bridge the device on which the host
	// receives its packets. With them, nobody else can use its addresses, and it
	// cannot get round its policies by link-local addresses, broadcast, multicast
	// or frames that are not IP. Either is empty where it is not known.
	Veth, Bridge string
	// DHCP lets it renew its lease whatever its policies say.
	DHCP bool
}

// Drops counts, by Direction, the packets that a workload's policies refused.
type Drops [2]uint64
