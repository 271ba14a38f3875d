// Package nat keeps gangway's own nftables tables, and the conntrack entries
// that would outlive a change to them. Rules follow from the networks; a
// container adds only elements to the sets that those rules look up.
package nat

import (
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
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
// networks need. A mend that has to make a table or a set leaves it empty.
func (t *Tables) Verify(networks []*state.Network) ([]drift.Fault, error) {
	faults, err := t.Conn.Verify(inetTable(networks))
	if err != nil {
		return nil, err
	}
	more, err := t.verifyBridge(networks)
	return append(faults, more...), err
}

func inetTable(networks []*state.Network) nft.Table {
	if len(networks) == 0 {
		return nft.Table{ID: Inet}
	}
	return nft.Table{ID: Inet, Sets: inetSets(), Chains: inetChains(networks), Provides: "masquerade and every published port"}
}

func of(n *state.Network, purpose string, words ...nft.Phrase) nft.Rule {
	return nft.NewRule(purpose, words...).For(n.Name)
}
