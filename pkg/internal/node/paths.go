package node

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	entryEvents = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVED_FROM | unix.IN_MOVED_TO
	fileEvents  = unix.IN_CLOSE_WRITE | unix.IN_ATTRIB
	// mostLinks is how many symbolic links the kernel follows in one path.
	mostLinks = 40
)

// paths has each task requested when one of its paths changes, and the loop woken
// to publish its status again when that is deleted.
func (s subscription) paths() error {
	for _, t := range s.tasks {
		if err := s.watchPaths(t.Paths, func() { s.RequestAfter(settle, t.Name) }); err != nil {
			return err
		}
	}
	return s.watchPaths([]string{s.options.Name.LockPath()}, func() { time.AfterFunc(settle, s.wakeUp) })
}

func (s subscription) watchPaths(paths []string, changed func()) error {
	if len(paths) == 0 {
		return nil
	}
	fd, err := newInotify()
	if err != nil {
		return err
	}
	w := &pathWatch{fd: fd, paths: paths}
	err = w.renew()
	s.read(fd, func(events []byte) {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.concerns(events) {
			s.renew(w)
			changed()
		}
	})
	s.Listen(func(event Event) {
		if _, mounted := event.(Mount); !mounted {
			return
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		before := w.names
		if s.renew(w); !maps.Equal(before, w.names) {
			changed()
		}
	})
	return err
}

// renew ends the loop rather than let it miss changes.
func (s subscription) renew(w *pathWatch) {
	if s.ctx.Err() != nil { // the descriptor is closed
		return
	}
	if err := w.renew(); err != nil {
		s.fail(err)
	}
}

// pathWatch watches every name that some paths are resolved through, so that it
// sees a folder or a link replaced anywhere on the way.
type pathWatch struct {
	fd    int
	paths []string

	mu    sync.Mutex
	names map[watchedName]bool
	err   error
}

// watchedName is a name in the folder that has an inotify watch. An empty name is all of them.
type watchedName struct {
	watch int
	name  string
}

// renew watches the way as it is now. Each name is watched before it is read, so no change is lost.
func (w *pathWatch) renew() error {
	before := w.names
	w.names, w.err = map[watchedName]bool{}, nil
	for _, path := range w.paths {
		end := w.follow("/", path)
		if end == "" {
			continue
		}
		entries, _ := os.ReadDir(end) // a file has none
		for _, entry := range entries {
			w.follow(end, entry.Name())
		}
	}
	kept := map[int]bool{}
	for n := range w.names {
		kept[n.watch] = true
	}
	for n := range before {
		if !kept[n.watch] {
			_, _ = unix.InotifyRmWatch(w.fd, uint32(n.watch)) // it may have gone with its file
		}
	}
	return w.err
}

// follow resolves path from dir as the kernel would, and watches what it passes
// and what it finds. It returns the real path, or "" if that leads nowhere.
func (w *pathWatch) follow(dir, path string) string {
	rest := strings.Split(path, "/")
	for links := 0; len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		if name == "" {
			continue
		}
		w.add(dir, name, entryEvents)
		next := filepath.Join(dir, name)
		target, err := os.Readlink(next)
		if errors.Is(err, unix.EINVAL) { // it exists, and is no link
			dir = next
			continue
		}
		if links++; err != nil || links > mostLinks {
			return ""
		}
		if filepath.IsAbs(target) {
			dir = "/"
		}
		rest = append(strings.Split(target, "/"), rest...)
	}
	w.add(dir, "", entryEvents|fileEvents)
	return dir
}

func (w *pathWatch) add(path, name string, events uint32) {
	watch, err := unix.InotifyAddWatch(w.fd, path, events|unix.IN_MASK_ADD)
	if err == nil {
		w.names[watchedName{watch, name}] = true
	} else if errors.Is(err, unix.ENOSPC) {
		w.err = errors.New("cannot watch " + path + "; raise the sysctl fs.inotify.max_user_watches")
	}
}

// concerns reports whether any of inotify's events is about a watched name.
func (w *pathWatch) concerns(events []byte) bool {
	for len(events) > 0 {
		var header unix.InotifyEvent
		size, err := binary.Decode(events, binary.NativeEndian, &header)
		if err != nil || header.Mask&unix.IN_Q_OVERFLOW != 0 {
			return true
		}
		name := string(bytes.TrimRight(events[size:][:header.Len], "\x00"))
		if w.names[watchedName{int(header.Wd), name}] || w.names[watchedName{int(header.Wd), ""}] {
			return true
		}
		events = events[size+int(header.Len):]
	}
	return false
}
