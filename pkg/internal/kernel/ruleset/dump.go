package ruleset

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// Rules returns a chain's rules in order, and none if there is no such chain.
//
// A commit to any table interrupts a dump, so on a busy host that of a long chain
// is never whole. But each rule names the one before it. That shows whether any
// was skipped, and the next dump fills the gap.
func (r Reader) Rules(t Table, chain string) ([]Rule, error) {
	seen := ruleLinks{}
	rules, err := nlquery.Whole(func() ([]Rule, error) {
		var last uint64
		err := r.Stream(Message(unix.NFT_MSG_GETRULE), t.Request().PutText(unix.NFTA_RULE_CHAIN, chain), func(reply []byte) {
			attrs := nlquery.NetfilterAttrs(bytes.Clone(reply))
			rule := parseRule(attrs)
			seen[rule.Handle], last = linkedRule{rule, attrs.Get(unix.NFTA_RULE_POSITION).Number()}, rule.Handle
		})
		if errors.Is(err, nlquery.ErrEndInterrupted) || err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
			return nil, err
		}
		return seen.upTo(last)
	})
	if err != nil {
		return nil, fmt.Errorf("read chain %s of table %s: %w", chain, t, err)
	}
	return rules, nil
}

// ruleLinks holds rules by their handles.
type ruleLinks map[uint64]linkedRule

type linkedRule struct {
	Rule
	// previous is the handle of the rule before, or 0 for the first.
	previous uint64
}

// upTo returns the rules from the first to last, or nl.ErrDumpInterrupted if one is missing.
func (links ruleLinks) upTo(last uint64) ([]Rule, error) {
	rules := make([]Rule, 0, len(links))
	for handle := last; handle != 0; handle = links[handle].previous {
		link, ok := links[handle]
		if !ok || len(rules) == len(links) { // a table that is made anew reuses handles, so they can loop
			return nil, nl.ErrDumpInterrupted
		}
		rules = append(rules, link.Rule)
	}
	slices.Reverse(rules)
	return rules, nil
}

// Uses counts a chain's rules and the jumps to it, without reading any of them.
func (r Reader) Uses(t Table, chain string) (int, error) {
	reply, err := r.Get(Message(unix.NFT_MSG_GETCHAIN), t.Request().PutText(unix.NFTA_CHAIN_NAME, chain))
	if err != nil {
		return 0, fmt.Errorf("read chain %s of table %s: %w", chain, t, err)
	}
	return int(nlquery.NetfilterAttrs(reply).Get(unix.NFTA_CHAIN_USE).Number()), nil
}
