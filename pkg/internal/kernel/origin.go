package kernel

import (
	"bytes"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Origin is one network namespace during one boot: what gangway calls a host.
type Origin struct {
	Boot  string `json:"boot"`
	Netns uint64 `json:"netns"`
}

// Here returns the origin of a socket.
func Here(socket int) (Origin, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return Origin{}, fmt.Errorf("read the boot ID: %w", err)
	}
	// The kernel never reuses a cookie. Before Linux 5.14 the inode must do.
	netns, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		var stat unix.Stat_t
		if err := unix.Stat("/proc/thread-self/ns/net", &stat); err != nil {
			return Origin{}, fmt.Errorf("identify the host's network namespace: %w", err)
		}
		netns = stat.Ino
	}
	return Origin{Boot: string(bytes.TrimSpace(boot)), Netns: netns}, nil
}
