package migrate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
)

// Rewrite replaces the file at path, or the one that it links to, with data in
// one step, and returns the name under which the old one is kept. Runtimes
// pick files by their last extension, so they do not load the backup.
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
	file := atomicfile.File{Data: data, Mode: info.Mode().Perm()}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && os.Geteuid() == 0 {
		file.Owner = &atomicfile.Owner{UID: int(stat.Uid), GID: int(stat.Gid)}
	}
	if backup, err = keepCopy(path); err != nil {
		return "", err
	}
	if err := file.Write(path); err != nil {
		if now, _ := os.Stat(path); os.SameFile(info, now) {
			err = errors.Join(err, os.Remove(backup))
		}
		return "", err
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
