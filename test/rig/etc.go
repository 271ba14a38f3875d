package rig

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// HideInEtc takes one of the real machine's entries out of the host's /etc,
// until it reboots. What the test then puts under that name is the host's own.
func (h *Host) HideInEtc(name string) {
	h.t.Helper()
	h.OwnEtc()
	h.MustDo(func() error {
		for _, view := range []string{"/etc/", "/run/etc/"} {
			_ = unix.Unmount(view+name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // if it is still mounted, Remove fails
		}
		if err := os.Remove("/etc/" + name); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	})
}
