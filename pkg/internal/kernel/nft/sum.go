package nft

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// A checksum of some tables adds up a hash of each chain, rule and element. So it can
// follow a part that comes or goes, and then shows whether anyone else has changed
// the tables, without a description of them. Counters and comments of rules are left out.

// Checksum reads some tables. It fails if anyone commits in the middle of a long dump.
func (c *Conn) Checksum(tables ...ruleset.Table) (uint64, error) {
	var total uint64
	for _, table := range tables {
		s := &summer{table: table}
		if err := c.sumTable(s); err != nil {
			return 0, fmt.Errorf("read table %s: %w", table, err)
		}
		total += s.sum
	}
	return total, nil
}

// Written returns what the parts written since the last call add to the checksum of some tables.
func (c *Conn) Written(tables ...ruleset.Table) (total uint64) {
	for _, table := range tables {
		total += c.written[table]
		delete(c.written, table)
	}
	return total
}

func (c *Conn) sumTable(s *summer) error {
	state, err := c.reader.Table(s.table)
	if err != nil {
		return err
	}
	if s.add(fmt.Append(s.buf, state)); !state.Exists {
		return nil
	}
	chains, err := c.reader.ChainsOf(s.table)
	if err != nil {
		return err
	}
	for _, chain := range chains {
		s.addChain(chain)
	}
	places := make(map[string]int, len(chains))
	err = c.reader.Stream(ruleset.Message(unix.NFT_MSG_GETRULE), s.table.Request(), func(reply []byte) {
		attrs := nlquery.NetfilterAttrs(reply)
		chain := attrs.Get(unix.NFTA_RULE_CHAIN).Text()
		s.addRule(chain, places[chain], attrs.Get(unix.NFTA_RULE_EXPRESSIONS))
		places[chain]++
	})
	if err != nil {
		return err
	}
	sets, err := c.reader.SetsOf(s.table)
	for _, set := range sets {
		err := c.reader.Stream(ruleset.Message(unix.NFT_MSG_GETSETELEM), setRequest(s.table, set.Name), func(reply []byte) {
			for _, item := range nlquery.NetfilterAttrs(reply).Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
				s.addElement(set.Name, parseElement(item), item.Get(unix.NFTA_SET_ELEM_FLAGS).Number())
			}
		})
		if err != nil {
			return err
		}
	}
	return err
}

// gain returns what a part's patch adds to the checksum of its table.
func (v *comparison) gain() uint64 {
	after, before := &summer{table: v.want.ID}, &summer{table: v.want.ID}
	for name, chain := range v.have.chains {
		before.addChain(chain)
		for i, rule := range v.have.rules[name] {
			before.addRule(name, i, rule.Exprs)
		}
	}
	for _, chain := range v.want.Chains {
		after.addChain(ruleset.Chain{Name: chain.Name, Type: chain.Type, Hook: chain.Hook, Priority: chain.Priority})
		for i, rule := range chain.Rules {
			var exprs nlquery.Attrs
			for _, word := range rule.Words {
				exprs = exprs.Nest(unix.NFTA_LIST_ELEM, encode(nil, word))
			}
			after.addRule(chain.Name, i, exprs)
		}
	}
	for _, name := range v.patch.deleteSets {
		before.addElements(name, v.have.elements[name])
	}
	for _, e := range v.patch.edits {
		before.addElements(e.set.Name, e.remove)
		after.addElements(e.set.Name, e.add)
	}
	return after.sum - before.sum
}

// summer adds up the things in one table.
type summer struct {
	table ruleset.Table
	sum   uint64
	// buf is empty, and has room for the next thing's bytes.
	buf nlquery.Attrs
}

func (s *summer) add(thing nlquery.Attrs) {
	thing = thing.Put(uint16(s.table.Family), []byte(s.table.Name)...)
	hash := sha256.Sum256(thing)
	s.sum, s.buf = s.sum+binary.BigEndian.Uint64(hash[:]), thing[:0]
}

func (s *summer) addChain(c ruleset.Chain) {
	s.add(fmt.Appendln(s.buf, c.Name, c.Type, c.Hook, c.Priority, c.Drops))
}

func (s *summer) addRule(chain string, place int, exprs nlquery.Attrs) {
	thing := put32(s.buf.PutText(0, chain), 0, uint32(place))
	for _, encoded := range exprs.All() {
		e := parseExpression(encoded)
		thing = thing.PutText(0, e.name)
		for kind, value := range e.attrs {
			if value != nil {
				thing = thing.Put(uint16(kind), bytes.TrimRight(value, "\x00")...) // google/nftables pads some
			}
		}
	}
	s.add(thing)
}

func (s *summer) addElements(set string, elements []Element) {
	for _, e := range elements {
		s.addElement(set, e, 0)
	}
}

func (s *summer) addElement(set string, e Element, flags uint64) {
	thing := put32(put32(s.buf, 0, uint32(flags)), 0, uint32(e.Verdict.Kind))
	for _, field := range []string{set, e.Key, e.End, e.Value, e.Verdict.Chain, e.Comment} {
		thing = thing.PutText(0, field)
	}
	s.add(thing)
}
