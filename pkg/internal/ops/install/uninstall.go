package install

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
)

// Files returns the paths that gangway has installed in dirs or, given none,
// anywhere. The watcher's unit is not among them: RemoveWatcher takes that.
func (l *Ledger) Files(dirs ...string) ([]string, error) {
	paths := slices.DeleteFunc(slices.Sorted(maps.Keys(l.files)), func(path string) bool { return path == unitPath })
	if len(dirs) == 0 {
		return paths, nil
	}
	wanted := map[string]bool{}
	for _, dir := range dirs {
		dir, err := trueName(dir)
		if err != nil {
			return nil, err
		}
		wanted[dir] = true
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !wanted[filepath.Dir(path)] }), nil
}

// Uninstall removes paths, which come from Files, and puts back the files that
// they replaced. One that has changed since is someone else's, and stays. It
// does all it can and reports every error.
func (l *Ledger) Uninstall(paths []string) error {
	var errs []error
	for _, path := range paths {
		if err := l.takeBack(path); err != nil {
			errs = append(errs, err)
			continue
		}
		delete(l.files, path)
	}
	return errors.Join(append(errs, l.save())...)
}

func (l *Ledger) takeBack(path string) error {
	current, err := readFile(path)
	if err != nil {
		return err
	}
	original, err := readFile(l.original(path))
	if err != nil {
		return err
	}
	// Under a reference name, any build of gangway must give way.
	ours := current == nil || current.sum() == l.files[path] || isReferenceName(path) && isGangway(path)
	switch {
	case original != nil && (ours || current.equal(*original)):
		if err := original.write(path); err != nil {
			return err
		}
		l.notef("restored %s", path)
		return atomicfile.RemoveIfPresent(l.original(path))
	case !ours && original != nil:
		l.notef("left %s, which has changed since gangway installed it; the file before that is %s", path, l.original(path))
	case !ours:
		l.notef("left %s, which has changed since gangway installed it", path)
	case current != nil:
		if err := atomicfile.RemoveIfPresent(path); err != nil {
			return err
		}
		l.notef("removed %s", path)
	}
	return nil
}
