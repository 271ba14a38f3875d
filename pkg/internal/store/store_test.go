package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

func fixture(t testing.TB, name string) []byte {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("../../../test/testdata/format1", name))
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func readRecord(t *testing.T, text []byte) (*Record, error) {
	t.Helper()
	path, r := filepath.Join(t.TempDir(), "record"), &Record{}
	if err := os.WriteFile(path, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return r, readJSON(path, r, &r.Format, Format)
}

// A field that is renamed, retyped or dropped fails this. One may be added.
func TestFormat1LosesNoField(t *testing.T) {
	for name, value := range map[string]any{"record.json": &Record{}} {
		stored := bytes.ReplaceAll(fixture(t, name), []byte(`,"markBit":13`), nil) // which never had an effect
		if err := json.Unmarshal(stored, value); err != nil {
			t.Fatal(err)
		}
		written, err := json.Marshal(value)
		var want, got any
		if err := errors.Join(err, json.Unmarshal(stored, &want), json.Unmarshal(written, &got)); err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-stored +written):\n%s", name, diff)
		}
	}
}

func TestEveryPartOfARecordIsTorn(t *testing.T) {
	whole := bytes.TrimSpace(fixture(t, "record.json"))
	for size := 0; size < len(whole); size += 7 {
		for _, text := range [][]byte{whole[:size], append(bytes.Clone(whole[:size]), make([]byte, len(whole)-size)...)} {
			if _, err := readRecord(t, text); !errors.Is(err, ErrTorn) {
				t.Fatalf("%q: %v", text, err)
			}
		}
	}
}

func TestFormats(t *testing.T) {
	for text, want := range map[string]error{
		`{"format": 1, "addedLater": true}`: nil,
		`{"format": 2}`:                     ErrNewer,
		`{"created": 7, "format": 2}`:       ErrNewer,
		`{"format": 1, "parts": "all"}`:     ErrTorn,
		`{}`:                                ErrTorn,
		`null`:                              ErrTorn,
	} {
		if _, err := readRecord(t, []byte(text)); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", text, err, want)
		}
	}
}

func TestWriteMakesAndReplaces(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not", "yet")
	path := filepath.Join(dir, "plan")
	if err := readJSON(path, &Plan{}, new(int), Format); !errors.Is(err, ErrMissing) {
		t.Errorf("before any write: %v", err)
	}
	for _, adds := range []uint64{1000, 1} {
		var got Plan
		if err := errors.Join(writeJSON(path, Plan{Format: Format, Adds: adds}), readJSON(path, &got, &got.Format, Format)); err != nil || got.Adds != adds {
			t.Errorf("wrote %d, read %d: %v", adds, got.Adds, err)
		}
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
}

func TestDigestTellsListingsApart(t *testing.T) {
	seen := map[int64]Listing{}
	for members := range 1 << 12 {
		listing := Listing{}
		for i := range 12 {
			if members&(1<<i) != 0 {
				listing["10.0.0."+strconv.Itoa(i)] = true
			}
		}
		if other, taken := seen[listing.Digest()]; taken {
			t.Fatalf("%v and %v have one digest", listing, other)
		}
		seen[listing.Digest()] = listing
	}
}

// FuzzStored checks that whatever opens as a record or a plan can be used, and is stable.
func FuzzStored(f *testing.F) {
	f.Add(fixture(f, "record.json"))
	f.Add(fixture(f, "plan.json"))
	f.Add([]byte(`{"format": 1, "networks": [null], "addresses": [{}], "ports": [{"hostPort": 65535, "count": 9}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		r := &Record{}
		if plan, err := loadPlan(path, kernel.Origin{}); err == nil {
			if Find(append(plan.Networks, &Network{}), r.Network) == nil {
				t.Fatal("the plan lost a network")
			}
		} else if !errors.Is(err, ErrNewer) {
			t.Fatal(err)
		}
		if err := readJSON(path, r, &r.Format, Format); errors.Is(err, ErrTorn) || errors.Is(err, ErrNewer) {
			return
		} else if err != nil {
			t.Fatal(err)
		}
		first, err := json.Marshal(r)
		if err != nil {
			return // a year or a zone that Go reads but will not write
		}
		again, err := readRecord(t, first)
		if second, _ := json.Marshal(again); err != nil || !bytes.Equal(first, second) || again.String() != r.String() {
			t.Fatalf("%s reads back as %s: %v", first, second, err)
		}
	})
}

func TestPlanOfFormat1IsMigrated(t *testing.T) {
	path := filepath.Join(t.TempDir(), "plan")
	if err := os.WriteFile(path, fixture(t, "plan.json"), 0o600); err != nil {
		t.Fatal(err)
	}
	plan, err := loadPlan(path, kernel.Origin{Boot: "4861647d-493d-bca4-6210-0495dddf193c", Netns: 19788})
	if err != nil {
		t.Fatal(err)
	}
	n := plan.Networks[0]
	got := fmt.Sprint(n.Firewall.AdminChain, " ", len(n.Subnets), len(n.Ranges), plan.Undo, plan.Stamp.Release, " ", plan.Stamp.Table)
	const want = "NOMAD-ADMIN 2 2 {[{mynet gw-mynet gw-mynet 172.22.0.1/24} {mynet gw-mynet gw-mynet fd00:22::1/64}] [gw-mynet] []}0.1.0 3"
	if got != want {
		t.Errorf("got %s", got)
	}
}

func TestStamp(t *testing.T) {
	was := Stamp{Release: "0.3.0", Inputs: "a", Records: 1, Generation: 1}
	for name, tc := range map[string]struct {
		change   func(was, now *Stamp)
		due      Due
		expected bool
	}{
		"nothing":          {func(_, _ *Stamp) {}, Nothing, false},
		"firewalls left":   {func(was, _ *Stamp) { was.FirewallsDue = 1 }, Firewalls, false},
		"another's commit": {func(_, now *Stamp) { now.Generation++ }, Rules, false},
		"iptables-legacy":  {func(_, now *Stamp) { now.Legacy = "x" }, Rules, false},
		"a lost record":    {func(_, now *Stamp) { now.Records++ }, Everything, false},
		"a failed diff":    {func(was, _ *Stamp) { was.Stale = true }, Everything, false},
		"no stamp":         {func(was, _ *Stamp) { *was = Stamp{} }, Everything, false},
		"new inputs":       {func(_, now *Stamp) { now.Inputs = "b" }, Everything, true},
		"a new release":    {func(_, now *Stamp) { now.Release = "0.4.0" }, Everything, true},
	} {
		was, now := was, was
		tc.change(&was, &now)
		if was.Due(now) != tc.due || was.Expects(now) != tc.expected {
			t.Errorf("%s: %d is due, and expected is %t", name, was.Due(now), was.Expects(now))
		}
	}
	for release, newer := range map[string]bool{"0.2.9": true, "0.3.0": false, "v0.3.0-next": false, "0.10.0": false, "dev": false} {
		if was.NewerThan(release) != newer {
			t.Errorf("newer than %s: got %t", release, !newer)
		}
	}
}
