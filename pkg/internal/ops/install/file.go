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

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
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

func (f file) write(path string) error {
	return atomicfile.File{Data: f.data, Mode: f.mode}.Write(path)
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
