package install

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
)

// AgentConflist installs a conflist that an agent keeps, so that "gangway uninstall"
// removes it. One that another program has added to is still gangway's, and is not
// kept as an original.
func AgentConflist(dir, name string, data []byte) (err error) {
	if dir, err = makeDir(dir); err != nil {
		return err
	}
	l, err := Open(LedgerDir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	path := filepath.Join(dir, name)
	if err := l.acceptEdit(path); err != nil {
		return err
	}
	if old, _ := os.ReadFile(path); bytes.Equal(old, data) {
		return nil // with whatever mode the other program gave it
	}
	return l.put(path, file{data, 0o644})
}

func (l *Ledger) acceptEdit(path string) error {
	edited, err := readFile(path)
	if _, installed := l.files[path]; !installed || edited == nil {
		return err
	}
	l.files[path] = edited.sum()
	return l.save()
}
