package policy

import (
	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// A view is one direction of policy, as it reads the packets of one end of a
// connection. Every rule is written for the client's packets, and again with
// source and destination swapped for the server's. So an open connection can be
// judged by its next packet, whichever end sends it.
//
// Rules that read conntrack's tuple would serve both ends, but no untracked
// packet, such as a query to Kubernetes' node-local DNS cache.
type view struct {
	Direction
	// reply says that the packet is the server's.
	reply bool
}

func viewsOf(d Direction) []view { return []view{{d, false}, {d, true}} }

// name returns v's copy of a chain or a map.
func (v view) name(name string) string {
	if v.reply {
		return "reply_" + name
	}
	return name
}

func (v view) client(f nft.Family) nft.Field {
	if v.reply {
		return f.Dst()
	}
	return f.Src()
}

func (v view) server(f nft.Family) nft.Field { return view{reply: !v.reply}.client(f) }

// own is the address of the workload that the policy selects.
func (v view) own(f nft.Family) nft.Field {
	if v.Direction == Ingress {
		return v.server(f)
	}
	return v.client(f)
}

// peer is the address of the other end.
func (v view) peer(f nft.Family) nft.Field { return view{v.Direction, !v.reply}.own(f) }

// port is the server's port.
func (v view) port() nft.Field {
	if v.reply {
		return nft.Sport
	}
	return nft.Dport
}

// hostServes tests whether the server is the host: only then has the packet no
// device on the server's side. Unlike a list of addresses, it covers broadcast and anycast.
func (v view) hostServes(op expr.CmpOp) nft.Phrase {
	device := expr.MetaKeyOIF
	if v.reply {
		device = expr.MetaKeyIIF
	}
	return nft.Meta(device, 4).Compare(op, nft.Word(0)...)
}

// dhcp matches what a DHCP client receives or sends.
func (v view) dhcp() nft.Phrase {
	if v.reply {
		return dhcp(1 - v.Direction)
	}
	return dhcp(v.Direction)
}
