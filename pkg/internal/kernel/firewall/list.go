package firewall

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// A long list of prefixes becomes a search tree of chains, so that a packet meets
// a few dozen of its rules, however long it is.
//
// An ipset would be flatter. But it needs two more modules, and a saved ruleset
// that names one fails to load at boot, which leaves the host with no firewall.
const (
	listPrefix = config.ListChainPrefix
	// longestInline is the longest list that has a rule for each entry in ForwardChain.
	longestInline = 16
	// fanOut is the most rules in a chain of the tree.
	fanOut = 32
)

// listChain is a node of such a tree. Its name is a digest of all that it leads to.
type listChain struct {
	name string
	// flag is -s or -d.
	flag     string
	branches []branch
}

// branch accepts a prefix, or sends it on to a chain.
type branch struct {
	prefix netip.Prefix
	next   *listChain
}

func (b branch) target() string {
	if b.next == nil {
		return "ACCEPT"
	}
	return b.next.name
}

// newTree returns the chain that accepts prefixes, which may overlap, and returns the rest.
func newTree(flag string, prefixes []netip.Prefix) *listChain {
	return newListChain(flag, ipconv.Merge(prefixes))
}

func newListChain(flag string, disjoint []netip.Prefix) *listChain {
	c := &listChain{flag: flag}
	for _, group := range divide(disjoint) {
		b := branch{prefix: covering(group)}
		if len(group) > 1 {
			b.next = newListChain(flag, group)
		}
		c.branches = append(c.branches, b)
	}
	digest := sha256.Sum256([]byte(strings.Join(c.lines(), "\n")))
	c.name = fmt.Sprintf("%s%X", listPrefix, digest[:7]) // iptables allows 28 characters
	return c
}

// divide cuts sorted prefixes into at most fanOut groups, whose covering prefixes do not overlap.
func divide(prefixes []netip.Prefix) [][]netip.Prefix {
	if len(prefixes) <= fanOut {
		return slices.Collect(slices.Chunk(prefixes, 1))
	}
	groups := [][]netip.Prefix{prefixes}
	for len(groups) < fanOut {
		at := 0
		for i, group := range groups {
			if len(group) > len(groups[at]) {
				at = i
			}
		}
		largest := groups[at]
		if len(largest) <= fanOut {
			break
		}
		whole := covering(largest)
		lowerHalf := netip.PrefixFrom(whole.Addr(), whole.Bits()+1)
		cut := slices.IndexFunc(largest, func(p netip.Prefix) bool { return !lowerHalf.Contains(p.Addr()) })
		groups = slices.Replace(groups, at, at+1, largest[:cut], largest[cut:])
	}
	return groups
}

// covering returns the smallest prefix that holds all of a sorted group.
func covering(group []netip.Prefix) netip.Prefix { return ipconv.Common(group[0], group[len(group)-1]) }

// lines returns c's rules as iptables-restore reads them.
func (c *listChain) lines() []string {
	var lines []string
	for _, b := range c.branches {
		lines = append(lines, fmt.Sprintf("-A %s %s %s -j %s", c.name, c.flag, b.prefix, b.target()))
	}
	return lines
}

// all returns c and the chains below it. A nil c has none.
func (c *listChain) all() []*listChain {
	if c == nil {
		return nil
	}
	chains := []*listChain{c}
	for _, b := range c.branches {
		chains = append(chains, b.next.all()...)
	}
	return chains
}
