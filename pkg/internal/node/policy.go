package node

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

const entryEvents = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO | unix.IN_DELETE_SELF | unix.IN_MOVE_SELF

// listenForPolicy watches the policy files. Any event is a reason to read them,
// and only a new digest counts.
func (e *events) listenForPolicy() error {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("inotify", err)
	}
	digest := watchPolicy(fd)
	e.sources = append(e.sources, source{fd, func(c *changes, _ []byte) {
		if now := watchPolicy(fd); now != digest {
			digest, c.everything = now, true
		}
	}})
	return nil
}

// watchPolicy watches whatever exists of the way to the files, and returns their
// digest. The folders above Dir tell when it appears, and a watch on a file
// follows a link to it.
func watchPolicy(fd int) string {
	for _, dir := range []string{filepath.Dir(filepath.Dir(files.Dir)), filepath.Dir(files.Dir), files.Dir} {
		_, _ = unix.InotifyAddWatch(fd, dir, entryEvents)
	}
	entries, _ := os.ReadDir(files.Dir)
	for _, entry := range entries {
		if files.IsPolicyFile(entry.Name()) {
			_, _ = unix.InotifyAddWatch(fd, filepath.Join(files.Dir, entry.Name()), entryEvents|unix.IN_CLOSE_WRITE|unix.IN_ATTRIB)
		}
	}
	return files.Digest(files.Read(files.Dir))
}
