// Package drift describes how the host differs from what gangway has promised.
// Every part of gangway verifies by returning faults, so that CHECK, doctor,
// repair and ADD share one comparison: the first two report, the others mend.
package drift

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// Piece is the kind of thing that is missing or wrong.
type Piece string

// The pieces.
const (
	Record   Piece = "record"
	Lease    Piece = "lease"
	Sandbox  Piece = "sandbox"
	Link     Piece = "link"
	Address  Piece = "address"
	Route    Piece = "route"
	Sysctl   Piece = "sysctl"
	NAT      Piece = "nat"
	Port     Piece = "port"
	Firewall Piece = "firewall"
	Policy   Piece = "policy"
)

// Fault is one difference.
type Fault struct {
	Piece Piece
	// Place tells apart the firewalls of one host, such as iptables-nft and firewalld.
	Place string
	// Network is empty where the fault concerns every network.
	Network string
	// Attachment is the name of the only one that the fault concerns, if there is such a one.
	Attachment string
	// Address is set where the fault concerns only the container that has it.
	Address netip.Addr
	// Text says what is wrong, in one line.
	Text string
	// Done says what the mend does, in the past tense. Faults that have one cure have the same.
	Done string
	// Flushed says that a whole table was missing, so that the other faults in the rules follow from it.
	Flushed bool
	// Minor faults cut no container off, so they never fail CHECK.
	Minor bool
	// Added says that another program has added something, which the mend removes.
	Added bool
	// Mend is nil where gangway cannot put it right. Faults that have one cure
	// share a function that acts once.
	Mend func() error
}

// Mend mends each fault in order, going on after a failure. It returns the
// faults that it mended, and an error for every other that is not minor.
func Mend(faults []Fault) ([]Fault, error) {
	var mended []Fault
	var errs []error
	var last error
	for _, f := range faults {
		if f.Mend == nil {
			if !f.Minor {
				errs = append(errs, errors.New(f.Text))
			}
			continue
		}
		switch err := f.Mend(); {
		case err == nil:
			mended = append(mended, f)
		case !errors.Is(err, last): // a shared cure fails once
			last = err
			errs = append(errs, fmt.Errorf("%s: %w", f.Text, err))
		}
	}
	return mended, errors.Join(errs...)
}

// Actions says what the mends of some faults did, each thing once. Whatever follows
// from a flush is one line.
func Actions(mended []Fault) (actions []string) {
	flushed := slices.ContainsFunc(mended, func(f Fault) bool { return f.Flushed })
	said, containers := map[string]bool{}, map[string]bool{}
	for _, f := range mended {
		action := cmp.Or(f.Done, f.Text)
		switch {
		case flushed && slices.Contains([]Piece{NAT, Port, Policy, Firewall}, f.Piece):
			containers[f.Attachment] = true
		case !said[action]:
			said[action], actions = true, append(actions, action)
		}
	}
	if !flushed {
		return actions
	}
	summary := "restored gangway's rules after a flush"
	if delete(containers, ""); len(containers) == 1 {
		summary += ", for 1 container"
	} else if len(containers) > 1 {
		summary += fmt.Sprintf(", for %d containers", len(containers))
	}
	return append([]string{summary}, actions...)
}
