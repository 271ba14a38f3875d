// Package atomicfile replaces a file that a runtime may be running or reading.
package atomicfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// File is a regular file or a symbolic link, held in memory.
type File struct {
	// Data is a link's target, or else the contents.
	Data []byte
	Mode fs.FileMode
	// Owner is nil for a file of the caller's own.
	Owner *Owner
}

// Owner is a file's user and group.
type Owner struct{ UID, GID int }

// Write replaces path in one step, so that a runtime gets either the old file
// or the new one. The new file starts in the same folder, because containerd
// does not notice one moved in from another, under a name that no runtime
// loads. The next Write clears away what an interrupted one left.
func (f File) Write(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	temp := filepath.Join(dir, "."+filepath.Base(path)+".tmp")
	if err := RemoveIfPresent(temp); err != nil {
		return err
	}
	err := f.create(temp)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", path, err), RemoveIfPresent(temp))
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func (f File) create(path string) error {
	if f.Mode.Type() == fs.ModeSymlink {
		return os.Symlink(string(f.Data), path)
	}
	// Nomad runs every executable in the folder, so the mode is set last.
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = out.Write(f.Data); err == nil && f.Owner != nil {
		err = out.Chown(f.Owner.UID, f.Owner.GID)
	}
	if err := errors.Join(err, out.Sync(), out.Close()); err != nil {
		return err
	}
	return os.Chmod(path, f.Mode)
}

// RemoveIfPresent is os.Remove, for a file that may not be there.
func RemoveIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
