// Package trace works out what other programs' rules would do to a packet, in
// nftables and in both flavours of iptables. It sends nothing and writes nothing.
//
// A match that it cannot judge, such as an ipset, counts as missed. If a hit
// there could have saved a packet, the drop that follows is reported as unsure.
package trace

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Hook is a point on a packet's way through the kernel.
type Hook uint32

// The hooks that a trace can visit.
const (
	Prerouting  Hook = unix.NF_INET_PRE_ROUTING
	Input       Hook = unix.NF_INET_LOCAL_IN
	Forward     Hook = unix.NF_INET_FORWARD
	Output      Hook = unix.NF_INET_LOCAL_OUT
	Postrouting Hook = unix.NF_INET_POST_ROUTING
)

// The priorities at which the kernel tracks a packet, and rewrites its source.
const (
	conntrackPriority = -200
	snatPriority      = 100
)

// Link is an interface that a packet comes in or goes out by.
type Link struct {
	Name  string
	Index int
}

// Packet is an imagined packet, as it is after any DNAT and routing. It comes in
// by the link that leads back to its source.
type Packet struct {
	Protocol config.Protocol
	Src, Dst netip.AddrPort
	In, Out  Link
	// FromHost and ToHost say that an address is one of the host's own.
	FromHost, ToHost bool
	// Established is false for a connection's first packet, and Reply true for
	// those that go back to its client.
	Established, Reply bool
	// Published is where the connection was aimed, if DNAT sent it elsewhere.
	Published netip.AddrPort

	mark       uint32
	markUnsure bool
	// needsTracking says that the packet has yet to be tracked, and that its DNAT depends on it.
	needsTracking bool
}

func (p *Packet) ipv6() bool { return p.Dst.Addr().Is6() }

// original returns the source and destination of the connection's first packet.
func (p *Packet) original() (src, dst netip.AddrPort) {
	if src, dst = p.Src, p.Dst; p.Reply {
		src, dst = dst, src
	}
	return src, cmp.Or(p.Published, dst)
}

// Table is one of nftables, or one of iptables as its program lists it.
type Table struct {
	ruleset.Table
	// Program is the iptables command that lists the table, if one does.
	Program string
	Legacy  bool
}

// Place is a rule, or with a Number of 0 a chain's policy.
type Place struct {
	Chain  string
	Number int
	// Handle is set in nftables, and Words in iptables.
	Handle  uint64
	Words   []string
	Comment string
}

// Verdict is a drop or a DNAT.
type Verdict struct {
	Table Table
	Hook  Hook
	// Path leads from the base chain, through each jump, to what decided.
	Path []Place
	// Unsure says that a rule which could not be judged may let the packet by.
	Unsure bool
	// Untracks says that the rule does not drop the packet, but keeps it from its DNAT.
	Untracks bool
	// Exit is the goto or return that left the base chain early, where its policy decided.
	Exit Place
	// To is where a DNAT leads, as far as is known.
	To string
}

// Place returns what decided.
func (v Verdict) Place() Place { return v.Path[len(v.Path)-1] }

// truth is whether a rule matches.
type truth int

const (
	no truth = iota
	unsure
	yes
)

func truthOf(b bool) truth {
	if b {
		return yes
	}
	return no
}

func (t truth) negatedIf(negated bool) truth {
	if negated {
		return yes - t
	}
	return t
}

type verb int

const (
	carryOn verb = iota
	accept
	drop
	untrack
	dnat
	leave
	jump
	goTo
)

// action is what a rule does. Its target is a chain, or a DNAT's destination.
type action struct {
	verb   verb
	target string
}

type rule struct {
	Place
	run func(*Packet) (truth, action)
}

// base is a chain on a hook.
type base struct {
	table    Table
	name     string
	hook     Hook
	priority int32
	nat      bool
	drops    bool
	// rules reads any chain of the same table.
	rules func(chain string) []rule
}

// Tracer holds the rules of one network namespace.
type Tracer struct {
	bases []base
	// Unread says why each table that is left out could not be read.
	Unread []error
	err    error
}

