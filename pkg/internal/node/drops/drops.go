// Package drops turns the packets that policy's rules log into named connections,
// for `gangway drops` and for the daemons' logs.
package drops

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nflog"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// Options say how much to tell, and whom.
type Options struct {
	Limits
	// Drop is told of each connection, and LeftOut of the packets that were over a limit.
	// An error from either ends Run.
	Drop    func(Drop) error
	LeftOut func(packets uint64) error
	// SumUp is the least time between two calls of LeftOut, but for the last.
	SumUp time.Duration
}

// Listener hears what policy refuses. Several can run on one host.
type Listener struct {
	// Silent is policy.ErrNoReports if the rules logged nothing when it started.
	Silent error

	log *nflog.Listener
	// unreported is each table's count of packets over the kernel's limit, as last read.
	unreported [2]uint64
}

// Listen starts to collect packets for Run.
func Listen() (*Listener, error) {
	l := &Listener{}
	_, err := l.overRate()
	if errors.Is(err, policy.ErrNoReports) {
		l.Silent = err
	} else if err != nil {
		return nil, err
	}
	if l.log, err = nflog.Listen(policy.FirstLogGroup, policy.LogGroups); err != nil {
		return nil, cmp.Or(l.Silent, err)
	}
	return l, nil
}

// Close lets another listener take this one's place.
func (l *Listener) Close() { l.log.Close() }

// Run reports until ctx ends. It sleeps while nothing is refused: the kernel leaves
// a packet out only just after it has logged one.
func (l *Listener) Run(ctx context.Context, o Options) error {
	defer context.AfterFunc(ctx, l.Close)()
	b := &budget{Limits: o.Limits}
	// sumUp is when to count what was left out, or zero.
	var sumUp time.Time
	for {
		packets, lost, err := l.log.Receive(sumUp)
		b.leftOut += lost
		switch {
		case ctx.Err() != nil:
			return l.sumUp(b, o)
		case errors.Is(err, os.ErrDeadlineExceeded):
			sumUp, err = time.Time{}, l.sumUp(b, o)
		case err == nil:
			if sumUp.IsZero() {
				sumUp = time.Now().Add(o.SumUp)
			}
			err = tell(packets, b, o)
		}
		if err != nil {
			return err
		}
	}
}

// tell reads the names anew for each batch, since an address may have changed hands.
func tell(packets []nflog.Packet, b *budget, o Options) error {
	var admitted []connection
	var addrs []netip.Addr
	for _, p := range packets {
		if c, ours := connectionOf(p); ours && b.admit(c, time.Now()) {
			admitted, addrs = append(admitted, c), append(addrs, c.client.Addr(), c.server.Addr())
		}
	}
	if admitted == nil {
		return nil
	}
	// An end with no name is still worth showing.
	holders, _ := attach.With(func(h *attach.Host) (attach.Holders, error) { return h.Holders(addrs) })
	for _, c := range admitted {
		if err := o.Drop(c.named(holders)); err != nil {
			return err
		}
	}
	return nil
}

func (l *Listener) sumUp(b *budget, o Options) error {
	packets, _ := l.overRate() // what cannot be read now is counted the next time
	packets, b.leftOut = packets+b.leftOut, 0
	if packets == 0 {
		return nil
	}
	return o.LeftOut(packets)
}

// overRate returns how many packets the kernel has left out since the last call.
func (l *Listener) overRate() (uint64, error) {
	return attach.With(func(h *attach.Host) (packets uint64, errs error) {
		for i, table := range [...]string{policy.FilesTable, overlay.PolicyTable} {
			count, err := policy.TablesCalled(table).Unreported(h.Ruleset())
			if err != nil {
				errs = errors.Join(errs, err)
				continue
			}
			if count < l.unreported[i] { // a flush has reset it
				l.unreported[i] = 0
			}
			packets, l.unreported[i] = packets+count-l.unreported[i], count
		}
		return packets, errs
	})
}
