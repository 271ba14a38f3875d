// Package ruleset reads nftables over netlink: gangway's tables and other
// programs'. It adds nothing, and a rule that it does not understand is no error.
//
// google/nftables cannot look up one element, and panics on user data that is not nft's.
package ruleset

import (
	"errors"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// Attributes that x/sys/unix does not name.
const (
	tableHandle  = 4
	tableDormant = 1
)

// ErrNoNftables says that the kernel has no nf_tables.
var ErrNoNftables = cnierr.New(types.ErrPluginNotAvailable,
	"this kernel has no nf_tables; load it with `modprobe nf_tables`, or use a kernel built with CONFIG_NF_TABLES_INET")

// Reader is a netfilter socket.
type Reader struct{ *nlquery.Conn }

// Open connects to netfilter in the calling thread's namespace.
func Open() (Reader, error) {
	conn, err := nlquery.Dial(unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		err = ErrNoNftables
	}
	return Reader{conn}, err
}

// Message returns the netlink type of an NFT_MSG request.
func Message(request uint16) uint16 { return unix.NFNL_SUBSYS_NFTABLES<<8 | request }

// Generation returns a number that rises by one with each change that anyone
// commits to nftables, iptables-nft included.
func (r Reader) Generation() (uint32, error) {
	reply, err := r.Get(Message(unix.NFT_MSG_GETGEN), nlquery.NetfilterHeader(unix.AF_UNSPEC))
	switch {
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		return 0, ErrNoNftables
	case err != nil:
		return 0, fmt.Errorf("read nftables: %w", err)
	}
	return uint32(nlquery.NetfilterAttrs(reply).Get(unix.NFTA_GEN_ID).Number()), nil
}

// Table names a table. Family is one of the NFPROTO constants.
type Table struct {
	Family uint8
	Name   string
}

func (t Table) String() string {
	switch t.Family {
	case unix.NFPROTO_INET:
		return "inet " + t.Name
	case unix.NFPROTO_IPV4:
		return "ip " + t.Name
	case unix.NFPROTO_IPV6:
		return "ip6 " + t.Name
	case unix.NFPROTO_BRIDGE:
		return "bridge " + t.Name
	case unix.NFPROTO_NETDEV:
		return "netdev " + t.Name
	case unix.NFPROTO_ARP:
		return "arp " + t.Name
	default:
		return fmt.Sprintf("%s (family %d)", t.Name, t.Family)
	}
}

// Request starts the body of a request about something in t. Every kind of
// object names its table in attribute 1.
func (t Table) Request() nlquery.Attrs {
	return nlquery.NetfilterHeader(t.Family).PutText(unix.NFTA_TABLE_NAME, t.Name)
}

// TableState is what the kernel says of a table.
type TableState struct {
	Exists  bool
	Dormant bool
	// Handle is new each time that the table is made.
	Handle uint64
}

// Table looks t up.
func (r Reader) Table(t Table) (TableState, error) {
	reply, err := r.Get(Message(unix.NFT_MSG_GETTABLE), t.Request())
	if err != nil {
		return TableState{}, fmt.Errorf("read table %s: %w", t, err)
	}
	attrs := nlquery.NetfilterAttrs(reply)
	return TableState{
		Exists:  reply != nil,
		Dormant: attrs.Get(unix.NFTA_TABLE_FLAGS).Number()&tableDormant != 0,
		Handle:  attrs.Get(tableHandle).Number(),
	}, nil
}

// Chain is a chain without its rules.
type Chain struct {
	Table Table
	Name  string
	// Type is empty for a chain that has no hook.
	Type     string
	Hook     uint32
	Priority int32
	// Drops says that the policy is drop.
	Drops bool
}

// Chain looks a chain up, and returns nil if there is none.
func (r Reader) Chain(t Table, name string) (*Chain, error) {
	reply, err := r.Get(Message(unix.NFT_MSG_GETCHAIN), t.Request().PutText(unix.NFTA_CHAIN_NAME, name))
	if err != nil {
		return nil, fmt.Errorf("read chain %s of table %s: %w", name, t, err)
	}
	if reply == nil {
		return nil, nil
	}
	return new(parseChain(reply)), nil
}

// Chains returns every chain of every table.
func (r Reader) Chains() ([]Chain, error) {
	return r.ChainsWhere(unix.AF_UNSPEC, func(Chain) bool { return true })
}

// ChainsWhere returns the chains of a family that keep picks. Changes to
// the other chains do not hold it up.
func (r Reader) ChainsWhere(family uint8, keep func(Chain) bool) ([]Chain, error) {
	chains, err := nlquery.Stable(func() (kept []Chain, err error) {
		err = r.Stream(Message(unix.NFT_MSG_GETCHAIN), nlquery.NetfilterHeader(family), func(reply []byte) {
			if c := parseChain(reply); keep(c) {
				kept = append(kept, c)
			}
		})
		return kept, err
	}, func(a, b Chain) bool { return a == b })
	if err != nil {
		return nil, fmt.Errorf("list nftables chains: %w", err)
	}
	return chains, nil
}

func parseChain(reply []byte) Chain {
	attrs := nlquery.NetfilterAttrs(reply)
	policy := attrs.Get(unix.NFTA_CHAIN_POLICY)
	return Chain{
		Table:    Table{Family: uint8(nlquery.Attrs(reply[:min(1, len(reply))]).Number()), Name: attrs.Get(unix.NFTA_CHAIN_TABLE).Text()},
		Name:     attrs.Get(unix.NFTA_CHAIN_NAME).Text(),
		Type:     attrs.Get(unix.NFTA_CHAIN_TYPE).Text(),
		Hook:     uint32(attrs.Get(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM).Number()),
		Priority: int32(attrs.Get(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_PRIORITY).Number()),
		Drops:    policy != nil && policy.Number() == verdictDrop,
	}
}

// HasSet reports whether t has a set or map of that name.
func (r Reader) HasSet(t Table, name string) (bool, error) {
	reply, err := r.Get(Message(unix.NFT_MSG_GETSET), t.Request().PutText(unix.NFTA_SET_NAME, name))
	if err != nil {
		return false, fmt.Errorf("read set %s of table %s: %w", name, t, err)
	}
	return reply != nil, nil
}
