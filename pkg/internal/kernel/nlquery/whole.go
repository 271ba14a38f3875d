package nlquery

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// A dump is started over for restartLimit, and at least leastTries times, since
// one long dump can take seconds.
const (
	restartLimit = 5 * time.Second
	leastTries   = 5
)

// ErrEndInterrupted is an nl.ErrDumpInterrupted after which the kernel sent nothing
// more. Entries may then be missing from the end, and not only between two others.
var ErrEndInterrupted = fmt.Errorf("%w, at its end", nl.ErrDumpInterrupted)

var (
	errNoReply    = cnierr.New(types.ErrTryAgainLater, "the kernel sent no netlink reply within %v, as when it is short of memory; try again", Timeout)
	errNeverWhole = cnierr.New(types.ErrTryAgainLater, "other programs' changes interrupted every listing for %v; try again", restartLimit)
)

// Whole repeats a dump, of this package or of vishvananda/netlink, until no
// change interrupts it. It never returns part of one, as netlinksafe would.
func Whole[T any](dump func() ([]T, error)) ([]T, error) {
	deadline := time.Now().Add(restartLimit)
	for tries := 1; ; tries++ {
		switch all, err := dump(); {
		case err == nil:
			return all, nil
		case !errors.Is(err, nl.ErrDumpInterrupted):
			return nil, err
		case tries >= leastTries && time.Now().After(deadline):
			return nil, errNeverWhole
		}
		time.Sleep(min(time.Duration(tries-1)*100*time.Microsecond, 5*time.Millisecond))
	}
}

// Stable is Whole, but also takes an interrupted dump that equals the one before.
// A commit to any nftables table interrupts the dumps of all the others, so on
// a busy host a long dump is never whole.
func Stable[T any](dump func() ([]T, error), equal func(a, b T) bool) ([]T, error) {
	var before *[]T
	return Whole(func() ([]T, error) {
		all, err := dump()
		if errors.Is(err, nl.ErrDumpInterrupted) && before != nil && slices.EqualFunc(*before, all, equal) {
			return all, nil
		}
		before = &all
		return all, err
	})
}
