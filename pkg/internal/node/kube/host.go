package kube

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// EnterNode makes the node's files this process's own, if it is in a container.
// It then has the node's iptables programs, /run/netns, /proc/sys and locks, and
// so sees just what the plugin does. Each of keep is changed to a path that
// still leads to the same file or folder, for this process and its children.
func EnterNode(keep ...*string) error {
	if os.Getpid() == 1 {
		return errors.New("the container cannot see the node's processes; give its pod hostPID: true")
	}
	for _, path := range keep {
		fd, err := unix.Open(*path, unix.O_PATH, 0)
		if err != nil {
			return &os.PathError{Op: "open", Path: *path, Err: err}
		}
		*path = fmt.Sprint("/proc/self/fd/", fd)
	}
	// Unlike a hostPath volume, this shows later mounts whatever their propagation.
	if err := unix.Chroot("/proc/1/root"); err != nil {
		return fmt.Errorf("enter the node's file system: %w; run as root, in a privileged container", err)
	}
	return os.Chdir("/")
}

// installPlugin runs the plugin's own installer, whose memory goes with it.
func (o Options) installPlugin() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	out, err := exec.CommandContext(ctx, o.Plugin, "install", "--no-watcher", "--dir", o.BinDir).CombinedOutput()
	if err != nil {
		return fmt.Errorf("install the plugin in %s: %w: %s", o.BinDir, err, strings.TrimSpace(string(out)))
	}
	for line := range strings.Lines(string(out)) {
		slog.Info(strings.TrimSpace(line))
	}
	return nil
}

// restorePlugin installs the plugin again if the runtime would miss a program.
func (o Options) restorePlugin() error {
	for _, name := range []string{"gangway", "loopback"} {
		if _, err := os.Stat(filepath.Join(o.BinDir, name)); err != nil {
			return o.installPlugin()
		}
	}
	return nil
}
