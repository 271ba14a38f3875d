// Package daemon lets other processes see whether the watcher or an agent runs
// on this host, and what it says of itself. A daemon holds a lock for as long as
// it lives, and keeps its status in a file beside that lock.
package daemon

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Name says which daemon it is.
type Name string

// The daemons. Each of them repairs the host.
const (
	Watcher    Name = "watcher"
	Kubernetes Name = "kubernetes-agent"
	Nomad      Name = "nomad-agent"
)

// Dir holds the daemons' locks and status files.
const Dir = store.RunDir + "/daemons"

// LockPath is the file that the daemon holds locked.
func (n Name) LockPath() string   { return Dir + "/" + string(n) + ".lock" }
func (n Name) statusPath() string { return Dir + "/" + string(n) + ".json" }

// Status is what a daemon says of itself.
type Status struct {
	Name    Name      `json:"name"`
	Version string    `json:"version"`
	PID     int       `json:"pid"`
	Started time.Time `json:"started"`
	// Problems say why it is not ready. A daemon with none is ready.
	Problems []string `json:"problems,omitzero"`
	// Warnings are faults that leave it ready, by a name of the daemon's choice.
	Warnings map[string]Warning `json:"warnings,omitzero"`
}

// Starting is the problem of a daemon in which nothing has failed, and something has yet to succeed.
const Starting = "starting"

// LostAPI names the warning of an agent that cannot hear its cluster.
const LostAPI = "api"

// Warning is a fault that only the daemon can see, in the words that doctor prints.
type Warning struct {
	Message string `json:"message"`
	Effect  string `json:"effect"`
	Remedy  string `json:"remedy"`
	// Command is the program and arguments that mend it, if there is one.
	Command []string `json:"command,omitzero"`
	// Minor says that traffic may well be unharmed.
	Minor bool `json:"minor,omitzero"`
}

// Find returns the status of a daemon, or nil if it does not run.
func Find(name Name) (*Status, error) {
	lock, err := os.Open(name.LockPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	holder := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(lock.Fd(), unix.F_OFD_GETLK, &holder); err != nil || holder.Type == unix.F_UNLCK {
		return nil, err
	}
	var status Status
	data, err := os.ReadFile(name.statusPath())
	if err == nil {
		err = json.Unmarshal(data, &status)
	}
	if err != nil {
		return nil, fmt.Errorf("read the status of the %s: %w", name, err)
	}
	return &status, nil
}

// Running returns the status of every daemon that runs.
func Running() (all []Status, errs error) {
	for _, name := range []Name{Watcher, Kubernetes, Nomad} {
		status, err := Find(name)
		if status != nil {
			all = append(all, *status)
		}
		errs = errors.Join(errs, err)
	}
	return all, errs
}

// Publisher is the daemon's side. The zero value has published nothing.
type Publisher struct {
	lock      *os.File
	published []byte
}

// Publish makes status the one that Find returns. It writes only what has
// changed, or has been deleted.
func (p *Publisher) Publish(status Status) error {
	data, err := json.Marshal(status)
	if err != nil {
		return err
	}
	if !p.holds(status.Name) {
		p.Close()
	}
	if bytes.Equal(data, p.published) {
		return nil
	}
	if err := (atomicfile.File{Data: data, Mode: 0o600}).Write(status.Name.statusPath()); err != nil {
		return err
	}
	p.published = data
	if p.lock != nil {
		return nil
	}
	if p.lock, err = os.OpenFile(status.Name.LockPath(), os.O_RDONLY|os.O_CREATE, 0o600); err != nil {
		return err
	}
	// The lock is shared, since an old daemon and its replacement may overlap.
	return unix.FcntlFlock(p.lock.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
}

func (p *Publisher) holds(name Name) bool {
	held, _ := p.lock.Stat() // SameFile is false for a file that is missing
	named, _ := os.Stat(name.LockPath())
	return os.SameFile(held, named)
}

// Close says that the daemon has ended.
func (p *Publisher) Close() {
	p.lock.Close()
	*p = Publisher{}
}
