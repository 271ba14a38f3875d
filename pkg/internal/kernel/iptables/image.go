package iptables

import (
	"errors"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// counterAlignment is how C aligns a 64-bit counter, and so an entry. On 32-bit
// ARM that is 8, where Go aligns to 4, so no Go struct can stand in for C's.
var counterAlignment = map[bool]int{false: 8, true: 4}[runtime.GOARCH == "386"]

func aligned(offset, alignment int) int { return (offset + alignment - 1) &^ (alignment - 1) }

// layout has the offsets in struct ipt_entry or ip6t_entry.
type layout struct {
	// The entry starts with selectorSize bytes of addresses, links, protocol and flags.
	selectorSize, flagsAt int
	gotoFlag              byte
	// targetOffsetAt is followed by the entry's length.
	targetOffsetAt, countersAt, matchesAt int
}

func layoutOf(ipv6 bool, alignment int) layout {
	l := layout{selectorSize: 84, flagsAt: 82, gotoFlag: 2}
	if ipv6 {
		l = layout{selectorSize: 136, flagsAt: 131, gotoFlag: 4}
	}
	l.targetOffsetAt = l.selectorSize + 4
	l.countersAt = aligned(l.selectorSize+12, alignment)
	l.matchesAt = l.countersAt + 16
	return l
}

// image is a legacy table as the kernel holds it: one run of entries, in which
// a jump is an offset.
type image struct {
	layout
	info, entries []byte
}

var errMalformed = errors.New("its entries are not laid out as expected")

// each calls visit with every entry and its offset.
func (m image) each(visit func(at int, entry []byte)) error {
	for at := 0; at < len(m.entries); {
		rest := m.entries[at:]
		if len(rest) < m.matchesAt {
			return errMalformed
		}
		target, length := int(native.Uint16(rest[m.targetOffsetAt:])), int(native.Uint16(rest[m.targetOffsetAt+2:]))
		if target < m.matchesAt || target+nameSize > length || length > len(rest) {
			return errMalformed
		}
		visit(at, rest[:length])
		at += length
	}
	return nil
}

func (m image) clearCounters() {
	_ = m.each(func(_ int, entry []byte) { clear(entry[m.countersAt:m.matchesAt]) }) // the rest is then hashed as it is
}

// extension splits a match or a target, which is at least nameSize long, into its name and data.
func extension(raw []byte) (name string, data []byte) {
	return unix.ByteSliceToString(raw[2 : nameSize-1]), raw[nameSize:]
}

func (m image) target(entry []byte) (name string, data []byte) {
	return extension(entry[native.Uint16(entry[m.targetOffsetAt:]):])
}

// chains returns the outline of every chain. A built-in one starts where info
// says, and any other after an ERROR entry that holds its name. The last entry
// of each is its policy, or a RETURN.
func (m image) chains() (map[string]Chain, error) {
	chains, starts := map[string]Chain{}, map[int]string{}
	if m.info == nil {
		return chains, nil
	}
	for hook, name := range []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"} {
		if native.Uint32(m.info[validHooksAt:])&(1<<hook) != 0 {
			starts[int(native.Uint32(m.info[hookEntryAt+4*hook:]))] = name
		}
	}
	err := m.each(func(at int, entry []byte) {
		if name, data := m.target(entry); name == "ERROR" {
			starts[at+len(entry)] = unix.ByteSliceToString(data)
		}
	})
	if err != nil {
		return nil, err
	}
	var current string
	rules := map[string][]ruleset.Rule{}
	err = m.each(func(at int, entry []byte) {
		if name, ok := starts[at]; ok {
			current = name
		}
		if name, _ := m.target(entry); name != "ERROR" {
			rules[current] = append(rules[current], m.rule(entry, starts))
		}
	})
	for name, all := range rules {
		last := len(all) - 1
		chains[name] = Chain{Exists: true, Drops: all[last].Target == "DROP", Rules: all[:last]}
	}
	return chains, err
}

func (m image) rule(entry []byte, starts map[int]string) ruleset.Rule {
	selector := slices.Clone(entry[:m.selectorSize])
	selector[m.flagsAt] &^= m.gotoFlag
	rule := ruleset.Rule{Counted: true, Selective: slices.Max(selector) != 0}
	for matches := entry[m.matchesAt:native.Uint16(entry[m.targetOffsetAt:])]; len(matches) >= nameSize; {
		size := min(max(int(native.Uint16(matches)), nameSize), len(matches))
		rule.AddMatch(extension(matches[:size]))
		matches = matches[size:]
	}
	name, data := m.target(entry)
	if name != "" || len(data) < 4 {
		rule.Target = name
		return rule
	}
	// The standard target holds a verdict, or where to go on: a chain, or the next entry.
	verdict := int(int32(native.Uint32(data)))
	if chain, ok := starts[verdict]; ok && verdict >= 0 {
		rule.Target, rule.Jumps, rule.Goto = chain, true, entry[m.flagsAt]&m.gotoFlag != 0
	} else {
		rule.Target = standardVerdicts[verdict]
	}
	return rule
}

var standardVerdicts = map[int]string{-1: "DROP", -2: "ACCEPT", -4: "QUEUE", -5: "RETURN"}
