package nat

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// settingsChain keeps n's settings in the kernel, where they last exactly as long
// as the rules that follow from them. No packet meets it. Its comments spell the
// settings' stored form, with ' for ", and without the lists, which have sets.
func settingsChain(n *store.Network) nft.Chain {
	const perComment = 100
	settings := n.Network
	for _, l := range lists {
		*l.in(&settings) = nil
	}
	settings.Name, settings.Bridge = "", ""
	text, _ := json.Marshal(settings) // it holds nothing that could fail
	chain := nft.Chain{Name: nameFor(n.Network, "settings"), Network: n.Name, Inert: true}
	for piece := range slices.Chunk(text, perComment) {
		chain.Rules = append(chain.Rules, nft.NewRule(string(piece), nft.Continue()))
	}
	return chain
}

// Recall reads n's settings back from the rules and sets that stand in the
// kernel, for when the stored ones are lost. n needs its Name and Bridge. What the
// kernel does not tell stays as it is in n.
func (t *Tables) Recall(n *store.Network) error {
	rules, err := t.reader.Rules(Inet, nameFor(n.Network, "settings"))
	if err != nil {
		return err
	}
	var text strings.Builder
	for _, r := range rules {
		piece, _ := nft.Label(r.Comment)
		text.WriteString(strings.ReplaceAll(piece, "'", `"`))
	}
	var settings config.Network
	if json.Unmarshal([]byte(text.String()), &settings) != nil {
		return t.recallOld(n)
	}
	settings.Name, settings.Bridge = n.Name, n.Bridge
	for _, l := range lists {
		for _, f := range l.families {
			ranges, err := t.Conn.Elements(Inet, f.PrefixSet(l.setName(n, f), nil))
			if err != nil {
				return err
			}
			*l.in(&settings) = append(*l.in(&settings), nft.Prefixes(ranges)...)
		}
	}
	n.Network = settings
	return nil
}
