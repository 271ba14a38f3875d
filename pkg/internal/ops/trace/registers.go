package trace

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// registers are those of nftables, with a note of which bytes are known.
type registers struct {
	bytes [80]byte
	known [80]bool
}

// bounded reads a size, an offset or a key. It is never negative, and sums of it do not overflow.
func bounded(value nlquery.Attrs) int { return int(min(value.Number(), 1<<24)) }

func offset(register nlquery.Attrs) int {
	if n := bounded(register); n >= unix.NFT_REG32_00 {
		return unix.NFT_REG_SIZE + (n-unix.NFT_REG32_00)*unix.NFT_REG32_SIZE
	}
	return bounded(register) * unix.NFT_REG_SIZE
}

// load returns nil unless the whole value is known.
func (r *registers) load(register nlquery.Attrs, size int) []byte {
	at := offset(register)
	if register == nil || at+size > len(r.bytes) || slices.Contains(r.known[at:at+size], false) {
		return nil
	}
	return slices.Clone(r.bytes[at : at+size])
}

// store takes nil for a value that is not known.
func (r *registers) store(register nlquery.Attrs, value []byte) {
	if register == nil {
		return
	}
	padded := make([]byte, max((len(value)+3)&^3, 4))
	copy(padded, value)
	for i, at := 0, offset(register); i < len(padded) && at+i < len(r.bytes); i++ {
		r.bytes[at+i], r.known[at+i] = padded[i], value != nil
	}
}

// compute runs an expression that fills a register.
func (m *machine) compute(name string, data nlquery.Attrs) {
	number := func(kind uint16) int { return bounded(data.Get(kind)) }
	p := m.packet
	switch name {
	case "meta":
		if from := data.Get(unix.NFTA_META_SREG); from != nil && number(unix.NFTA_META_KEY) == unix.NFT_META_MARK {
			p.mark = m.markIn(from)
		}
		m.store(data.Get(unix.NFTA_META_DREG), p.meta(number(unix.NFTA_META_KEY)))
	case "ct":
		m.require(truthOf(p.Discovery == 0 || number(unix.NFTA_CT_KEY) == unix.NFT_CT_STATE))
		if key := number(unix.NFTA_CT_KEY); key >= unix.NFT_CT_SRC_IP && key <= unix.NFT_CT_DST_IP6 {
			m.require(truthOf(p.ipv6() == (key >= unix.NFT_CT_SRC_IP6)))
		}
		if from := data.Get(unix.NFTA_CT_SREG); from != nil && number(unix.NFTA_CT_KEY) == unix.NFT_CT_MARK {
			p.flow.mark = m.markIn(from)
		} else if from != nil && number(unix.NFTA_CT_KEY) == unix.NFT_CT_LABELS {
			for i, bits := range m.load(from, len(p.flow.labels)) {
				p.flow.labels[i] |= bits
			}
		}
		m.store(data.Get(unix.NFTA_CT_DREG), p.conntrack(number(unix.NFTA_CT_KEY), number(unix.NFTA_CT_DIRECTION) != 0))
	case "payload":
		var value []byte
		from := number(unix.NFTA_PAYLOAD_OFFSET)
		if header, to := p.header(number(unix.NFTA_PAYLOAD_BASE)), from+number(unix.NFTA_PAYLOAD_LEN); to <= len(header) {
			value = header[from:to]
		}
		m.store(data.Get(unix.NFTA_PAYLOAD_DREG), value)
	case "fib":
		m.store(data.Get(unix.NFTA_FIB_DREG), p.fib(number(unix.NFTA_FIB_RESULT), number(unix.NFTA_FIB_FLAGS)))
	case "numgen": // any of a load balancer's choices will do
		m.store(data.Get(unix.NFTA_NG_DREG), word(uint32(data.Get(unix.NFTA_NG_OFFSET).Number())))
	case "bitwise":
		value := m.load(data.Get(unix.NFTA_BITWISE_SREG), number(unix.NFTA_BITWISE_LEN))
		mask, xor := data.Get(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE), data.Get(unix.NFTA_BITWISE_XOR, unix.NFTA_DATA_VALUE)
		if len(mask) < len(value) || len(xor) < len(value) {
			value = nil // a shift, or two registers
		}
		for i := range value {
			value[i] = value[i]&mask[i] ^ xor[i]
		}
		m.store(data.Get(unix.NFTA_BITWISE_DREG), value)
	case "byteorder":
		value := m.load(data.Get(unix.NFTA_BYTEORDER_SREG), number(unix.NFTA_BYTEORDER_LEN))
		if littleEndian := word(1)[0] == 1; littleEndian {
			for part := range slices.Chunk(value, max(number(unix.NFTA_BYTEORDER_SIZE), 1)) {
				slices.Reverse(part)
			}
		}
		m.store(data.Get(unix.NFTA_BYTEORDER_DREG), value)
	}
}

func (m *machine) markIn(register nlquery.Attrs) mark {
	value := m.load(register, 4)
	if value == nil {
		return mark{unsure: true}
	}
	return mark{binary.NativeEndian.Uint32(value), m.matched == unsure}
}

func (m mark) bytes() []byte {
	if m.unsure {
		return nil
	}
	return word(m.value)
}

