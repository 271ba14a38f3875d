package nlquery

import (
	"errors"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// restartLimit is how long a dump is started over.
const restartLimit = 5 * time.Second

var (
	errNoReply    = cnierr.New(types.ErrTryAgainLater, "the kernel sent no netlink reply within %v, as when it is short of memory; try again", Timeout)
	errNeverWhole = cnierr.New(types.ErrTryAgainLater, "other programs' changes interrupted every listing for %v; try again", restartLimit)
)

// Whole repeats a dump, of this package or of vishvananda/netlink, until no
// change interrupts it. It never returns part of one, as netlinksafe would.
func Whole[T any](dump func() ([]T, error)) ([]T, error) {
	deadline := time.Now().Add(restartLimit)
	for pause := time.Duration(0); ; pause = min(pause+100*time.Microsecond, 5*time.Millisecond) {
		switch all, err := dump(); {
		case err == nil:
			return all, nil
		case !errors.Is(err, nl.ErrDumpInterrupted):
			return nil, err
		case time.Now().After(deadline):
			return nil, errNeverWhole
		}
		time.Sleep(pause)
	}
}
