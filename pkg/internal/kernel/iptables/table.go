package iptables

import (
	"errors"
	"fmt"
	"maps"
	"slices"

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
	// chains holds those read so far. A legacy table is read whole.
	chains map[string]Chain
	tool   *goiptables.IPTables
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

// Chain reads a chain. It loads no table.
func (t *Table) Chain(name string) (Chain, error) {
	if t.Legacy {
		err := t.readLegacy()
		return t.chains[name], err
	}
	if chain, ok := t.chains[name]; ok {
		return chain, nil
	}
	found, err := t.reader.Chain(t.native(), name)
	if found == nil {
		return Chain{}, err
	}
	rules, err := t.reader.Rules(t.native(), name)
	if err != nil {
		return Chain{}, err
	}
	if t.chains == nil {
		t.chains = map[string]Chain{}
	}
	t.chains[name] = Chain{Exists: true, Drops: found.Drops, Rules: rules}
	return t.chains[name], nil
}

// ChainNames lists t's chains.
func (t *Table) ChainNames() ([]string, error) {
	if t.Legacy {
		err := t.readLegacy()
		return slices.Sorted(maps.Keys(t.chains)), err
	}
	chains, err := t.reader.Chains()
	var names []string
	for _, c := range chains {
		if c.Table == t.native() {
			names = append(names, c.Name)
		}
	}
	return names, err
}

func (t *Table) readLegacy() error {
	if t.chains != nil {
		return nil
	}
	image, err := readImage(t.IPv6, t.Name)
	if err == nil {
		t.chains, err = image.chains()
	}
	if err != nil {
		return fmt.Errorf("read table %s of %s: %w", t.Name, t.Flavour, err)
	}
	return nil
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
