package inventory

import (
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// nftables counts its commits, iptables-nft's included. While all since the last
// verification are gangway's own, the rules are still right and need no reading.

// Mark is a moment in the history of the host's rules.
type Mark struct {
	generation uint32
	// commits is how many this process had made by then.
	commits uint32
	// legacy is a digest of the legacy tables, which the generation does not cover.
	legacy string
}

// MarkRules returns the present moment. Take it before reading the rules.
func (tx *Tx) MarkRules() (Mark, error) {
	generation, err := tx.Ruleset.Generation()
	return Mark{generation, tx.Tables.Commits, iptables.LegacyDigest()}, err
}

func (m Mark) plus(commits uint32) uint32 { return m.generation + commits - m.commits }

// expectedGeneration is the generation if nobody else has committed since the
// rules were last right. It is 0 if they never were.
func (tx *Tx) expectedGeneration() uint32 {
	if tx.rules.generation == 0 {
		return 0
	}
	return tx.rules.plus(tx.Tables.Commits)
}

// ChangedSince reports whether anyone else has committed to nftables since m.
func (tx *Tx) ChangedSince(m Mark) bool {
	now, err := tx.Ruleset.Generation()
	return err != nil || now != m.plus(tx.Tables.Commits)
}

// Disturbed is ChangedSince for the moment when the rules were last right.
func (tx *Tx) Disturbed() bool { return tx.ChangedSince(tx.rules) }

// RulesTrusted reports whether, as of now, only gangway has changed the rules
// since this release found them right.
func (tx *Tx) RulesTrusted(now Mark) bool {
	return now.generation == tx.expectedGeneration() && now.legacy == tx.rules.legacy && tx.Plan.Writer == version.Version
}

// TrustRules notes that gangway's tables were found or made right after m. The
// host's firewalls, which are read outside the lock, are then due for their look.
func (tx *Tx) TrustRules(m Mark) {
	tx.rules = m
	tx.Plan.Legacy, tx.Plan.Writer = m.legacy, version.Version
	tx.MarkFirewallsDue()
}

// MarkFirewallsDue asks for a look at the host's firewalls, once the lock is let go.
func (tx *Tx) MarkFirewallsDue() { tx.Plan.FirewallsDue = time.Now().UnixNano() }

// TrustFirewalls notes that the host's firewalls agree with an earlier plan,
// unless they have come due again since.
func (tx *Tx) TrustFirewalls(earlier *store.Plan) {
	if tx.Plan.FirewallsDue == earlier.FirewallsDue {
		tx.Plan.FirewallsDue = 0
	}
}

// NewTable returns the handle of gangway's table if that is not the one that
// gangway filled, as after a saved ruleset was loaded. Otherwise it returns 0.
func (tx *Tx) NewTable() (uint64, error) {
	table, err := tx.Ruleset.Table(nat.Inet)
	if err != nil || !table.Exists || table.Handle == tx.Plan.TableHandle {
		return 0, err
	}
	return table.Handle, nil
}

// TrustTable notes that the table with a handle has its elements.
func (tx *Tx) TrustTable(handle uint64) { tx.Plan.TableHandle = handle }
