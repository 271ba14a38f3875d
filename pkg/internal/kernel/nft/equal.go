package nft

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Equal reports whether have does what r does, whatever its comment. That holds
// too after nft has listed the rule and loaded it again, in other expressions.
func (r Rule) Equal(have ruleset.Rule) bool {
	if r.isSpelt(have.Exprs) {
		return true
	}
	var want, got []expression
	for _, word := range r.Words {
		want = append(want, parseExpression(encode(nil, word)))
	}
	for _, encoded := range have.Exprs.All() {
		got = append(got, parseExpression(encoded))
	}
	return slices.Equal(normalForm(want), normalForm(got))
}

// isSpelt reports whether the kernel has r word for word, as it usually does.
func (r Rule) isSpelt(have nlquery.Attrs) bool {
	var buf [192]byte
	words := r.Words
	for _, encoded := range have.All() {
		if len(words) == 0 {
			return false
		}
		if want := encode(buf[:0], words[0]); !bytes.Equal(want, encoded) && !parseExpression(want).same(parseExpression(encoded)) {
			return false
		}
		words = words[1:]
	}
	return len(words) == 0
}

// expression holds the values of an expression's attributes, by type. It lacks
// those that are zero, since the kernel lists some that nobody sent.
type expression struct {
	name  string
	attrs [12]nlquery.Attrs
}

func parseExpression(encoded nlquery.Attrs) expression {
	e := expression{name: encoded.Get(unix.NFTA_EXPR_NAME).Text()}
	if e.name == "counter" {
		return e
	}
	for kind, value := range encoded.Get(unix.NFTA_EXPR_DATA).All() {
		mapsTo := e.name == "lookup" && kind == unix.NFTA_LOOKUP_DREG // 0 is the verdict's register
		if mapsTo || slices.ContainsFunc(value, func(b byte) bool { return b != 0 }) {
			e.attrs[min(int(kind), len(e.attrs)-1)] = value
		}
	}
	if verdict := e.verdict(); verdict != nil {
		e.name, e.attrs[unix.NFTA_IMMEDIATE_DATA] = "verdict", verdict
	}
	return e
}

func (e expression) verdict() nlquery.Attrs {
	if e.name != "immediate" {
		return nil
	}
	return e.attrs[unix.NFTA_IMMEDIATE_DATA].Get(unix.NFTA_DATA_VERDICT)
}

func (e expression) same(other expression) bool {
	for kind := range e.attrs {
		if !bytes.Equal(e.attrs[kind], other.attrs[kind]) {
			return false
		}
	}
	return e.name == other.name
}

func (e expression) number(kind int) uint64 { return e.attrs[kind].Number() }
func (e expression) value(kind int) []byte  { return e.attrs[kind].Get(unix.NFTA_DATA_VALUE) }

// text spells e, less the given attributes, and its operands.
func (e expression) text(operands []operand, without ...int) string {
	for _, kind := range without {
		e.attrs[kind] = nil
	}
	return fmt.Sprintf("%s%x%v", e.name, e.attrs, operands)
}

// operand is what a register holds: bytes of source from offset on, under a mask if there is one.
type operand struct {
	source       string
	offset, size uint64
	mask         []byte
}

// byteAt names a byte of o, which is compared with value. nft may load "meta
// protocol" again as "ether type". The two differ only in that the second sees a VLAN tag.
func (o operand) byteAt(i int, value []byte) string {
	const etherType = 12
	at := o.offset + uint64(i)
	tag := bytes.HasSuffix(value, Port(unix.ETH_P_8021Q)) || bytes.HasSuffix(value, Port(unix.ETH_P_8021AD))
	if o.source == header(unix.NFT_PAYLOAD_LL_HEADER) && at/2 == etherType/2 && !tag {
		o.source, at = keyed("meta", unix.NFT_META_PROTOCOL, nil), at-etherType
	}
	return fmt.Sprintf("%s[%d]", o.source, at)
}

// normalizer follows a rule's expressions. nft and the builders load registers
// just before the one expression that reads them, so their numbers say nothing.
type normalizer struct {
	loaded, compared []operand
	// tests holds those since the last statement. Their order makes no difference.
	tests []string
	form  []string
}

// normalForm spells a rule so that nft's rewordings do not show. nft moves and
// repeats the tests of a protocol, shortens a prefix's load, joins the loads of
// adjacent fields, and writes a range in two ways. A test that nft leaves out
// for good does show, since the rule then matches more.
func normalForm(rule []expression) []string {
	var n normalizer
	for _, e := range rule {
		n.follow(e)
	}
	n.statement(fmt.Sprint(n.take()))
	return n.form
}

