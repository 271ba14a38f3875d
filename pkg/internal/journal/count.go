package journal

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A count is the length of a file, to which each event appends a byte. So counting
// and reading need no lock, and the counts last until the next boot.
const countDir = "/run/gangway/counts"

// Event is something that is counted, for gangway metrics.
type Event string

// The events besides a Failed verb.
const (
	Reclaim      Event = "reclaim"
	Repair       Event = "repair"
	FailedRepair Event = "failed-repair"
)

// Failed is the event of a CNI verb that failed.
func Failed(verb string) Event { return Event("failed-" + verb) }

// Count counts one event, unless /run is full or not this process's to write.
func (e Event) Count() {
	_ = os.MkdirAll(countDir, 0o755)
	file, err := os.OpenFile(e.path(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return
	}
	defer file.Close()
	_, _ = file.Write([]byte{0})
	// Only the length matters, so the bytes give their memory back.
	_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, e.Total())
}

// Total returns how often e has been counted in this boot.
func (e Event) Total() int64 {
	var stat unix.Stat_t
	_ = unix.Stat(e.path(), &stat) // with no file, it has not happened
	return stat.Size
}

func (e Event) path() string { return filepath.Join(countDir, string(e)) }
