package install

import "path/filepath"

// AcceptEdit takes a conflist that gangway installed, and that another program has
// since added to, as still gangway's. It is then replaced and removed like any other.
func (l *Ledger) AcceptEdit(dir, name string) error {
	dir, err := makeDir(dir)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, name)
	edited, err := readFile(path)
	if _, installed := l.files[path]; !installed || edited == nil {
		return err
	}
	l.files[path] = edited.sum()
	return l.save()
}
