package inventory

import (
	"errors"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// nftables counts its commits, iptables-nft's included. Within a transaction, a stamp's
// Generation leaves out this process's own, so that only other programs' change it.

// openStamp notes what makes the stamp stale and costs nothing to see.
func (tx *Tx) openStamp() {
	stamp := &tx.Plan.Stamp
	stamp.Generation -= tx.Tables.Commits
	now := *stamp
	now.Release, now.Records = version.Version, tx.names.Digest()
	stamp.Stale = stamp.Due(now) == store.Everything
}

// closedStamp returns the stamp as this transaction's own changes leave it. It does
// not look again, so a change by anyone else shows in the next transaction.
func (tx *Tx) closedStamp() store.Stamp {
	tx.followChecksum()
	stamp := tx.Plan.Stamp
	stamp.Generation += tx.Tables.Commits
	stamp.Records = tx.names.Digest()
	for dir, leases := range tx.leases {
		if _, suffice := stamp.Leases[dir]; suffice {
			stamp.Leases[dir] = leases.Digest()
		}
	}
	return stamp
}

func (tx *Tx) followChecksum() {
	if written := tx.Tables.Written(model.PolicyTables...); tx.Plan.Stamp.Policies != 0 {
		tx.Plan.Stamp.Policies += written
	}
}

// PolicyChecksum returns the checksum of the policies' tables, or zero if they could not be
// read in one piece. It reports whether the stamp has the same.
func (tx *Tx) PolicyChecksum() (sum uint64, unchanged bool) {
	tx.followChecksum()
	sum, err := tx.Tables.Checksum(model.PolicyTables...)
	return sum, err == nil && sum == tx.Plan.Stamp.Policies
}

// Stale reports whether a full diff is known to be due, without reading the host.
func (tx *Tx) Stale() bool { return tx.Plan.Stamp.Stale }

// Now returns the stamp that the host has, for Due and Expects. Take it before a diff.
func (tx *Tx) Now() (store.Stamp, error) {
	now := tx.Plan.Stamp
	s, f, err := tx.State()
	if err != nil {
		return now, err
	}
	now.Release, now.Inputs, now.Legacy = version.Version, model.Digest(s, f), iptables.LegacyDigest()
	now.Generation, err = tx.generation()
	return now, err
}

func (tx *Tx) generation() (uint32, error) {
	generation, err := tx.Ruleset.Generation()
	if errors.Is(err, ruleset.ErrNoNftables) && len(tx.Plan.Networks) == 0 {
		return 0, nil // host-local needs none
	}
	return generation - tx.Tables.Commits, err
}

// Disturbed reports whether another program has committed to nftables since the stamp.
func (tx *Tx) Disturbed() bool {
	generation, err := tx.generation()
	return err != nil || generation != tx.Plan.Stamp.Generation
}

// AskForDiff saves the stamp as stale. Call it before a change of the inputs that
// takes more than one attachment's part. What that diff then finds is no damage.
func (tx *Tx) AskForDiff() error {
	tx.Plan.Stamp.Stale, tx.Plan.Stamp.Inputs = true, ""
	return tx.SavePlan()
}

// Stamp notes that gangway's links and tables were found or made right after now
// was taken. The host's firewalls, which are read outside the lock, are then due.
func (tx *Tx) Stamp(now store.Stamp) {
	stamp := &tx.Plan.Stamp
	if stamp.Expects(now) { // no digest equals this, so what the firewalls lack is no damage either
		stamp.Firewalls = "changed"
	}
	stamp.Release, stamp.Inputs, stamp.Generation, stamp.Legacy = now.Release, now.Inputs, now.Generation, now.Legacy
	tx.AskForFirewalls()
}

// AskForFirewalls asks for a diff of the host's firewalls, once the lock is let go.
func (tx *Tx) AskForFirewalls() { tx.Plan.Stamp.FirewallsDue = time.Now().UnixNano() }

// NewTable returns the handle of gangway's table if that is not the one that
// gangway filled, as after a saved ruleset was loaded. Otherwise it returns 0.
func (tx *Tx) NewTable() (uint64, error) {
	table, err := tx.Ruleset.Table(nat.Inet)
	if err != nil || !table.Exists || table.Handle == tx.Plan.Stamp.Table {
		return 0, err
	}
	return table.Handle, nil
}
