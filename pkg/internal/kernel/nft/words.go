package nft

import (
	"time"

	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A Phrase is a few words of a rule, as nft lists it. The builders are named for
// those words, and emit what nft itself would, so that a listing loads again.
type Phrase []expr.Any

// The comparisons.
const (
	Is    = expr.CmpOpEq
	IsNot = expr.CmpOpNeq
)

// Bits of a flow's ct status.
const (
	StatusExpected = 1 << 0
	StatusSNAT     = 1 << 4
	StatusDNAT     = 1 << 5
)

// A Field is something that a rule reads from a packet or its flow.
type Field struct {
	Size uint32
	// Load returns the expression that puts the field in a register.
	Load func(register uint32) expr.Any
}

// The fields that do not depend on the family.
var (
	IIFName = Meta(expr.MetaKeyIIFNAME, unix.IFNAMSIZ)
	OIFName = Meta(expr.MetaKeyOIFNAME, unix.IFNAMSIZ)
	L4Proto = Meta(expr.MetaKeyL4PROTO, 1)
	Mark    = Meta(expr.MetaKeyMARK, 4)
	// PacketType is "meta pkttype".
	PacketType = Meta(expr.MetaKeyPKTTYPE, 1)
	Sport      = Payload(expr.PayloadBaseTransportHeader, 0, 2)
	Dport      = Payload(expr.PayloadBaseTransportHeader, 2, 2)
	// EtherSaddr is "ether saddr".
	EtherSaddr = Payload(expr.PayloadBaseLLHeader, 6, 6)
)

// Meta is "meta key".
func Meta(key expr.MetaKey, size uint32) Field {
	return Field{size, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} }}
}

// Payload is size bytes of a header.
func Payload(base expr.PayloadBase, offset, size uint32) Field {
	return Field{size, func(register uint32) expr.Any {
		return &expr.Payload{Base: base, Offset: offset, Len: size, DestRegister: register}
	}}
}

// Ct is "ct key".
func Ct(key expr.CtKey, size uint32) Field {
	return Field{size, func(register uint32) expr.Any { return &expr.Ct{Key: key, Register: register} }}
}

// Compare is "field op value".
func (f Field) Compare(op expr.CmpOp, value ...byte) Phrase {
	return Phrase{f.Load(1), compare(op, value)}
}

// Masked is "field & mask op value".
func (f Field) Masked(mask []byte, op expr.CmpOp, value ...byte) Phrase {
	return Phrase{f.Load(1), bitwise(mask, make([]byte, len(mask))), compare(op, value)}
}

// Between is "field first-last".
func (f Field) Between(first, last []byte) Phrase {
	return Phrase{f.Load(1), compare(expr.CmpOpGte, first), compare(expr.CmpOpLte, last)}
}

// HasAny tests whether any of bits is set in a field of 32 bits.
func (f Field) HasAny(bits uint32) Phrase { return f.Masked(Word(bits), IsNot, Word(0)...) }

func compare(op expr.CmpOp, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: 1, Data: value}
}

func bitwise(mask, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: xor}
}

// register returns the register that starts offset bytes into a concatenation.
func register(offset uint32) uint32 {
	if offset%16 == 0 {
		return unix.NFT_REG_1 + offset/16
	}
	return unix.NFT_REG32_00 + offset/4
}

// load is "field . field . ...".
func load(fields []Field) Phrase {
	var words Phrase
	var offset uint32
	for _, f := range fields {
		words = append(words, f.Load(register(offset)))
		offset += (f.Size + 3) &^ 3
	}
	return words
}

// In is "field . field @set".
func In(set string, fields ...Field) Phrase {
	return append(load(fields), &expr.Lookup{SourceRegister: 1, SetName: set})
}

// NotIn is "field . field != @set".
func NotIn(set string, fields ...Field) Phrase {
	return append(load(fields), &expr.Lookup{SourceRegister: 1, SetName: set, Invert: true})
}

// Vmap is "field . field vmap @set".
func Vmap(set string, fields ...Field) Phrase {
	return append(load(fields), &expr.Lookup{SourceRegister: 1, DestRegister: unix.NFT_REG_VERDICT, IsDestRegSet: true, SetName: set})
}

// Add is "add @set { field }".
func Add(set string, field Field) Phrase {
	return Phrase{field.Load(1), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_ADD}}
}

// Update is "update @set { field timeout T limit ... }". With a limit, it matches only where the element's own does.
func Update(set string, field Field, timeout time.Duration, limit ...expr.Any) Phrase {
	return Phrase{field.Load(1), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: timeout, Exprs: limit}}
}