func (n *normalizer) follow(e expression) {
	switch e.name {
	case "payload":
		if e.attrs[unix.NFTA_PAYLOAD_DREG] == nil {
			n.statement(e.text(n.take(), unix.NFTA_PAYLOAD_SREG))
			return
		}
		n.loaded = append(n.loaded, operand{source: header(e.number(unix.NFTA_PAYLOAD_BASE)),
			offset: e.number(unix.NFTA_PAYLOAD_OFFSET), size: e.number(unix.NFTA_PAYLOAD_LEN)})
	case "meta":
		n.loadOrSet(e, unix.NFTA_META_DREG, unix.NFTA_META_SREG)
	case "ct":
		// google/nftables pads the direction's one byte.
		e.attrs[unix.NFTA_CT_DIRECTION] = bytes.TrimRight(e.attrs[unix.NFTA_CT_DIRECTION], "\x00")
		n.loadOrSet(e, unix.NFTA_CT_DREG, unix.NFTA_CT_SREG)
	case "fib":
		n.load(e.text(nil, unix.NFTA_FIB_DREG))
	case "immediate":
		n.load(e.text(nil, unix.NFTA_IMMEDIATE_DREG))
	case "hash":
		n.load(e.text(n.takeLast(), unix.NFTA_HASH_SREG, unix.NFTA_HASH_DREG))
	case "bitwise":
		n.bitwise(e)
	case "cmp":
		// The two ends of a range share one load.
		if len(n.loaded) > 0 {
			n.compared = n.take()
		}
		n.compare(n.compared, expr.CmpOp(e.number(unix.NFTA_CMP_OP)), e.value(unix.NFTA_CMP_DATA))
	case "range":
		n.between(e)
	case "lookup":
		n.lookup(e)
	case "dynset":
		if inner := e.attrs[unix.NFTA_DYNSET_EXPR]; inner != nil {
			e.attrs[unix.NFTA_DYNSET_EXPR] = []byte(parseExpression(inner).text(nil))
		}
		n.statement(e.text(n.take(), unix.NFTA_DYNSET_SREG_KEY, unix.NFTA_DYNSET_SREG_DATA))
	case "nat":
		// The kernel fills in the ends of the ranges, and the flags that say they are given.
		flags := e.number(unix.NFTA_NAT_FLAGS) &^ (unix.NF_NAT_RANGE_MAP_IPS | unix.NF_NAT_RANGE_PROTO_SPECIFIED)
		n.statement(fmt.Sprint("nat", e.number(unix.NFTA_NAT_TYPE), e.number(unix.NFTA_NAT_FAMILY), flags,
			e.attrs[unix.NFTA_NAT_REG_ADDR_MIN] != nil, e.attrs[unix.NFTA_NAT_REG_PROTO_MIN] != nil, n.take()))
	default:
		n.statement(e.text(n.take()))
	}
}

func header(base uint64) string { return fmt.Sprint("header ", base) }

func keyed(name string, key uint64, direction []byte) string {
	return fmt.Sprintf("%s %d %x", name, key, direction)
}

func (n *normalizer) load(source string) { n.loaded = append(n.loaded, operand{source: source}) }

// loadOrSet follows a meta or a ct, which have their key in the same attribute.
func (n *normalizer) loadOrSet(e expression, destination, source int) {
	if e.attrs[destination] != nil {
		n.load(keyed(e.name, e.number(unix.NFTA_META_KEY), e.attrs[unix.NFTA_CT_DIRECTION]))
	} else {
		n.statement(e.text(n.take(), source))
	}
}

func (n *normalizer) take() []operand {
	all := n.loaded
	n.loaded = nil
	return all
}

func (n *normalizer) takeLast() []operand {
	rest := max(len(n.loaded)-1, 0)
	last := slices.Clone(n.loaded[rest:])
	n.loaded = n.loaded[:rest]
	return last
}

func (n *normalizer) bitwise(e expression) {
	last, mask := n.takeLast(), e.value(unix.NFTA_BITWISE_MASK)
	onlyMasks := mask != nil && bytes.Equal(e.value(unix.NFTA_BITWISE_XOR), make([]byte, len(mask)))
	if len(last) != 1 || last[0].mask != nil || !onlyMasks {
		n.load(e.text(last, unix.NFTA_BITWISE_SREG, unix.NFTA_BITWISE_DREG))
		return
	}
	last[0].mask = mask
	n.loaded = append(n.loaded, last[0])
}

// compare spells a test for equality byte by byte, and leaves out the bytes that are masked away.
func (n *normalizer) compare(operands []operand, op expr.CmpOp, value []byte) {
	if len(operands) != 1 || op != Is && op != IsNot {
		n.tests = append(n.tests, fmt.Sprintf("%v %d %x", operands, op, value))
		return
	}
	var parts []string
	for i, b := range value {
		mask := byte(0xff)
		if i < len(operands[0].mask) {
			mask = operands[0].mask[i]
		}
		if mask != 0 || b != 0 {
			parts = append(parts, fmt.Sprintf("%s&%02x=%02x", operands[0].byteAt(i, value), mask, b))
		}
	}
	if op == IsNot {
		parts = []string{"not " + strings.Join(parts, " ")}
	}
	n.tests = append(n.tests, parts...)
}

func (n *normalizer) between(e expression) {
	operands := n.take()
	if e.number(unix.NFTA_RANGE_OP) != unix.NFT_RANGE_EQ {
		n.tests = append(n.tests, e.text(operands, unix.NFTA_RANGE_SREG))
		return
	}
	n.compare(operands, expr.CmpOpGte, e.value(unix.NFTA_RANGE_FROM_DATA))
	n.compare(operands, expr.CmpOpLte, e.value(unix.NFTA_RANGE_TO_DATA))
}

func (n *normalizer) lookup(e expression) {
	text := e.text(n.take(), unix.NFTA_LOOKUP_SREG, unix.NFTA_LOOKUP_DREG)
	if e.attrs[unix.NFTA_LOOKUP_DREG] != nil {
		n.load(text)
	} else {
		n.tests = append(n.tests, text)
	}
}

func (n *normalizer) statement(text string) {
	slices.Sort(n.tests)
	n.form = append(append(n.form, slices.Compact(n.tests)...), "then "+text)
	n.tests = nil
}