func word(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func port(at netip.AddrPort) []byte { return binary.BigEndian.AppendUint16(nil, at.Port()) }

func (p *Packet) meta(key int) []byte {
	name := func(l Link) []byte { return append([]byte(l.Name), make([]byte, unix.IFNAMSIZ)...)[:unix.IFNAMSIZ] }
	family, etherType := byte(unix.NFPROTO_IPV4), uint16(unix.ETH_P_IP)
	if p.ipv6() {
		family, etherType = unix.NFPROTO_IPV6, unix.ETH_P_IPV6
	}
	switch key {
	case unix.NFT_META_IIFNAME:
		return name(p.In)
	case unix.NFT_META_OIFNAME:
		return name(p.Out)
	case unix.NFT_META_IIF:
		return word(uint32(p.In.Index))
	case unix.NFT_META_OIF:
		return word(uint32(p.Out.Index))
	case unix.NFT_META_NFPROTO:
		return []byte{family}
	case unix.NFT_META_PROTOCOL:
		return binary.BigEndian.AppendUint16(nil, etherType)
	case unix.NFT_META_L4PROTO:
		return []byte{byte(p.Protocol)}
	case unix.NFT_META_PKTTYPE:
		if p.multicast() {
			return []byte{unix.PACKET_MULTICAST}
		}
		return []byte{unix.PACKET_HOST}
	case unix.NFT_META_MARK:
		return p.mark.bytes()
	}
	return nil
}

func (p *Packet) state() uint32 {
	if p.beforeTracking {
		return expr.CtStateBitINVALID
	}
	if p.Discovery != 0 {
		return expr.CtStateBitUNTRACKED
	}
	if p.Established {
		return expr.CtStateBitESTABLISHED
	}
	return expr.CtStateBitNEW
}

func (p *Packet) conntrack(key int, ofReply bool) []byte {
	const seenReply, confirmed, sourceNAT, destinationNAT = 1 << 1, 1 << 3, 1 << 4, 1 << 5
	var status uint32
	var direction byte
	if p.Established {
		status = seenReply | confirmed
	}
	if p.Reply {
		direction = 1
	}
	if p.Published.IsValid() {
		status |= destinationNAT
	}
	if p.Masquerade.IsValid() {
		status |= sourceNAT
	}
	src, dst := p.original()
	switch {
	case p.flow.missed:
		return nil
	case key == unix.NFT_CT_STATE:
		return word(p.state())
	case p.beforeTracking:
		return nil
	case key == unix.NFT_CT_MARK:
		return p.flow.mark.bytes()
	case key == unix.NFT_CT_LABELS:
		return p.flow.labels[:]
	case key == unix.NFT_CT_STATUS:
		return word(status)
	case key == unix.NFT_CT_DIRECTION:
		return []byte{direction}
	case key == unix.NFT_CT_PROTOCOL:
		return p.meta(unix.NFT_META_L4PROTO)
	case key == unix.NFT_CT_L3PROTOCOL:
		return p.meta(unix.NFT_META_NFPROTO)
	case ofReply:
		return nil
	case key == unix.NFT_CT_PROTO_SRC:
		return port(src)
	case key == unix.NFT_CT_PROTO_DST:
		return port(dst)
	case key == unix.NFT_CT_SRC, key == unix.NFT_CT_SRC_IP, key == unix.NFT_CT_SRC_IP6:
		return src.Addr().AsSlice()
	case key == unix.NFT_CT_DST, key == unix.NFT_CT_DST_IP, key == unix.NFT_CT_DST_IP6:
		return dst.Addr().AsSlice()
	default:
		return nil
	}
}

func (p *Packet) hops() byte {
	if p.Discovery != 0 {
		return 255
	}
	return 64
}

// header returns the start of one of p's headers, or nil for the link layer's.
func (p *Packet) header(layer int) []byte {
	const syn, ack = 0x02, 0x10
	hops := p.hops()
	src, dst := cmp.Or(p.shownSrc, p.Src), cmp.Or(p.shownDst, p.Dst)
	addresses := append(src.Addr().AsSlice(), dst.Addr().AsSlice()...)
	switch {
	case layer == unix.NFT_PAYLOAD_NETWORK_HEADER && p.ipv6():
		return append([]byte{0: 0x60, 5: 40, 6: byte(p.Protocol), 7: hops}, addresses...)
	case layer == unix.NFT_PAYLOAD_NETWORK_HEADER:
		return append([]byte{0: 0x45, 3: 60, 8: hops, 9: byte(p.Protocol), 11: 0}, addresses...)
	case layer == unix.NFT_PAYLOAD_TRANSPORT_HEADER && p.Discovery != 0:
		return []byte{p.Discovery, 0}
	case layer == unix.NFT_PAYLOAD_TRANSPORT_HEADER:
		flags := byte(syn)
		if p.Established {
			flags = ack
		}
		return slices.Concat(port(src), port(dst), []byte{8: 0x50, 9: flags})
	default:
		return nil
	}
}

// fib answers for the type of an address, and for the link that leads back to the source.
func (p *Packet) fib(result, flags int) []byte {
	switch back := result == unix.NFT_FIB_RESULT_OIF && flags&unix.NFTA_FIB_F_SADDR != 0 && p.In.Index != 0; {
	case back && flags&unix.NFTA_FIB_F_PRESENT != 0:
		return []byte{1}
	case back:
		return word(uint32(p.In.Index))
	case result != unix.NFT_FIB_RESULT_ADDRTYPE:
		return nil
	case flags&unix.NFTA_FIB_F_DADDR != 0 && p.multicast():
		return word(unix.RTN_MULTICAST)
	case flags&unix.NFTA_FIB_F_DADDR != 0 && p.ToHost, flags&unix.NFTA_FIB_F_SADDR != 0 && p.FromHost:
		return word(unix.RTN_LOCAL)
	default:
		return word(unix.RTN_UNICAST)
	}
}
