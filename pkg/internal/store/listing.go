package store

import (
	"errors"
	"hash/fnv"
	"io/fs"
	"os"
)

// Listing is the names in a folder. Its holder adds and deletes the names that it
// writes and removes, and never lists the folder again, so nobody else's change
// can pass for its own.
type Listing map[string]bool

// List reads a folder, which may be missing. entry returns the name to keep for
// a file, if any.
func List(dir string, entry func(file string) (string, bool)) (Listing, error) {
	folder, err := os.Open(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return Listing{}, nil
	} else if err != nil {
		return nil, err
	}
	defer folder.Close()
	files, err := folder.Readdirnames(0)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listing := make(Listing, len(files))
	for _, file := range files {
		if name, ok := entry(file); ok {
			listing[name] = true
		}
	}
	return listing, nil
}

// Digest returns a number that changes when a name comes or goes.
func (l Listing) Digest() int64 {
	var sum uint64
	hash := fnv.New64a()
	for name := range l {
		hash.Reset()
		_, _ = hash.Write([]byte(name))
		// FNV's last step is linear, so that in a plain sum .2 and .5 could equal .3 and .4.
		h := hash.Sum64()
		sum += (h ^ h>>32) * (h | 1)
	}
	return int64(sum)
}
