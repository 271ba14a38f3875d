package model

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/disk"
	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openLeases(t *testing.T) *store.Leases {
	t.Helper()
	leases, err := store.OpenLeases(t.TempDir(), nil)
	must(t, err)
	t.Cleanup(leases.Close)
	return leases
}

func filesIn(t *testing.T, dir string) map[string]string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	files := map[string]string{}
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		must(t, err)
		files[entry.Name()] = string(text)
	}
	return files
}

// randomSet returns the JSON of a few small ranges, whose gateways may lie anywhere in them.
func randomSet(dice *rand.Rand) string {
	form, bits := "10.0.%d.%d", 29
	if dice.IntN(2) == 0 {
		form, bits = "fd00:%d::%d", 125
	}
	var ranges []string
	for _, n := range dice.Perm(3)[:1+dice.IntN(3)] {
		addr := func(host int) string { return fmt.Sprintf(form, n, host) }
		text := fmt.Sprintf(`{"subnet": "%s/%d"`, addr(0), bits)
		for _, key := range [][2]string{{"rangeStart", addr(1 + dice.IntN(2))}, {"rangeEnd", addr(4 + dice.IntN(3))}, {"gateway", addr(1 + dice.IntN(6))}} {
			if dice.IntN(2) == 0 {
				text += fmt.Sprintf(`, %q: %q`, key[0], key[1])
			}
		}
		ranges = append(ranges, text+"}")
	}
	return "[" + strings.Join(ranges, ", ") + "]"
}

func TestAllocatesAsHostLocalDoes(t *testing.T) {
	dice, full := rand.New(rand.NewPCG(1, 1)), 0
	for range 25 {
		text := randomSet(dice)
		request, err := config.Parse(config.RoleGangway, fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "n", "ipam": {"ranges": [%s]}}`, text), "")
		must(t, err)
		var set allocator.RangeSet
		theirDir := t.TempDir()
		backend, err := disk.New("n", theirDir)
		must(t, errors.Join(err, json.Unmarshal([]byte(text), &set)))
		must(t, set.Canonicalize())
		theirs, ours, held := allocator.NewIPAllocator(&set, backend, 0), openLeases(t), map[kernel.Key]netip.Addr{}

		for range 60 {
			key := kernel.Key{ContainerID: fmt.Sprint("c", dice.IntN(16)), IfName: "eth0"}
			if addr, ok := held[key]; ok {
				must(t, errors.Join(theirs.Release(key.ContainerID, key.IfName), ours.Release(addr, key)))
				delete(held, key)
				continue
			}
			var want netip.Addr
			if given, err := theirs.Get(key.ContainerID, key.IfName, nil); err == nil {
				want = ipconv.Addr(given.Address.IP)
			}
			got, _ := factsOf(ours).Next(0, request.IPAM.Ranges[0])
			if got != want {
				t.Fatalf("%s with %v held: got %v, and host-local %v", text, held, got, want)
			} else if !got.IsValid() {
				full++
				continue
			}
			must(t, errors.Join(ours.Put(got, key), ours.Advance(0, got)))
			held[key] = got
		}
		if diff := cmp.Diff(filesIn(t, filepath.Join(theirDir, "n")), filesIn(t, string(ours.Folder))); diff != "" {
			t.Fatalf("%s (-host-local +gangway):\n%s", text, diff)
		}
		must(t, backend.Close())
	}
	if full == 0 {
		t.Error("no range was ever full")
	}
}

func TestNext(t *testing.T) {
	addr := netip.MustParseAddr
	set := config.RangeSet{{Subnet: netip.MustParsePrefix("10.0.0.0/24"), Start: addr("10.0.0.1"), End: addr("10.0.0.4"), Gateway: addr("10.0.0.1")}}
	for _, tc := range []struct {
		cursor   string
		reserved []netip.Addr
		want     string
	}{
		{"10.0.0.2", nil, "10.0.0.3 true"},
		{"10.0.0.2", []netip.Addr{addr("10.0.0.3")}, "10.0.0.4 true"},
		{"10.0.0.4", nil, "10.0.0.2 false"},
		{"10.9.9.9", nil, "10.0.0.2 false"},
		{"10.", nil, "10.0.0.2 false"},
		{"", nil, "10.0.0.2 false"},
	} {
		leases := openLeases(t)
		must(t, os.WriteFile(filepath.Join(string(leases.Folder), "last_reserved_ip.0"), []byte(tc.cursor), 0o600))
		if got := fmt.Sprint(factsOf(leases).Next(0, set, tc.reserved...)); got != tc.want {
			t.Errorf("after %q: got %s, want %s", tc.cursor, got, tc.want)
		}
	}
}

func factsOf(folder *store.Leases) Leases {
	return Leases{Taken: folder.Listing(), Cursors: []netip.Addr{folder.Cursor(0)}}
}
