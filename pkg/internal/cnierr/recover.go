package cnierr

import (
	"path"
	"runtime"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// Recover, when deferred, turns a panic into an error in *err. A runtime shows
// one line of an error, and nothing of a stack trace, so that line names the place.
func Recover(err *error) {
	cause := recover()
	if cause == nil {
		return
	}
	var callers [16]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	place, more := frames.Next()
	for more && (strings.HasPrefix(place.Function, "runtime.") || strings.HasPrefix(place.Function, "internal/")) {
		place, more = frames.Next()
	}
	*err = New(types.ErrInternal, "gangway has a bug: %v, in %s (%s:%d); please report this line",
		cause, path.Base(place.Function), path.Base(place.File), place.Line)
}
