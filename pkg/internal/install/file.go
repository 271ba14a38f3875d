package install

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// file is a regular file or a symbolic link, held in memory.
type file struct {
	// data is a link's target, or else the contents.
	data []byte
	mode fs.FileMode
}

// readFile does not follow a link. It returns nil if nothing is at path.
func readFile(path string) (*file, error) {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case info.Mode().IsRegular():
		data, err := os.ReadFile(path)
		return &file{data, info.Mode()}, err
	case info.Mode().Type() == fs.ModeSymlink:
		target, err := os.Readlink(path)
		return &file{[]byte(target), info.Mode()}, err
	default:
		return nil, fmt.Errorf("%s is not a file; move it away", path)
	}
}

func (f file) sum() string {
	sum := sha256.Sum256(f.data)
	return hex.EncodeToString(sum[:])
}

func (f file) equal(other file) bool { return f.mode == other.mode && bytes.Equal(f.data, other.data) }

// write replaces path in one step, so that a runtime runs or reads either the
// old file or the new one. The new file starts in the same folder, because
// containerd does not notice one moved in from another, under a name that no
// runtime loads.
func (f file) write(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	temp := filepath.Join(dir, ".gangway.tmp")
	if err := removeIfPresent(temp); err != nil {
		return err
	}
	err := f.create(temp)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", path, err), removeIfPresent(temp))
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func (f file) create(path string) error {
	if f.mode.Type() == fs.ModeSymlink {
		return os.Symlink(string(f.data), path)
	}
	// Nomad runs every executable in the folder, so the mode is set last.
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = out.Write(f.data)
	if err := errors.Join(err, out.Sync(), out.Close()); err != nil {
		return err
	}
	return os.Chmod(path, f.mode)
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// removeEmptyDirs removes the folders at and below dir that hold no file.
func removeEmptyDirs(dir string) {
	entries, _ := os.ReadDir(dir) // A folder that cannot be read stays.
	for _, entry := range entries {
		if entry.IsDir() {
			removeEmptyDirs(filepath.Join(dir, entry.Name()))
		}
	}
	_ = os.Remove(dir) // Fails, as it should, unless dir is empty.
}
