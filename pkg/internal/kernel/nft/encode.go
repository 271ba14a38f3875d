package nft

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// encode returns the bytes of expr.Marshal, in buf if they fit. A diff encodes every
// word of every rule, and the library allocates a dozen times for each. So the
// words that policies are made of are spelt here.
func encode(buf nlquery.Attrs, word expr.Any) nlquery.Attrs {
	var outer, inner [128]byte
	data, value := nlquery.Attrs(outer[:0]), nlquery.Attrs(inner[:0])
	name := ""
	switch w := word.(type) {
	case *expr.Verdict:
		var verdict [128]byte
		code := put32(verdict[:0], unix.NFTA_VERDICT_CODE, uint32(w.Kind))
		if w.Chain != "" {
			code = code.PutText(unix.NFTA_VERDICT_CHAIN, w.Chain)
		}
		name, data = "immediate", put32(data, unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT).Nest(unix.NFTA_IMMEDIATE_DATA, value.Nest(unix.NFTA_DATA_VERDICT, code))
	case *expr.Immediate:
		name, data = "immediate", put32(data, unix.NFTA_IMMEDIATE_DREG, w.Register).Nest(unix.NFTA_IMMEDIATE_DATA, value.Put(unix.NFTA_DATA_VALUE, w.Data...))
	case *expr.Cmp:
		data = put32(put32(data, unix.NFTA_CMP_SREG, w.Register), unix.NFTA_CMP_OP, uint32(w.Op))
		name, data = "cmp", data.Nest(unix.NFTA_CMP_DATA, value.Put(unix.NFTA_DATA_VALUE, w.Data...))
	case *expr.Meta:
		name, data = "meta", put32(put32(data, unix.NFTA_META_KEY, uint32(w.Key)), either(w.SourceRegister, unix.NFTA_META_SREG, unix.NFTA_META_DREG), w.Register)
	case *expr.Ct:
		if w.Key == expr.CtKeyLABELS {
			name, data = "ct", put32(put32(data, unix.NFTA_CT_KEY, uint32(w.Key)), either(w.SourceRegister, unix.NFTA_CT_SREG, unix.NFTA_CT_DREG), w.Register)
		}
	case *expr.Payload:
		if w.OperationType == expr.PayloadLoad {
			data = put32(put32(data, unix.NFTA_PAYLOAD_DREG, w.DestRegister), unix.NFTA_PAYLOAD_BASE, uint32(w.Base))
			name, data = "payload", put32(put32(data, unix.NFTA_PAYLOAD_OFFSET, w.Offset), unix.NFTA_PAYLOAD_LEN, w.Len)
		}
	case *expr.Lookup:
		if !w.IsDestRegSet && !w.Invert {
			data = put32(data, unix.NFTA_LOOKUP_SREG, w.SourceRegister).PutText(unix.NFTA_LOOKUP_SET, w.SetName)
			name, data = "lookup", put32(data, unix.NFTA_LOOKUP_SET_ID, w.SetID)
		}
	}
	if name == "" {
		encoded, _ := expr.Marshal(unix.NFPROTO_INET, word) // writing the rule reports the error
		return encoded
	}
	return buf[:0].PutText(unix.NFTA_EXPR_NAME, name).Nest(unix.NFTA_EXPR_DATA, data)
}

func put32(to nlquery.Attrs, kind uint16, value uint32) nlquery.Attrs {
	var number [4]byte
	binary.BigEndian.PutUint32(number[:], value)
	return to.Put(kind, number[:]...)
}

func either(first bool, a, b uint16) uint16 {
	if first {
		return a
	}
	return b
}