// AddMasked is "add @set { field & mask }".
func AddMasked(set string, field Field, mask []byte) Phrase {
	return Phrase{field.Load(1), bitwise(mask, make([]byte, len(mask))), &expr.Dynset{SrcRegKey: 1, SetName: set, Operation: unix.NFT_DYNSET_OP_ADD}}
}

// Word encodes a number that the kernel keeps in the machine's byte order.
func Word(value uint32) []byte { return binaryutil.NativeEndian.PutUint32(value) }

// Port encodes a port.
func Port(port uint16) []byte { return binaryutil.BigEndian.PutUint16(port) }

// Ifname encodes a link's name.
func Ifname(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// From is "iifname op name".
func From(op expr.CmpOp, name string) Phrase { return IIFName.Compare(op, Ifname(name)...) }

// To is "oifname op name".
func To(op expr.CmpOp, name string) Phrase { return OIFName.Compare(op, Ifname(name)...) }

// FromAny is "iifname op prefix*".
func FromAny(op expr.CmpOp, prefix string) Phrase { return IIFName.Compare(op, []byte(prefix)...) }

// Protocol is "meta l4proto protocol". It must come before a phrase about ports.
func Protocol(protocol uint8) Phrase { return L4Proto.Compare(Is, protocol) }

// CtState is "ct state a,b", for the expr.CtStateBit constants.
func CtState(bits uint32) Phrase { return Ct(expr.CtKeySTATE, 4).HasAny(bits) }

// Known is "ct state established,related".
func Known() Phrase { return CtState(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED) }

// CtReply is "ct direction reply".
func CtReply() Phrase { return Ct(expr.CtKeyDIRECTION, 1).Compare(Is, 1) }

// CtDNAT is "ct status dnat".
func CtDNAT() Phrase { return Ct(expr.CtKeySTATUS, 4).HasAny(StatusDNAT) }

// labelBits is the 128 labels of a flow, with some set.
func labelBits(labels ...uint8) []byte {
	bits := make([]byte, 16)
	for _, bit := range labels {
		bits[bit/8] |= 1 << (bit % 8)
	}
	return bits
}

// SetCtLabel is "ct label set bit". It leaves the flow's other labels as they are.
func SetCtLabel(bit uint8) Phrase {
	return Phrase{&expr.Immediate{Register: 1, Data: labelBits(bit)}, &expr.Ct{Key: expr.CtKeyLABELS, SourceRegister: true, Register: 1}}
}

// CtLabel is "ct label bit".
func CtLabel(bit uint8) Phrase {
	return Ct(expr.CtKeyLABELS, 16).Masked(labelBits(bit), IsNot, make([]byte, 16)...)
}

// SetPacketType is "meta pkttype set kind", for the unix.PACKET constants.
func SetPacketType(kind uint8) Phrase {
	return Phrase{&expr.Immediate{Register: 1, Data: []byte{kind}}, &expr.Meta{Key: expr.MetaKeyPKTTYPE, SourceRegister: true, Register: 1}}
}

// SourceRoutesBack is "fib saddr . iif oif != 0". Old kernels allow it in prerouting alone.
func SourceRoutesBack() Phrase {
	return Phrase{&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, compare(IsNot, Word(0))}
}

// SourceRoutesTo is "fib saddr oifname link".
func SourceRoutesTo(link string) Phrase {
	return Phrase{&expr.Fib{Register: 1, FlagSADDR: true, ResultOIFNAME: true}, compare(Is, Ifname(link))}
}

// ToLocalAddress is "fib daddr type local".
func ToLocalAddress() Phrase {
	return Phrase{&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}, compare(Is, Word(unix.RTN_LOCAL))}
}

// FromLocalAddress is "fib saddr type local".
func FromLocalAddress() Phrase {
	return Phrase{&expr.Fib{Register: 1, FlagSADDR: true, ResultADDRTYPE: true}, compare(Is, Word(unix.RTN_LOCAL))}
}

// Masquerade is "masquerade".
func Masquerade() Phrase { return Phrase{&expr.Masq{}} }

// Accept is "accept".
func Accept() Phrase { return Phrase{&expr.Verdict{Kind: expr.VerdictAccept}} }

// Drop is "drop".
func Drop() Phrase { return Phrase{&expr.Verdict{Kind: expr.VerdictDrop}} }

// Return is "return".
func Return() Phrase { return Phrase{&expr.Verdict{Kind: expr.VerdictReturn}} }

// Jump is "jump chain".
func Jump(chain string) Phrase { return Phrase{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

// Goto is "goto chain".
func Goto(chain string) Phrase { return Phrase{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }
