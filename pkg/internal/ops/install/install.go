package install

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// referenceNames are the plugins that gangway can stand in for. bridge comes
// last: it is the one that makes records, and gangway's other names must be in
// place to add to them.
var referenceNames = []config.Role{
	config.RoleLoopback, config.RoleHostLocal, config.RolePortmap, config.RoleFirewall, config.RoleBridge,
}

// buildMark is in the build information of every release of gangway. Reading
// it through debug/buildinfo would link five object file formats.
const buildMark = "path\tgithub.com/gangway-cni/gangway/"

// isGangway reports whether path is, or links to, some build of gangway.
func isGangway(path string) bool {
	data, err := os.ReadFile(path)
	return err == nil && bytes.HasPrefix(data, []byte("\x7fELF")) && bytes.Contains(data, []byte(buildMark))
}

// HasDropIn reports whether gangway stands in for firewall and portmap in a
// folder that the ledger in dir knows. It needs no privilege.
func HasDropIn(dir string) bool {
	for path := range peek(dir).files {
		folder, name := filepath.Split(path)
		if name == string(config.RolePortmap) && isGangway(path) && isGangway(folder+string(config.RoleFirewall)) {
			return true
		}
	}
	return false
}

// Plugins installs binary in dir as gangway, as loopback where there is none,
// and under each reference name that is gangway already. With dropIn it takes
// all the reference names. Each is a copy: another installer's cp would write
// through a link and replace gangway.
func (l *Ledger) Plugins(binary []byte, dir string, dropIn bool) error {
	dir, err := makeDir(dir)
	if err != nil {
		return err
	}
	plugin := file{binary, 0o755}
	if err := l.put(filepath.Join(dir, string(config.RoleGangway)), plugin); err != nil {
		return err
	}
	for _, name := range referenceNames {
		path := filepath.Join(dir, string(name))
		_, err := os.Stat(path)
		if dropIn || isGangway(path) || name == config.RoleLoopback && errors.Is(err, fs.ErrNotExist) {
			if err := l.put(path, plugin); err != nil {
				return err
			}
		} else if _, was := l.files[path]; was && name != config.RoleLoopback {
			l.notef("left %s, which is no longer gangway; --drop-in takes it again", path)
		}
	}
	return nil
}

// Conflist installs c in dir, under the name that it has.
func (l *Ledger) Conflist(c *validate.File, dir string) error {
	dir, err := makeDir(dir)
	if err != nil {
		return err
	}
	return l.put(filepath.Join(dir, filepath.Base(c.Path)), file{c.Data, 0o644})
}

// makeDir makes dir and returns its true name.
func makeDir(dir string) (string, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	return trueName(dir)
}

// trueName returns the one name that the ledger knows dir by.
func trueName(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(dir)
}

// put installs f at path. The original is kept and the ledger written before
// the file changes, so that an interruption loses nothing.
func (l *Ledger) put(path string, f file) error {
	old, err := readFile(path)
	if err != nil {
		return err
	}
	same := old != nil && old.equal(f)
	// A file that is already right may be a package's, and does not become
	// gangway's to remove. No package has gangway under a reference name.
	if same && !isReferenceName(path) {
		l.notef("%s is up to date", path)
		return nil
	}
	kept := ""
	if old != nil && old.sum() != l.files[path] && !isGangway(path) {
		if err := l.keep(path, *old); err != nil {
			return fmt.Errorf("keep the original of %s: %w", path, err)
		}
		kept = "; the original is kept as " + l.original(path)
	}
	l.files[path] = f.sum()
	if err := l.save(); err != nil {
		return err
	}
	if same {
		l.notef("%s is up to date", path)
		return nil
	}
	if err := f.write(path); err != nil {
		return err
	}
	l.notef("installed %s%s", path, kept)
	return nil
}

// keep stores old as the original of path. An earlier original is set aside
// under its checksum.
func (l *Ledger) keep(path string, old file) error {
	kept := l.original(path)
	earlier, err := readFile(kept)
	if err != nil {
		return err
	}
	if earlier != nil && !earlier.equal(old) {
		if err := os.Rename(kept, kept+"."+earlier.sum()[:12]); err != nil {
			return err
		}
	}
	return old.write(kept)
}

func isReferenceName(path string) bool {
	return slices.Contains(referenceNames, config.Role(filepath.Base(path)))
}
