package install

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const leases = `"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`

func listOf(plugins string) string {
	return `{"cniVersion": "1.0.0", "name": "net", "plugins": [` + plugins + `]}`
}

func TestCheckDropIn(t *testing.T) {
	for _, tc := range []struct{ name, text, refused string }{
		{"chain", listOf(`{"type": "bridge", "vlan": 0, "own": 1, ` + leases + `}, {"type": "firewall"}, {"type": "portmap"}`), ""},
		{"vlan", listOf(`{"type": "bridge", "vlan": 7, ` + leases + `}`), "plugins[0].vlan"},
		{"conditions", listOf(`{"type": "ptp", ` + leases + `}, {"type": "portmap", "conditionsV4": ["-s", "10.0.0.1"]}`), "plugins[1].conditionsV4"},
		{"single plugin", `{"name": "net", "type": "bridge", "vlanTrunk": [{"id": 7}], ` + leases + `}`, "vlanTrunk"},
		{"another plugin's key", listOf(`{"type": "ovs", "vlan": 7, ` + leases + `}`), ""},
		{"calico", listOf(`{"type": "calico", "ipam": {"type": "host-local", "subnet": "usePodCidr"}}`), ""},
		{"flannel", listOf(`{"type": "flannel", "delegate": {"hairpinMode": true}}`), ""},
		{"flannel with a vlan", listOf(`{"type": "flannel", "delegate": {"vlan": 7}}`), "plugins[0].delegate.vlan"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := newHost(t, tree{"a.conflist": tc.text}).bin
			found, err := HostConflists([]string{dir}, nil)
			must(t, err)
			err = found[0].CheckDropIn()
			if want := dir + "/a.conflist: " + tc.refused; (err != nil) != (tc.refused != "") || err != nil && !strings.HasPrefix(err.Error(), want) {
				t.Errorf("got %v, want a refusal of %q", err, tc.refused)
			}
		})
	}
}

func TestDropInTakesConflistsInUse(t *testing.T) {
	const dir = "../../../../shared/conflists"
	if _, err := os.Stat(dir); err != nil {
		t.Skip("the sample conflists are not beside this checkout")
	}
	found, err := HostConflists([]string{dir}, nil)
	if err != nil || len(found) == 0 {
		t.Fatalf("read %d files: %v", len(found), err)
	}
	for _, c := range found {
		if err := c.CheckDropIn(); err != nil {
			t.Error(err)
		}
	}
}

func TestHostConflistsReadsWhatRuntimesRead(t *testing.T) {
	dir := newHost(t, tree{"a.conflist": listOf(""), "b.conf": "{}", "c.json": "{", "d.conflist.bak": "{"}).bin
	found, err := HostConflists([]string{dir}, nil)
	if len(found) != 2 || err == nil || !strings.Contains(err.Error(), "c.json") || strings.Contains(err.Error(), ".bak") {
		t.Errorf("read %d files: %v", len(found), err)
	}
	if _, err := HostConflists([]string{dir}, &Conflist{path: "new/c.json"}); err != nil {
		t.Errorf("a file that is to be replaced counts: %v", err)
	}
	if _, err := HostConflists([]string{dir + "x"}, nil); err == nil {
		t.Error("a folder that is not there passes")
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
	found, err := HostConflists([]string{dir}, nil)
	must(t, err)
	// This machine may run Nomad.
	got := slices.DeleteFunc(LeaseDirs(found), func(dir LeaseDir) bool { return dir == nomadBridge })
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
