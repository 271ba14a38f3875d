// Package files reads the policy files, and says what they mean for a workload.
package files

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Dir holds the policy files.
const Dir = "/etc/gangway/policy.d"

const maxSize = 1 << 20

// Source is one file as it was read.
type Source struct {
	Path string
	Data []byte
	// Err says why it could not be read.
	Err error
}

// VariablePrefix starts the Path of a file that is an item of a Nomad Variable.
const VariablePrefix = "variable:"

// IsVariable reports whether path is that of an item of a Nomad Variable.
func IsVariable(path string) bool { return strings.HasPrefix(path, VariablePrefix) }

// IsPolicyFile reports whether a file of this name in Dir is read. Editors and
// Kubernetes' volumes keep their own files under names that start with a dot.
func IsPolicyFile(name string) bool {
	return !strings.HasPrefix(name, ".") && strings.EqualFold(filepath.Ext(name), ".json")
}

// Read returns the policy files in dir, by name. A folder that does not exist
// has none. One that cannot be read is a source with an error, as is a link to
// nowhere, so that policy never vanishes by accident.
func Read(dir string) []Source {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) && !leadsNowhere(dir) {
		return nil
	}
	if err != nil {
		return []Source{{Path: dir, Err: err}}
	}
	var sources []Source
	for _, entry := range entries {
		if IsPolicyFile(entry.Name()) {
			path := filepath.Join(dir, entry.Name())
			data, err := readFile(path)
			sources = append(sources, Source{path, data, err})
		}
	}
	return sources
}

// leadsNowhere reports whether a folder, or the one above it, is a link to nothing.
func leadsNowhere(dir string) bool {
	for _, path := range []string{dir, filepath.Dir(dir)} {
		if _, err := os.Readlink(path); err == nil {
			_, err = os.Stat(path)
			return err != nil
		}
	}
	return false
}

func readFile(path string) ([]byte, error) {
	// Without O_NONBLOCK, a named pipe would hold up every ADD.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	data := make([]byte, min(info.Size(), maxSize+1))
	_, err = io.ReadFull(file, data)
	return data, err
}

// Digest changes whenever sources do. It is empty for none.
func Digest(sources []Source) string {
	if len(sources) == 0 {
		return ""
	}
	hash := sha256.New()
	for _, s := range sources {
		fmt.Fprintf(hash, "%s\x00%d %v\x00", s.Path, len(s.Data), s.Err)
		hash.Write(s.Data)
	}
	return fmt.Sprintf("%.12x", hash.Sum(nil))
}
