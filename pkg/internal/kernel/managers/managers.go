// Package managers keeps NetworkManager and systemd-networkd off gangway's bridges.
//
// Either takes the addresses off a link that it manages: NetworkManager when its
// networking is turned off, and networkd when it starts with a file for Name=*.
// A bridge may have any name, and a pattern would match other people's links, so
// the names are listed in files under /run, which last as long as the bridges.
package managers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

const (
	header = "# Written by gangway, for the links that hold its containers' gateways.\n\n"
	// reloadLimit bounds the wait for a manager. One that misses the call reads
	// the file when it next starts.
	reloadLimit = 2 * time.Second
)

type manager struct {
	name string
	// path and text are formats, for the host's namespace and for the links.
	path, text string
	// prefix stands before each link's name, and separator between them.
	prefix, separator string

	service, object, reload string
	reloadArgs              []any
}

var all = []manager{
	{
		name: "NetworkManager", path: "/run/NetworkManager/conf.d/10-gangway-%d.conf",
		// A file in /etc may replace the first list. A reload does not apply the second to links that exist.
		text:   "[keyfile]\nunmanaged-devices+=%[1]s\n\n[device-gangway-bridges]\nmatch-device=%[1]s\nmanaged=0\n",
		prefix: "interface-name:=", separator: ",",
		service: "org.freedesktop.NetworkManager", object: "/org/freedesktop/NetworkManager", reload: "Reload",
		reloadArgs: []any{uint32(1)}, // its own configuration, and no connections or DNS
	},
	{
		name: "systemd-networkd", path: "/run/systemd/network/10-gangway-%d.network",
		text: "[Match]\nName=%s\n\n[Link]\nUnmanaged=yes\n", separator: " ",
		service: "org.freedesktop.network1", object: "/org/freedesktop/network1", reload: "Manager.Reload",
	},
}

// Verify checks that each manager is told to leave exactly those links alone.
// Its faults are minor, since most hosts never provoke either. Call Reload after their mends.
func Verify(origin kernel.Origin, links []string) []drift.Fault {
	links = slices.Compact(slices.Sorted(slices.Values(links)))
	var faults []drift.Fault
	for _, m := range all {
		path, want := fmt.Sprintf(m.path, origin.Netns), m.file(links)
		if have, _ := os.ReadFile(path); string(have) == want {
			continue
		}
		text := fmt.Sprintf("%s does not keep %s off %s", path, m.name, strings.Join(links, ", "))
		if len(links) == 0 {
			text = path + " names links that are no longer gangway's"
		}
		fault := drift.Fault{Piece: drift.Link, Minor: true, Text: text + ", and cannot be written"}
		if writable(filepath.Dir(path)) {
			fault.Text, fault.Done, fault.Mend = text, "updated "+path, func() error { return write(path, want) }
		}
		faults = append(faults, fault)
	}
	return faults
}

// writable reports whether a folder can be written in, or made.
func writable(folder string) bool {
	err := unix.Access(folder, unix.W_OK)
	return err == nil || errors.Is(err, unix.ENOENT) && writable(filepath.Dir(folder))
}

// file is empty for no links, since an empty match would mean every link.
func (m manager) file(links []string) string {
	if len(links) == 0 {
		return ""
	}
	return header + fmt.Sprintf(m.text, m.prefix+strings.Join(links, m.separator+m.prefix))
}

func write(path, text string) error {
	if text == "" {
		return atomicfile.RemoveIfPresent(path)
	}
	return atomicfile.File{Data: []byte(text), Mode: 0o644}.Write(path)
}

// Reload has the managers that run read their files. It may wait for D-Bus, so no
// lock of the host's may be held.
func Reload() {
	ctx, cancel := context.WithTimeout(context.Background(), reloadLimit)
	defer cancel()
	bus, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return
	}
	defer bus.Close()
	var calls sync.WaitGroup
	for _, m := range all {
		// This fails where the manager is not running, which is no fault.
		calls.Go(func() {
			bus.Object(m.service, dbus.ObjectPath(m.object)).CallWithContext(ctx, m.service+"."+m.reload, dbus.FlagNoAutoStart, m.reloadArgs...)
		})
	}
	calls.Wait()
}
