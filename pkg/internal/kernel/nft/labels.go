package nft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// A table may label the flows that it has allowed, and have a chain that accepts
// them by that label alone: see Chain.Trusts. A change to such a table takes three steps.
//
//  1. The transaction that makes the change also empties that chain. From then on,
//     every packet meets the new rules.
//  2. The label is taken off every flow.
//  3. A second transaction fills the chain again.
//
// The first step alone cuts what is forbidden. The second walks all of conntrack's
// table, so a writer may stop after the first, and let many changes share one walk.
// The empty chain is a difference, and whoever mends it takes all three steps.

const (
	conntrackUpdate = unix.NFNL_SUBSYS_CTNETLINK << 8
	conntrackGet    = unix.NFNL_SUBSYS_CTNETLINK<<8 | nl.IPCTNL_MSG_CT_GET
)

// onlyAdds reports whether p leaves as they are the rules, chains and elements
// by which a flow may have been allowed.
func (p *patch) onlyAdds() bool {
	added := map[string]bool{}
	for _, chain := range p.addChains {
		added[chain.Name] = chain.Trusts == nil
	}
	return !p.wake && len(p.deleteSets)+len(p.deleteChains)+len(p.flushSets)+len(p.deletions) == 0 &&
		!slices.ContainsFunc(p.edits, func(e edit) bool { return len(e.remove) > 0 }) &&
		!slices.ContainsFunc(p.insertions, func(in insertion) bool { return !added[in.chain.Name] })
}

// distrust has p empty those of chains that trust a label, where p calls for that.
// It returns the patch that fills them again.
func (p *patch) distrust(chains []Chain) *patch {
	refill := &patch{table: p.table}
	if p.onlyAdds() {
		return refill
	}
	p.deletions = slices.DeleteFunc(p.deletions, func(d deletion) bool { return d.chain.Trusts != nil })
	p.insertions = slices.DeleteFunc(p.insertions, func(in insertion) bool { return in.chain.Trusts != nil })
	for _, chain := range chains {
		if chain.Trusts != nil {
			p.flushChains = append(p.flushChains, chain)
			refill.insertions = append(refill.insertions, insertion{chain, 0, chain.Rules})
		}
	}
	return refill
}

// trust takes steps 2 and 3.
func (c *Conn) trust(refills []*patch) error {
	var labels []uint8
	for _, p := range refills {
		for _, in := range p.insertions {
			labels = append(labels, in.chain.Trusts...)
		}
	}
	if labels == nil {
		return nil
	}
	if err := c.Unlabel(labels...); err != nil {
		return err
	}
	return c.write(refills)
}

// Unlabel takes step 2 alone, so that each flow's next packet meets the rules.
func (c *Conn) Unlabel(labels ...uint8) error {
	err := c.unlabel(labelBits(labels...))
	if errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("judge open connections again: %w; install the kernel's module nf_conntrack_netlink, and allow it to load", err)
	} else if err != nil {
		return fmt.Errorf("judge open connections again: %w", err)
	}
	return nil
}

// unlabel takes some labels off every flow. Deleting the flows would not do, since
// one would come back with its ends swapped if its server spoke first.
func (c *Conn) unlabel(mask []byte) error {
	var updates []nlquery.Request
	err := c.reader.Stream(conntrackGet, nlquery.NetfilterHeader(unix.AF_UNSPEC), func(reply []byte) {
		flow := nlquery.NetfilterAttrs(reply)
		if !sharesBits(flow.Get(nl.CTA_LABELS), mask) {
			return
		}
		body := nlquery.NetfilterHeader(reply[0]).Nest(nl.CTA_TUPLE_ORIG, flow.Get(nl.CTA_TUPLE_ORIG)).
			Put(nl.CTA_LABELS, make([]byte, len(mask))...).Put(nl.CTA_LABELS_MASK, mask...)
		if zone := flow.Get(nl.CTA_ZONE); zone != nil {
			body = body.Put(nl.CTA_ZONE, zone...)
		}
		updates = append(updates, nlquery.Request{Kind: conntrackUpdate, Flags: unix.NLM_F_ACK, Body: body})
	})
	if err != nil {
		return err
	}
	const atOnce = 32 // their replies fit the socket's buffer
	for some := range slices.Chunk(updates, atOnce) {
		outcomes, err := c.reader.Try(some...)
		ended := func(err error) bool { return errors.Is(err, unix.ENOENT) }
		if err := errors.Join(append(slices.DeleteFunc(outcomes, ended), err)...); err != nil {
			return err
		}
	}
	return nil
}

func sharesBits(a, b []byte) bool {
	for i := range min(len(a), len(b)) {
		if a[i]&b[i] != 0 {
			return true
		}
	}
	return false
}
