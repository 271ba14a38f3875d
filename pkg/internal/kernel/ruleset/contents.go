package ruleset

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// ChainsOf returns the chains of t, without those that are part of a rule.
func (r Reader) ChainsOf(t Table) ([]Chain, error) {
	// The kernel names the body of "jump { }" itself.
	return r.ChainsWhere(t.Family, func(c Chain) bool { return c.Table == t && !strings.HasPrefix(c.Name, "__chain") })
}

// RulesOf returns the rules of t, by chain. It fails with nl.ErrDumpInterrupted if
// anyone commits meanwhile, which Rules can bear.
func (r Reader) RulesOf(t Table) (map[string][]Rule, error) {
	rules := map[string][]Rule{}
	err := r.Stream(Message(unix.NFT_MSG_GETRULE), t.Request(), func(reply []byte) {
		attrs := nlquery.NetfilterAttrs(bytes.Clone(reply))
		chain := attrs.Get(unix.NFTA_RULE_CHAIN).Text()
		rules[chain] = append(rules[chain], parseRule(attrs))
	})
	if err != nil {
		return nil, fmt.Errorf("read the rules of table %s: %w", t, err)
	}
	return rules, nil
}

// Set is a named set or map without its elements.
type Set struct {
	Name string
	// Flags holds the NFT_SET bits.
	Flags uint32
	// KeyType and DataType are nft's numbers for the types.
	KeyType, DataType uint32
	// Size is the most elements that the set takes, or 0.
	Size uint32
}

// SetsOf returns the named sets and maps of t.
func (r Reader) SetsOf(t Table) ([]Set, error) {
	replies, err := r.Dump(Message(unix.NFT_MSG_GETSET), t.Request())
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, fmt.Errorf("list the sets of table %s: %w", t, err)
	}
	var sets []Set
	for _, reply := range replies {
		attrs := nlquery.NetfilterAttrs(reply)
		set := Set{
			Name:     attrs.Get(unix.NFTA_SET_NAME).Text(),
			Flags:    uint32(attrs.Get(unix.NFTA_SET_FLAGS).Number()),
			KeyType:  uint32(attrs.Get(unix.NFTA_SET_KEY_TYPE).Number()),
			DataType: uint32(attrs.Get(unix.NFTA_SET_DATA_TYPE).Number()),
			Size:     uint32(attrs.Get(unix.NFTA_SET_DESC, unix.NFTA_SET_DESC_SIZE).Number()),
		}
		if set.Flags&unix.NFT_SET_ANONYMOUS == 0 {
			sets = append(sets, set)
		}
	}
	return sets, nil
}
