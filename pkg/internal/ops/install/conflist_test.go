package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func conflist(name, plugin, subnet, keys string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [{"type": %q, "ipam": {"type": "host-local", "subnet": %q}%s}]}`, name, plugin, subnet, keys)
}

func TestDropInErrCoversWhatRuntimesRead(t *testing.T) {
	dir := newHost(t, tree{
		"fine.conflist":    conflist("a", "bridge", "10.1.0.0/24", `, "vlan": 0, "own": 1`),
		"vlan.conflist":    conflist("b", "bridge", "10.2.0.0/24", `, "vlan": 4095`),
		"torn.json":        "{",
		"old.conflist.bak": "{",
	}).bin
	c, err := ReadConflists([]string{dir, dir + "/absent"}, "")
	must(t, err)
	said := fmt.Sprint(c.DropInErr())
	for text, want := range map[string]bool{"vlan.conflist:1:": true, "plugins[0].vlan": true, "torn.json": true, "absent": true, "fine": false, ".bak": false} {
		if strings.Contains(said, text) != want {
			t.Errorf("naming %q is not %t in:\n%s", text, want, said)
		}
	}
}

func TestAnIncomingConflistIsCheckedAgainstThoseThatStay(t *testing.T) {
	dir := newHost(t, tree{"old.conflist": conflist("old", "bridge", "10.1.0.0/24", `, "vlan": 4095`)}).bin
	successor := conflist("new", "gangway", "10.1.0.0/24", "")
	from := newHost(t, tree{"old.conflist": successor, "new.conflist": successor}).bin

	if _, err := ReadConflists([]string{dir}, from+"/new.conflist"); err == nil || !strings.Contains(err.Error(), "overlaps") {
		t.Errorf("beside the old file: %v", err)
	}
	c, err := ReadConflists([]string{dir, dir + "/not made yet"}, from+"/old.conflist")
	must(t, err)
	if err := c.DropInErr(); err != nil || string(c.Incoming.Data) != successor {
		t.Errorf("in place of the old file: %v, %s", err, c.Incoming.Data)
	}
}

func TestLeaseDirs(t *testing.T) {
	data := t.TempDir()
	conf := func(name, plugin string) string {
		return fmt.Sprintf(`{"name": %q, "type": %q, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "dataDir": %q}}`, name, plugin, data)
	}
	dir := newHost(t, tree{"1.conf": conf("a", "bridge"), "2.conf": conf("a", "gangway"), "3.conf": conf("b", "ptp"), "4.conf": conf("unused", "bridge")}).bin
	want := []LeaseDir{{"a", filepath.Join(data, "a")}, {"b", filepath.Join(data, "b")}}
	for _, dir := range want {
		must(t, os.Mkdir(dir.Path, 0o755))
	}
	c, err := ReadConflists([]string{dir}, "")
	must(t, err)
	// This machine may run Nomad.
	got := slices.DeleteFunc(c.LeaseDirs(), func(dir LeaseDir) bool { return dir == nomadBridge })
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
