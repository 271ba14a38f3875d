package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/google/go-cmp/cmp"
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
	return r, readJSON(path, r, &r.Format)
}

// A field that is renamed, retyped or dropped fails this. One may be added.
func TestFormat1LosesNoField(t *testing.T) {
	for name, value := range map[string]any{"record.json": &Record{}, "plan.json": &Plan{}} {
		stored := fixture(t, name)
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
	if err := readJSON(path, &Plan{}, new(int)); !errors.Is(err, ErrMissing) {
		t.Errorf("before any write: %v", err)
	}
	for _, adds := range []uint64{1000, 1} {
		var got Plan
		if err := errors.Join(writeJSON(path, Plan{Format: Format, Adds: adds}), readJSON(path, &got, &got.Format)); err != nil || got.Adds != adds {
			t.Errorf("wrote %d, read %d: %v", adds, got.Adds, err)
		}
	}
	if files, _ := os.ReadDir(dir); len(files) != 1 {
		t.Errorf("the folder holds %v", files)
	}
}

func TestStampTellsListingsApart(t *testing.T) {
	seen := map[int64]Listing{}
	for members := range 1 << 12 {
		listing := Listing{}
		for i := range 12 {
			if members&(1<<i) != 0 {
				listing["10.0.0."+strconv.Itoa(i)] = true
			}
		}
		if other, taken := seen[listing.Stamp()]; taken {
			t.Fatalf("%v and %v have one stamp", listing, other)
		}
		seen[listing.Stamp()] = listing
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
		if plan, err := loadPlan(path, Origin{}); err == nil {
			plan.Put(&Network{})
			if plan.Find(r.Network) == nil {
				t.Fatal("the plan lost a network")
			}
		} else if !errors.Is(err, ErrNewer) {
			t.Fatal(err)
		}
		if err := readJSON(path, r, &r.Format); errors.Is(err, ErrTorn) || errors.Is(err, ErrNewer) {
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
