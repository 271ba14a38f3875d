// Package trace works out what other programs' rules would do to a packet, in
// nftables and in both flavours of iptables. It sends nothing and writes nothing.
//
// Where it cannot judge a match, such as an ipset, it follows both outcomes. A
// verdict that only some of those reach is unsure.
package trace

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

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

// ingress is the inet family's hook on one link. A trace does not visit it.
const ingress Hook = 5

// The priorities at which the kernel tracks a packet, and rewrites its source.
const (
	conntrackPriority = -200
	snatPriority      = 100
)

// Table is one of nftables, or one of iptables as its program lists it.
type Table struct {
	ruleset.Table
	// Program is the iptables command that lists the table, if one does.
	Program string
	Legacy  bool
	// Own says that the table is gangway's.
	Own bool
}

func (t Table) serves(ipv6 bool) bool {
	return t.Family == unix.NFPROTO_INET || ipv6 == (t.Family == unix.NFPROTO_IPV6)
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

// Verdict is a drop or a NAT.
type Verdict struct {
	Table Table
	Hook  Hook
	// Path leads from the base chain, through each jump, to what decided.
	Path []Place
	// Unsure says that a rule which could not be judged may let the packet by.
	Unsure bool
	// Untracks says that the rule does not drop the packet, but keeps it from its NAT.
	Untracks bool
	// Exit is the goto or return that left the base chain early, where its policy decided.
	Exit Place
	// To is the address that a NAT writes, as far as is known.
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
	snat
	// unknown leaves the packet to a program or to a map that cannot be read, or changes
	// it in a way that a trace does not follow.
	unknown
	leave
	jump
	goTo
)

// action is what a rule does. Its target is a chain, or a NAT's address.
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
	// Err is the first failure to read a rule or a set. Verdicts count only if it is nil.
	Err error
}

// New finds the base chains of the calling thread's namespace. own names gangway's
// tables in the inet and bridge families.
func New(reader ruleset.Reader, own ...string) (*Tracer, error) {
	chains, err := reader.Chains()
	if err != nil {
		return nil, err
	}
	t := &Tracer{}
	natives, listings := map[ruleset.Table]*native{}, map[ruleset.Table]*listing{}
	for _, c := range chains {
		table := Table{Table: c.Table, Own: slices.Contains(own, c.Table.Name) && (c.Table.Family == unix.NFPROTO_INET || c.Table.Family == unix.NFPROTO_BRIDGE)}
		if !slices.Contains([]uint8{unix.NFPROTO_INET, unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}, c.Table.Family) || Hook(c.Hook) == ingress {
			if !table.Own {
				t.noteFrameFilter(reader, c)
			}
			continue
		}
		if c.Type == "" {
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
		b := base{table, c.Name, Hook(c.Hook), c.Priority, c.Type == "nat", c.Drops, natives[c.Table].rules}
		if l := listings[c.Table]; l != nil && l.policies[c.Name] != "" {
			b.table, b.rules = l.table, l.rules
		}
		t.bases = append(t.bases, b)
	}
	t.addLegacy(reader)
	slices.SortStableFunc(t.bases, func(a, b base) int { return cmp.Compare(a.priority, b.priority) })
	return t, nil
}

// noteFrameFilter adds to Unread a chain that may drop, if it is of the bridge, netdev or
// arp family or on the ingress hook. The chains that one of the last kind jumps to are not read.
func (t *Tracer) noteFrameFilter(reader ruleset.Reader, c ruleset.Chain) {
	if strings.HasPrefix(c.Name, "cni-br-iface-") {
		return // the reference's macspoofchk drops only forged frames
	}
	rules, err := reader.Rules(c.Table, c.Name)
	t.Err = cmp.Or(t.Err, err)
	if c.Drops || slices.ContainsFunc(rules, func(r ruleset.Rule) bool {
		return r.Target == "DROP" || r.Target == "REJECT" || r.Jumps && c.Table.Family == unix.NFPROTO_INET
	}) {
		t.Unread = append(t.Unread, fmt.Errorf("chain %s of nftables table %s may drop frames, and doctor judges only what IP packets meet", c.Name, c.Table))
	}
}
