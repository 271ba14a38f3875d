package nft

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Counter is "counter".
func Counter() Phrase { return Phrase{&expr.Counter{}} }

// Counted returns the packets that the counters of a chain have seen, and 0 if
// there is no such chain.
func (c *Conn) Counted(table ruleset.Table, chain string) (uint64, error) {
	rules, err := c.reader.Rules(table, chain)
	var packets uint64
	for _, r := range rules {
		for _, word := range r.Exprs.All() {
			if word.Get(unix.NFTA_EXPR_NAME).Text() == "counter" {
				packets += word.Get(unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS).Number()
			}
		}
	}
	return packets, err
}
