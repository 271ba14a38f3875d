package trace

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// native is a table read over netlink. Its rules run as they would in the kernel.
type native struct {
	tracer   *Tracer
	reader   ruleset.Reader
	table    ruleset.Table
	chains   map[string][]rule
	elements map[[2]string]nlquery.Attrs
}

func newNative(t *Tracer, reader ruleset.Reader, table ruleset.Table) *native {
	return &native{t, reader, table, map[string][]rule{}, map[[2]string]nlquery.Attrs{}}
}

func (n *native) rules(chain string) []rule {
	rules, read := n.chains[chain]
	if read {
		return rules
	}
	found, err := n.reader.Rules(n.table, chain)
	n.tracer.Err = cmp.Or(n.tracer.Err, err)
	for i, r := range found {
		rules = append(rules, rule{
			Place{Chain: chain, Number: i + 1, Handle: r.Handle, Comment: r.Comment},
			func(p *Packet) (truth, action) { return n.run(r.Exprs, p) },
		})
	}
	n.chains[chain] = rules
	return rules
}

// element asks the kernel what a set holds for key, which takes care of ranges
// and concatenations. It returns nil if the set holds nothing.
func (n *native) element(set string, key []byte) nlquery.Attrs {
	const catchAll = 2
	id := [2]string{set, string(key)}
	found, asked := n.elements[id]
	if asked {
		return found
	}
	for _, query := range []nlquery.Attrs{
		nlquery.Attrs{}.Nest(unix.NFTA_SET_ELEM_KEY, nlquery.Attrs{}.Put(unix.NFTA_DATA_VALUE, key...)),
		nlquery.Attrs{}.Put(unix.NFTA_SET_ELEM_FLAGS, 0, 0, 0, catchAll),
	} {
		reply, err := n.reader.Get(ruleset.Message(unix.NFT_MSG_GETSETELEM), n.table.Request().PutText(unix.NFTA_SET_ELEM_LIST_SET, set).
			Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, nlquery.Attrs{}.Nest(unix.NFTA_LIST_ELEM, query)))
		// A kernel from before catch-all elements refuses the second query.
		if err != nil && query.Get(unix.NFTA_SET_ELEM_KEY) != nil {
			n.tracer.Err = cmp.Or(n.tracer.Err, fmt.Errorf("look in set %s of table %s: %w", set, n.table, err))
		}
		found = nlquery.NetfilterAttrs(reply).Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS, unix.NFTA_LIST_ELEM)
		if found != nil {
			break
		}
	}
	n.elements[id] = found
	return found
}

// keyLength returns the size of a set's keys, or 0 if the set has just gone.
func (n *native) keyLength(set string) int {
	id := [2]string{set}
	if _, asked := n.elements[id]; !asked {
		reply, err := n.reader.Get(ruleset.Message(unix.NFT_MSG_GETSET), n.table.Request().PutText(unix.NFTA_SET_NAME, set))
		n.tracer.Err = cmp.Or(n.tracer.Err, err)
		n.elements[id] = nlquery.NetfilterAttrs(reply)
	}
	return bounded(n.elements[id].Get(unix.NFTA_SET_KEY_LEN))
}

func (n *native) run(exprs nlquery.Attrs, p *Packet) (truth, action) {
	m := machine{native: n, packet: p, matched: yes}
	for _, e := range exprs.All() {
		act := m.step(e.Get(unix.NFTA_EXPR_NAME).Text(), e.Get(unix.NFTA_EXPR_DATA))
		if m.matched == no || act.verb != carryOn {
			return m.matched, act
		}
	}
	return m.matched, action{}
}

// machine is the state of one rule as it runs.
type machine struct {
	*native
	registers
	packet  *Packet
	matched truth
}

func (m *machine) require(t truth) { m.matched = min(m.matched, t) }

// test requires that holds is true of a register's value.
func (m *machine) test(register nlquery.Attrs, size int, holds func(value []byte) bool) {
	if value := m.load(register, size); value == nil {
		m.require(unsure)
	} else {
		m.require(truthOf(holds(value)))
	}
}

