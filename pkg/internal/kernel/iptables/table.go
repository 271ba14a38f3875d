package iptables

import (
	"errors"
	"maps"
	"slices"
	"strings"

	goiptables "github.com/coreos/go-iptables/iptables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Chain is the outline of a chain.
type Chain struct {
	Exists bool
	// Drops says that the policy is DROP.
	Drops bool
	Rules []ruleset.Rule
}

// Table is one table of one flavour. It reads a chain once until the next write.
type Table struct {
	Flavour
	Name string

	reader ruleset.Reader
	// chains holds those read so far.
	chains map[string]Chain
	// A legacy table is read whole: raw from the kernel, and listing from its program.
	raw     *rawTable
	listing *Listing
	tool    *goiptables.IPTables
	// These are set by the first call of Program.
	looked, primary bool
	path            string
}

// Open returns a table, which need not exist.
func Open(reader ruleset.Reader, f Flavour, name string) *Table {
	return &Table{Flavour: f, Name: name, reader: reader}
}

// Tables returns the table of that name in each flavour.
func Tables(reader ruleset.Reader, name string) []*Table {
	var tables []*Table
	for _, f := range Flavours() {
		tables = append(tables, Open(reader, f, name))
	}
	return tables
}

// Program returns the path of the program that writes t, or "" if the host has none.
func (t *Table) Program() string {
	if !t.looked {
		t.path, t.primary = t.program()
		t.looked = true
	}
	return t.path
}

// Primary reports whether t is what the host's plain iptables command writes.
func (t *Table) Primary() bool { return t.Program() != "" && t.primary }

func (t *Table) native() ruleset.Table { return ruleset.Table{Family: t.Family(), Name: t.Name} }

// Loaded reports whether the kernel has t.
func (t *Table) Loaded() (bool, error) {
	if t.Legacy {
		return slices.Contains(LegacyTables(t.IPv6), t.Name), nil
	}
	found, err := t.reader.Table(t.native())
	return found.Exists, err
}

func (t *Table) forget() { t.chains, t.raw, t.listing = nil, nil, nil }

// Chain reads a chain. It loads no table. A legacy chain that exists takes a process.
func (t *Table) Chain(name string) (Chain, error) {
	if chain, ok := t.chains[name]; ok {
		return chain, nil
	}
	read := t.readNative
	if t.Legacy {
		read = t.readLegacy
	}
	chain, err := read(name)
	if err != nil {
		return Chain{}, err
	}
	if t.chains == nil {
		t.chains = map[string]Chain{}
	}
	t.chains[name] = chain
	return chain, nil
}

func (t *Table) readNative(name string) (Chain, error) {
	found, err := t.reader.Chain(t.native(), name)
	if found == nil {
		return Chain{}, err
	}
	rules, err := t.reader.Rules(t.native(), name)
	return Chain{Exists: true, Drops: found.Drops, Rules: rules}, err
}

func (t *Table) readLegacy(name string) (Chain, error) {
	has, err := t.Has(name)
	if has && t.listing == nil {
		t.listing, err = t.List()
	}
	if !has || err != nil {
		return Chain{}, err
	}
	return t.listing.Outline(name), nil
}

// Has reports whether t has a chain. It starts no process.
func (t *Table) Has(name string) (bool, error) {
	switch {
	case !t.Legacy:
		found, err := t.reader.Chain(t.native(), name)
		return found != nil, err
	case slices.Contains([]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}, name):
		return t.Loaded()
	default:
		return t.Mentions("\x00" + name + "\x00")
	}
}

// Longer reports whether a chain may have more than so many rules that Chain has
// yet to read. A legacy table is read whole, whatever is asked of it.
func (t *Table) Longer(name string, rules int) (bool, error) {
	if _, read := t.chains[name]; read || t.Legacy {
		return false, nil
	}
	uses, err := t.reader.Uses(t.native(), name)
	return uses > rules, err
}

// ChainNames lists those of t's chains whose names start with prefix.
func (t *Table) ChainNames(prefix string) (names []string, err error) {
	if !t.Legacy {
		chains, err := t.reader.ChainsWhere(t.Family(), func(c ruleset.Chain) bool { return c.Table == t.native() && strings.HasPrefix(c.Name, prefix) })
		for _, c := range chains {
			names = append(names, c.Name)
		}
		return names, err
	}
	if has, err := t.Mentions(prefix); !has {
		return nil, err
	}
	listing, err := t.List()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(listing.Chains)), func(name string) bool { return !strings.HasPrefix(name, prefix) }), nil
}

// MissingModule returns the first kernel module that rules with these matches
// need and that cannot be loaded, or "".
func (t *Table) MissingModule(matches ...string) string {
	// From linux/netfilter/nf_tables_compat.h.
	const compatGet, compatName, compatRevision, compatType = unix.NFNL_SUBSYS_NFT_COMPAT << 8, 1, 2, 3
	for _, match := range matches {
		if t.Legacy {
			if legacyLacksMatch(t.IPv6, match) {
				return "xt_" + match
			}
			continue
		}
		request := nlquery.NetfilterHeader(t.Family()).PutText(compatName, match).Put(compatRevision, 0, 0, 0, 0).Put(compatType, 0, 0, 0, 0)
		switch reply, err := t.reader.Get(compatGet, request); {
		case errors.Is(err, unix.EINVAL):
			return "nft_compat"
		case err == nil && reply == nil:
			return "xt_" + match
		}
	}
	return ""
}
