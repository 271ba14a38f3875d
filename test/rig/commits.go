package rig

import (
	"errors"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// KeepCommitting acts as a program that commits to nftables every 30 ms, until the
// test ends. It works at the head of a long chain in iptables-nft's IPv4 filter
// table. By turns it deletes a rule and inserts one, which moves all the others.
func (h *Host) KeepCommitting(chain string) {
	h.t.Helper()
	var conn *nftables.Conn
	var rules []*nftables.Rule
	table := &nftables.Table{Family: nftables.TableFamilyIPv4, Name: "filter"}
	h.MustDo(func() (err error) {
		if conn, err = nftables.New(nftables.AsLasting()); err == nil {
			rules, err = conn.GetRules(table, &nftables.Chain{Name: chain})
		}
		return err
	})
	commit := func() error {
		time.Sleep(30 * time.Millisecond)
		return conn.Flush()
	}
	done := make(chan error)
	go func() {
		var err error
		for _, old := range rules {
			if err != nil || h.t.Context().Err() != nil {
				break
			}
			err = errors.Join(conn.DelRule(old), commit())
			conn.InsertRule(&nftables.Rule{Table: table, Chain: old.Chain, Exprs: []expr.Any{&expr.Counter{}}})
			err = errors.Join(err, commit())
		}
		done <- errors.Join(err, conn.CloseLasting())
	}()
	h.t.Cleanup(func() {
		if err := <-done; err != nil {
			h.t.Errorf("the other program's commits failed: %v", err)
		}
	})
}
