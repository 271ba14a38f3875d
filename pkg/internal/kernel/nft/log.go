package nft

import (
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Limit is "limit rate perSecond/second burst burst packets".
func Limit(perSecond uint64, burst uint32) Phrase {
	return Phrase{&expr.Limit{Type: expr.LimitTypePkts, Rate: perSecond, Unit: expr.LimitTimeSecond, Burst: burst}}
}

// Log is "log prefix prefix group group". It writes nothing to the kernel's own log.
func Log(prefix string, group uint16) Phrase {
	return Phrase{&expr.Log{Key: 1<<unix.NFTA_LOG_PREFIX | 1<<unix.NFTA_LOG_GROUP, Data: []byte(prefix), Group: group}}
}

// supported returns want, with its Optional chains empty if the kernel cannot have
// their rules. Asking takes many milliseconds, so rules that it has are the answer.
func (c *Conn) supported(want Table, have contents) Table {
	first := slices.IndexFunc(want.Chains, func(chain Chain) bool { return chain.Optional })
	if first < 0 || have.holds(want.Chains[first]) || c.accepts(want.ID.Family, want.Chains[first].Rules) {
		return want
	}
	want.Chains = slices.Clone(want.Chains)
	for i, chain := range want.Chains {
		if chain.Optional {
			want.Chains[i].Rules = nil
		}
	}
	return want
}

func (have contents) holds(chain Chain) bool {
	return slices.EqualFunc(chain.Rules, have.rules[chain.Name], Rule.Equal)
}

// accepts tries rules in a transaction that it never commits. That loads their modules.
func (c *Conn) accepts(family uint8, rules []Rule) bool {
	table := ruleset.Table{Family: family, Name: "gangway_probe"}
	create := func(kind uint16, body []byte) nlquery.Request {
		return nlquery.Request{Kind: ruleset.Message(kind), Flags: unix.NLM_F_CREATE | unix.NLM_F_ACK, Body: body}
	}
	requests := []nlquery.Request{
		{Kind: unix.NFNL_MSG_BATCH_BEGIN, Body: []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}},
		create(unix.NFT_MSG_NEWTABLE, table.Request()),
		create(unix.NFT_MSG_NEWCHAIN, table.Request().PutText(unix.NFTA_CHAIN_NAME, "rules")),
	}
	for _, r := range rules {
		var words nlquery.Attrs
		for _, word := range r.Words {
			words = words.Nest(unix.NFTA_LIST_ELEM, encode(nil, word))
		}
		requests = append(requests, create(unix.NFT_MSG_NEWRULE, table.Request().PutText(unix.NFTA_RULE_CHAIN, "rules").Nest(unix.NFTA_RULE_EXPRESSIONS, words)))
	}
	outcomes, err := c.reader.Try(requests...)
	return err == nil && !slices.ContainsFunc(outcomes, func(err error) bool { return err != nil })
}