func (m *machine) step(name string, data nlquery.Attrs) action {
	switch name {
	case "counter", "log", "flow_offload", "last", "objref", "dup":
	case "dynset":
		if inner := data.Get(unix.NFTA_DYNSET_EXPR); inner != nil { // such as each sender's own limit
			return m.step(inner.Get(unix.NFTA_EXPR_NAME).Text(), inner.Get(unix.NFTA_EXPR_DATA))
		}
	case "notrack":
		return m.packet.untrack()
	case "meta", "ct", "payload", "fib", "numgen", "bitwise", "byteorder":
		if m.diverts(name, data) {
			return action{verb: unknown}
		}
		m.compute(name, data)
	case "exthdr":
		m.extension(data)
	case "limit": // the packet is within every rate
		m.require(truthOf(data.Get(unix.NFTA_LIMIT_FLAGS).Number()&unix.NFT_LIMIT_F_INV == 0))
	case "cmp":
		with := data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
		m.test(data.Get(unix.NFTA_CMP_SREG), len(with), func(value []byte) bool {
			return compares(data.Get(unix.NFTA_CMP_OP).Number(), bytes.Compare(value, with))
		})
	case "range":
		from, to := data.Get(unix.NFTA_RANGE_FROM_DATA, unix.NFTA_DATA_VALUE), data.Get(unix.NFTA_RANGE_TO_DATA, unix.NFTA_DATA_VALUE)
		m.test(data.Get(unix.NFTA_RANGE_SREG), len(from), func(value []byte) bool {
			return (bytes.Compare(value, from) >= 0 && bytes.Compare(value, to) <= 0) == (data.Get(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_EQ)
		})
	case "lookup":
		return m.lookup(data)
	case "immediate":
		return m.assign(data.Get(unix.NFTA_IMMEDIATE_DREG), data.Get(unix.NFTA_IMMEDIATE_DATA))
	case "match":
		m.require(m.match(data))
	case "target":
		target := data.Get(unix.NFTA_TARGET_NAME).Text()
		if target == "MARK" || target == "CONNMARK" {
			m.packet.mark.unsure, m.packet.flow.mark.unsure = true, true
		}
		if target == "NOTRACK" {
			return m.packet.untrack()
		}
		return action{verb: targetVerb(target)}
	case "reject":
		return action{verb: drop}
	case "queue", "tproxy", "synproxy", "fwd":
		return action{verb: unknown}
	case "masq":
		return action{verb: snat}
	case "redir":
		return action{dnat, m.destination(nil, data.Get(unix.NFTA_REDIR_REG_PROTO_MIN))}
	case "nat":
		family := data.Get(unix.NFTA_NAT_FAMILY).Number()
		m.require(truthOf(family == unix.NFPROTO_INET || m.packet.ipv6() == (family == unix.NFPROTO_IPV6)))
		to := m.destination(data.Get(unix.NFTA_NAT_REG_ADDR_MIN), data.Get(unix.NFTA_NAT_REG_PROTO_MIN))
		if data.Get(unix.NFTA_NAT_TYPE).Number() == unix.NFT_NAT_DNAT {
			return action{dnat, to}
		}
		return action{snat, to}
	default: // it may select, and may write any register
		m.require(unsure)
		m.registers = registers{}
	}
	return action{}
}

// diverts reports whether an expression sets an address, a port or a conntrack zone.
func (m *machine) diverts(name string, data nlquery.Attrs) bool {
	if name == "ct" {
		return data.Get(unix.NFTA_CT_SREG) != nil && data.Get(unix.NFTA_CT_KEY).Number() == unix.NFT_CT_ZONE
	}
	if name != "payload" || data.Get(unix.NFTA_PAYLOAD_SREG) == nil {
		return false
	}
	const portsEnd, addresses4, addresses6 = 4, 12, 8
	from := bounded(data.Get(unix.NFTA_PAYLOAD_OFFSET))
	switch to := from + bounded(data.Get(unix.NFTA_PAYLOAD_LEN)); data.Get(unix.NFTA_PAYLOAD_BASE).Number() {
	case unix.NFT_PAYLOAD_TRANSPORT_HEADER:
		return from < portsEnd
	case unix.NFT_PAYLOAD_NETWORK_HEADER:
		return to > addresses4 || m.packet.ipv6() && to > addresses6
	default:
		return true
	}
}

// extension reads an IPv6 extension header, of which the packet has none, or an option.
func (m *machine) extension(data nlquery.Attrs) {
	switch to := data.Get(unix.NFTA_EXTHDR_DREG); {
	case data.Get(unix.NFTA_EXTHDR_OP).Number() != unix.NFT_EXTHDR_OP_IPV6:
		m.store(to, nil)
	case data.Get(unix.NFTA_EXTHDR_FLAGS).Number()&unix.NFT_EXTHDR_F_PRESENT != 0:
		m.store(to, []byte{0})
	default:
		m.require(no)
	}
}

func compares(op uint64, order int) bool {
	switch op {
	case unix.NFT_CMP_EQ:
		return order == 0
	case unix.NFT_CMP_NEQ:
		return order != 0
	case unix.NFT_CMP_LT:
		return order < 0
	case unix.NFT_CMP_LTE:
		return order <= 0
	case unix.NFT_CMP_GT:
		return order > 0
	default:
		return order >= 0
	}
}

func (m *machine) lookup(data nlquery.Attrs) action {
	set, result := data.Get(unix.NFTA_LOOKUP_SET).Text(), data.Get(unix.NFTA_LOOKUP_DREG)
	key := m.load(data.Get(unix.NFTA_LOOKUP_SREG), m.keyLength(set))
	if len(key) == 0 {
		m.require(unsure)
		m.store(result, nil)
		if result != nil && result.Number() == unix.NFT_REG_VERDICT {
			return action{verb: unknown}
		}
		return action{}
	}
	element := m.element(set, key)
	m.require(truthOf(element != nil).negatedIf(data.Get(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0))
	return m.assign(result, element.Get(unix.NFTA_SET_ELEM_DATA))
}

// assign puts a value in a register, or returns a verdict's action.
func (m *machine) assign(register, data nlquery.Attrs) action {
	verdict := data.Get(unix.NFTA_DATA_VERDICT)
	if verdict == nil || register == nil {
		m.store(register, data.Get(unix.NFTA_DATA_VALUE))
		return action{}
	}
	chain := verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
	switch expr.VerdictKind(int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number())) {
	case expr.VerdictAccept:
		return action{verb: accept}
	case expr.VerdictQueue:
		return action{verb: unknown}
	case expr.VerdictDrop:
		return action{verb: drop}
	case expr.VerdictReturn:
		return action{verb: leave}
	case expr.VerdictJump:
		return action{jump, chain}
	case expr.VerdictGoto:
		return action{goTo, chain}
	default:
		return action{}
	}
}

// destination writes where a DNAT leads as iptables would.
func (m *machine) destination(addrRegister, portRegister nlquery.Attrs) string {
	addr, hasAddr := netip.AddrFromSlice(m.load(addrRegister, m.packet.Dst.Addr().BitLen()/8))
	switch port := m.load(portRegister, 2); {
	case hasAddr && port != nil:
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port)).String()
	case hasAddr:
		return addr.String()
	case port != nil:
		return strconv.Itoa(int(binary.BigEndian.Uint16(port)))
	default:
		return ""
	}
}

// match judges the iptables matches in gangway's own rules, for a table that
// iptables cannot list.
func (m *machine) match(data nlquery.Attrs) truth {
	const stateDNAT = 1 << 7
	name := data.Get(unix.NFTA_MATCH_NAME).Text()
	if name == "comment" || name == "limit" {
		return yes
	} else if name != "conntrack" {
		return unsure // the library decodes no more than it must
	}
	info, _ := xt.Unmarshal(name, xt.TableFamily(m.table.Family), uint32(data.Get(unix.NFTA_MATCH_REV).Number()), data.Get(unix.NFTA_MATCH_INFO))
	conntrack, ok := info.(*xt.ConntrackMtinfo3)
	if !ok || m.packet.flow.missed || conntrack.MatchFlags&^uint16(xt.ConntrackStateAlias) != uint16(xt.ConntrackState) {
		return unsure
	}
	state := m.packet.state()
	if m.packet.Published.IsValid() {
		state |= stateDNAT
	}
	return truthOf(uint32(conntrack.StateMask)&state != 0).negatedIf(conntrack.InvertFlags&uint16(xt.ConntrackState) != 0)
}
