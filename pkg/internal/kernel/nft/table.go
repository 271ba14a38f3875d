// Package nft brings an nftables table to a description of it. It has the
// builders that rules are written with, the comparison with the kernel, and the
// transaction that mends what differs. It knows nothing of networks or ports.
package nft

import (
	"fmt"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Table describes all that a table should hold. One with no chains should not exist.
type Table struct {
	ID     ruleset.Table
	Sets   []Set
	Chains []Chain
	// Provides ends the sentence "the table is missing, and with it ...".
	Provides string
	// Piece is that of its faults. It is drift.NAT if left empty.
	Piece  drift.Piece
	Spared Spared
}

// Spared is what stays in a table although its description lacks it.
type Spared struct {
	// Networks keep their rules.
	Networks []string
	// Prefixes start the names of sets and chains, and Suffixes end them.
	Prefixes, Suffixes []string
	// Owners are the comments of elements.
	Owners []string
}

func (s Spared) hasName(name string) bool {
	return slices.ContainsFunc(s.Prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }) ||
		slices.ContainsFunc(s.Suffixes, func(suffix string) bool { return strings.HasSuffix(name, suffix) })
}

func (s Spared) hasRule(label string) bool {
	return slices.ContainsFunc(s.Networks, func(network string) bool { return IsFor(label, network) })
}

// IsFor reports whether a rule's comment says that it is one network's.
func IsFor(comment, network string) bool {
	return strings.HasPrefix(comment, fmt.Sprintf("%.40s: ", network))
}

// Chain describes a chain. Its policy is always accept.
type Chain struct {
	Name string
	// Type is "filter" or "nat", and empty for a chain that has no hook.
	Type     string
	Hook     uint32
	Priority int32
	Rules    []Rule
	// Network is empty for a chain that all networks need.
	Network string
	// Trusts holds the conntrack labels by which the chain's rules accept flows that the
	// rest of the table has allowed. A change to the table takes them off: see labels.go.
	Trusts []uint8
	// Optional leaves the chain empty on a kernel that lacks a module for its rules.
	// A table's optional chains all need the same modules, and use no set or other chain.
	Optional bool
}

// Rule describes a rule.
type Rule struct {
	// Network is empty for a rule that all networks need.
	Network string
	Purpose string
	Words   Phrase
}

// NewRule returns the rule that words spell.
func NewRule(purpose string, words ...Phrase) Rule {
	return Rule{Purpose: purpose, Words: slices.Concat(words...)}
}

// For returns r as a rule that only the named network needs.
func (r Rule) For(network string) Rule {
	r.Network = network
	return r
}

// Comment is how a rule is recognised, also after nft has listed and reloaded
// it in other expressions. It ends in a hash of the rule, and nft allows it 128 bytes.
func (r Rule) Comment() string {
	hash := fnv.New32a()
	buf := make([]byte, 192)
	for _, word := range r.Words {
		_, _ = hash.Write(encode(buf, word))
	}
	text := r.Purpose
	if r.Network != "" {
		text = fmt.Sprintf("%.40s: %s", r.Network, r.Purpose)
	}
	// nft lists a comment between quotes, and has no way to escape one.
	text = strings.ReplaceAll(text, `"`, "'")
	return fmt.Sprintf("%s [%08x]", strings.ToValidUTF8(text[:min(len(text), 116)], ""), hash.Sum32())
}

// Label returns what comes before the hash in a rule's comment. It reports
// false for a rule that gangway did not write.
func Label(comment string) (string, bool) {
	start := len(comment) - len(" [01234567]")
	if start < 0 || !strings.HasPrefix(comment[start:], " [") || strings.TrimLeft(comment[start+2:], "0123456789abcdef") != "]" {
		return "", false
	}
	return comment[:start], true
}

func (c Chain) matches(have ruleset.Chain) bool {
	return have.Type == c.Type && have.Hook == c.Hook && have.Priority == c.Priority && !have.Drops
}

func (c Chain) library(table ruleset.Table) *nftables.Chain {
	out := &nftables.Chain{Table: libraryTable(table), Name: c.Name}
	if c.Type != "" {
		out.Type = nftables.ChainType(c.Type)
		out.Hooknum, out.Priority = new(nftables.ChainHook(c.Hook)), new(nftables.ChainPriority(c.Priority))
	}
	return out
}

func libraryTable(table ruleset.Table) *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamily(table.Family), Name: table.Name}
}
