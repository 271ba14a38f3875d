// Package nat keeps gangway's own nftables tables, and the conntrack entries
// that would outlive a change to them. Rules follow from the networks; a
// container adds only elements to the sets that those rules look up.
package nat

import (
	"fmt"
	"hash/fnv"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Inet is the table of the packet path.
var Inet = ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway"}

// ErrChanged says that a write failed because a table, chain, set or element
// vanished or appeared since it was read, as in a flush. Read again, and retry.
var ErrChanged = nft.ErrChanged

// Tables reads and writes gangway's tables. Callers hold the host's lock.
type Tables struct {
	*nft.Conn
	reader ruleset.Reader
}

// New returns Tables that read through reader, and connect to write on first use.
func New(reader ruleset.Reader) *Tables { return &Tables{nft.New(reader), reader} }

// Verify compares the rules, chains and sets of both tables with what the
// networks need. A mend that has to make a table or a set of attachments' elements
// leaves it empty.
func (t *Tables) Verify(networks []*store.Network) ([]drift.Fault, error) {
	faults, err := t.verifyInet(networks)
	if err != nil {
		return nil, err
	}
	more, err := t.verifyBridge(networks)
	return append(faults, more...), err
}

func (t *Tables) verifyInet(networks []*store.Network) ([]drift.Fault, error) {
	have, err := t.reader.Table(Inet)
	if err != nil {
		return nil, err
	}
	old, err := t.hasOldLayout()
	if err != nil {
		return nil, err
	}
	var ports map[Slot]Element
	if old || slices.ContainsFunc(networks, hasConditions) {
		if ports, err = t.list(portMaps()...); err != nil {
			return nil, err
		}
	}
	faults, err := t.Conn.Verify(inetTable(networks, ports))
	if len(faults) == 0 || len(networks) == 0 || !have.Exists {
		return faults, err
	}

	// UDP flows that began while the common rules were broken have gone unnoted.
	if slices.ContainsFunc(faults, func(f drift.Fault) bool { return f.Network == "" && !f.Minor }) {
		write := faults[0].Mend
		mend := sync.OnceValue(func() error {
			if err := write(); err != nil {
				return err
			}
			return t.Resume(networks)
		})
		for i := range faults {
			faults[i].Mend = mend
		}
	}
	if old && !have.Dormant {
		return t.asUpgrade(faults)
	}
	return faults, nil
}

// inetTable describes Inet. ports is what the port maps hold, as far as other
// sets follow from that.
func inetTable(networks []*store.Network, ports map[Slot]Element) nft.Table {
	if len(networks) == 0 {
		return nft.Table{ID: Inet}
	}
	table := nft.Table{
		ID: Inet, Provides: "masquerade and every published port",
		Sets:   append(seenSets(), storedPortMaps(ports)...),
		Chains: inetChains(networks),
	}
	for _, n := range networks {
		table.Sets = slices.Concat(table.Sets, listSets(n), memberSets(n), conditionalSets(n, networks, ports))
		table.Chains = slices.Concat(table.Chains, conditionChains(n), []nft.Chain{settingsChain(n)})
	}
	return table
}

func of(n *store.Network, purpose string, words ...nft.Phrase) nft.Rule {
	return nft.NewRule(purpose, words...).For(n.Name)
}

// nameFor names one of a network's own sets or chains. One name can be on two
// bridges, and be longer than nft allows, so a hash tells them apart.
func nameFor(n config.Network, kind string) string {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(n.Name + "\x00" + n.Bridge)) // a hash never fails
	return fmt.Sprintf("%s_%.24s_%08x", kind, n.Name, hash.Sum32())
}
