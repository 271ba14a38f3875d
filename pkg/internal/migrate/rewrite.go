package migrate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// Rewrite replaces the file at path, or the one that it links to, with data in
// one step, and returns the name under which the old one is kept. Runtimes
// pick files by their last extension, so they load neither the backup nor the
// new file before it is whole.
func Rewrite(path string, data []byte) (backup string, err error) {
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", err
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() {
		return "", errors.New("it is not a regular file")
	}
	// containerd does not notice a file moved in from another folder.
	temp, err := os.CreateTemp(filepath.Dir(path), ".gangway-*.tmp")
	if err != nil {
		return "", err
	}
	defer os.Remove(temp.Name())
	_, err = temp.Write(data)
	if owner, ok := info.Sys().(*syscall.Stat_t); ok && os.Geteuid() == 0 {
		err = errors.Join(err, temp.Chown(int(owner.Uid), int(owner.Gid)))
	}
	if err := errors.Join(err, temp.Chmod(info.Mode().Perm()), temp.Sync(), temp.Close()); err != nil {
		return "", err
	}
	if backup, err = keepCopy(path); err != nil {
		return "", err
	}
	if err := os.Rename(temp.Name(), path); err != nil {
		return "", errors.Join(err, os.Remove(backup))
	}
	return backup, nil
}

// keepCopy gives path a second name that no earlier backup has.
func keepCopy(path string) (string, error) {
	backup := path + ".bak"
	for n := 2; ; n++ {
		if err := os.Link(path, backup); !errors.Is(err, fs.ErrExist) {
			return backup, err
		}
		backup = fmt.Sprintf("%s.%d.bak", path, n)
	}
}
