package cli

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

const referenceConf = `{"cniVersion": "1.0.0", "name": "net", "type": "bridge", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`

func confFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestValidatePrintsPlacesAndSetsTheStatus(t *testing.T) {
	const sound = `{"cniVersion": "1.0.0", "name": "net", "type": "gangway", "ipam": {}}`
	good, bad := confFile(t, "a.conf", sound), confFile(t, "b\x1b.conf", "// x\n"+sound)
	if stdout, _, status := gangway("validate", good); stdout != good+": ok\n" || status != exitFine {
		t.Errorf("status %d, stdout %q", status, stdout)
	}
	if stdout, _, status := gangway("validate", bad); !strings.Contains(stdout, `b\x1b.conf:1:1: error: a comment`) || status != exitFaults {
		t.Errorf("status %d, stdout %q", status, stdout)
	}
	if _, _, status := gangway("validate"); status != exitMisuse {
		t.Errorf("status %d with no file", status)
	}

	stdout, _, status := gangway("validate", "--json", bad)
	var got map[string][]any
	want := map[string][]any{"files": {bad}, "findings": {map[string]any{
		"file": bad, "line": 1.0, "column": 1.0, "severity": "error", "message": "a comment, which runtimes reject; remove it",
	}}}
	if err := json.Unmarshal([]byte(stdout), &got); err != nil || !reflect.DeepEqual(got, want) || status != exitFaults {
		t.Errorf("status %d, stdout %s: %v", status, stdout, err)
	}
}

func TestMigratePrintsOrRewrites(t *testing.T) {
	path := confFile(t, "a.conf", referenceConf)
	holds := func(path, want string) {
		t.Helper()
		if got, err := os.ReadFile(path); string(got) != want {
			t.Errorf("%s holds %q, want %q: %v", path, got, want, err)
		}
	}
	migrated, notes, status := gangway("migrate", path)
	if !json.Valid([]byte(migrated)) || !strings.Contains(notes, `note: kept "bridge"`) || status != exitFine {
		t.Fatalf("status %d, stdout %q, stderr %q", status, migrated, notes)
	}
	holds(path, referenceConf)

	for range 2 {
		if _, stderr, status := gangway("migrate", "-w", path); status != exitFine {
			t.Fatalf("status %d: %s", status, stderr)
		}
	}
	holds(path, migrated)
	holds(path+".bak", referenceConf)
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 2 {
		t.Errorf("the folder holds %v", files)
	}

	withVLAN := strings.Replace(referenceConf, `"ipam"`, `"vlan": 4095, "ipam"`, 1)
	path = confFile(t, "a.conf", withVLAN)
	if stdout, stderr, status := gangway("migrate", "-w", path); stdout != "" || !strings.Contains(stderr, "vlan 4095") || status != exitFaults {
		t.Errorf("status %d, stdout %q, stderr %q", status, stdout, stderr)
	}
	holds(path, withVLAN)
}