// New finds the base chains of the calling thread's namespace, less those in skip
// and in the tables named after it, such as gangway_policy after gangway.
func New(reader ruleset.Reader, skip ruleset.Table) (*Tracer, error) {
	chains, err := reader.Chains()
	if err != nil {
		return nil, err
	}
	t := &Tracer{}
	natives, listings := map[ruleset.Table]*native{}, map[ruleset.Table]*listing{}
	for _, c := range chains {
		skipped := c.Table == skip || skip.Name != "" && strings.HasPrefix(c.Table.Name, skip.Name+"_")
		if c.Type == "" || skipped || !slices.Contains([]uint8{unix.NFPROTO_INET, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}, c.Table.Family) {
			continue
		}
		if natives[c.Table] == nil {
			state, err := reader.Table(c.Table)
			if err != nil {
				return nil, err
			} else if state.Dormant {
				continue
			}
			natives[c.Table] = newNative(t, reader, c.Table)
			if _, known := priorities[c.Table.Name]; known && c.Table.Family != unix.NFPROTO_INET {
				// iptables refuses a table that holds a native rule, and netlink does not.
				listings[c.Table], _ = list(iptables.Open(reader, iptables.FlavourOf(c.Table.Family, false), c.Table.Name))
			}
		}
		b := base{Table{Table: c.Table}, c.Name, Hook(c.Hook), c.Priority, c.Type == "nat", c.Drops, natives[c.Table].rules}
		if l := listings[c.Table]; l != nil && l.policies[c.Name] != "" {
			b.table, b.rules = l.table, l.rules
		}
		t.bases = append(t.bases, b)
	}
	t.addLegacy(reader)
	slices.SortStableFunc(t.bases, func(a, b base) int { return cmp.Compare(a.priority, b.priority) })
	return t, nil
}

// Err returns the first failure to read a rule or a set. Verdicts count only if it is nil.
func (t *Tracer) Err() error { return t.err }

func (b base) sees(hook Hook, p *Packet) bool {
	return b.hook == hook && (b.table.Family == unix.NFPROTO_INET || p.ipv6() == (b.table.Family == unix.NFPROTO_IPV6))
}

// Drops returns a verdict for each base chain on a hook that would drop p. The
// marks that the rules set stay on p, for the next hook. Chains that come after
// SNAT are left out, as they see another source.
func (t *Tracer) Drops(hook Hook, p *Packet) []Verdict {
	var verdicts []Verdict
	for _, b := range t.bases {
		if b.nat || !b.sees(hook, p) || hook == Postrouting && b.priority >= snatPriority {
			continue
		}
		seen := *p
		if hook == Prerouting && b.priority < priorities["nat"] && p.Published.IsValid() && !p.Reply {
			seen.Dst, seen.ToHost, seen.Published = p.Published, true, netip.AddrPort{}
			seen.needsTracking = b.priority < conntrackPriority
		}
		if hook == Prerouting {
			seen.Out = Link{}
		}
		end := b.walk(b.name, &seen, nil)
		p.mark, p.markUnsure = seen.mark, seen.markUnsure
		v := Verdict{Table: b.table, Hook: hook, Path: end.path, Unsure: end.unsure, Untracks: end.verb == untrack}
		if end.verb == leave && b.drops {
			end.verb, v.Path = drop, []Place{{Chain: b.name}}
			if len(end.path) > 0 {
				v.Exit = end.path[0]
			}
		}
		if end.verb == drop || v.Untracks {
			verdicts = append(verdicts, v)
		}
	}
	return verdicts
}

// DNAT returns the first rule that would redirect p, in the chains of a hook up
// to a priority, or nil.
func (t *Tracer) DNAT(hook Hook, p Packet, priority int32) *Verdict {
	for _, b := range t.bases {
		if b.nat && b.sees(hook, &p) && b.priority <= priority {
			if end := b.walk(b.name, &p, nil); end.verb == dnat {
				return &Verdict{Table: b.table, Hook: hook, Path: end.path, Unsure: end.unsure, To: end.target}
			}
		}
	}
	return nil
}

// ending is how a walk through a chain ends: accept, drop, untrack, dnat or leave.
type ending struct {
	action
	path   []Place
	unsure bool
}

// maxDepth is the kernel's own limit on jumps.
const maxDepth = 16

func (b base) walk(chain string, p *Packet, path []Place) ending {
	if len(path) > maxDepth {
		return ending{action: action{verb: leave}, unsure: true}
	}
	var mayAccept, mayLeave bool
	for _, r := range b.rules(chain) {
		matched, act := r.run(p)
		if matched == no || act.verb == carryOn {
			continue
		}
		end := ending{action: act, path: append(slices.Clone(path), r.Place)}
		if act.verb == jump || act.verb == goTo {
			inner := *p
			end = b.walk(act.target, &inner, end.path)
			if matched == yes {
				*p = inner
			} else if inner != *p {
				p.markUnsure = true
			}
		}
		switch {
		case end.verb == leave && act.verb == jump:
			mayAccept = mayAccept || end.unsure
		case matched == unsure:
			mayAccept = mayAccept || end.verb == accept || end.unsure
			mayLeave = mayLeave || end.verb == leave
		default:
			end.unsure = end.unsure || mayAccept || mayLeave && end.verb != leave
			return end
		}
	}
	return ending{action{verb: leave}, path, mayAccept}
}
