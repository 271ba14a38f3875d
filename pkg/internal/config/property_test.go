package config

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

func pick[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

// randomRange draws from so few addresses that ranges often touch and overlap.
func randomRange(r *rand.Rand) map[string]any {
	format, bits := "10.0.0.%d", 32
	if r.IntN(4) == 0 {
		format, bits = "fd00::%x", 128
	}
	base := 8 * r.IntN(6)
	keys := map[string]any{"subnet": fmt.Sprintf(format+"/%d", base, bits-pick(r, 1, 2, 3, 3, 3, 3, 4))}
	for _, key := range []string{"rangeStart", "rangeEnd", "gateway"} {
		if r.IntN(4) == 0 {
			keys[key] = fmt.Sprintf(format, base+r.IntN(9))
		}
	}
	return keys
}

func TestRangesAgreeWithHostLocal(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	sets := func() (sets [][]any) {
		for range r.IntN(3) {
			sets = append(sets, pick(r, []any{randomRange(r)}, []any{randomRange(r)}, []any{randomRange(r), randomRange(r)}))
		}
		return sets
	}
	const rounds = 4000
	accepted := 0
	for range rounds {
		ipam := pick(r, map[string]any{}, randomRange(r))
		ipam["ranges"] = sets()
		stdin, err := json.Marshal(map[string]any{
			"cniVersion": pick(r, "0.2.0", "0.3.0", "1.0.0"), "name": "n", "ipam": ipam,
			"runtimeConfig": map[string]any{"ipRanges": pick(r, nil, sets())},
		})
		if err != nil {
			t.Fatal(err)
		}
		reference, _, refused := allocator.LoadIPAMConfig(stdin, "")
		req, err := Parse(RoleHostLocal, stdin, "")
		if (err == nil) != (refused == nil) {
			t.Fatalf("%s\ngangway: %v\nhost-local: %v", stdin, err, refused)
		}
		if err != nil {
			continue
		}
		accepted++
		var got, want []string
		for i, set := range req.IPAM.Ranges {
			for _, r := range set {
				got = append(got, fmt.Sprint(i, r.Start, r.End, r.Gateway))
			}
		}
		for i, set := range reference.Ranges {
			for _, r := range set {
				want = append(want, fmt.Sprint(i, r.RangeStart, r.RangeEnd, r.Gateway))
			}
		}
		same(t, string(stdin), got, want)
	}
	if accepted < rounds/10 || accepted > rounds*9/10 {
		t.Errorf("%d of %d were accepted: the draw tests only one side", accepted, rounds)
	}
}

// leadsTo returns the container port of each mapping that takes a packet to dst.
func leadsTo(ports []Port, dst netip.Addr) (targets []uint16) {
	for _, p := range ports {
		if !p.HostIP.IsValid() || p.HostIP == dst || p.HostIP.IsUnspecified() && p.HostIP.Is4() == dst.Is4() {
			targets = append(targets, p.ContainerPort)
		}
	}
	return targets
}

func TestFoldingKeepsWherePacketsGo(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		var asked []Port
		var list []string
		for range 1 + r.IntN(4) {
			ip := pick(r, "", "0.0.0.0", "::", "10.0.0.1", "10.0.0.2", "fd00::1")
			port := Port{ContainerPort: pick[uint16](r, 1, 1, 2)}
			port.HostIP, _ = parseAddr(ip)
			asked = append(asked, port)
			list = append(list, fmt.Sprintf(`{"hostPort": 80, "containerPort": %d, "hostIP": %q}`, port.ContainerPort, ip))
		}
		req, err := Parse(RoleGangway, conf(mappings(strings.Join(list, ","))), "")
		ambiguous := false
		for _, dst := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.3", "fd00::1", "fd00::2"} {
			want := slices.Compact(leadsTo(asked, addr(dst)))
			ambiguous = ambiguous || len(want) > 1
			if err == nil {
				same(t, fmt.Sprint(list, " to ", dst), leadsTo(req.Ports, addr(dst)), want)
			}
		}
		if ambiguous != (err != nil) {
			t.Fatalf("%s: ambiguous is %t, but the error is %v", list, ambiguous, err)
		}
	}
}

func TestEverySlipInAKeyIsCaught(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	keys := RoleGangway.Keys()
	for range 2000 {
		key := pick(r, keys...)
		i := r.IntN(len(key) - 1)
		slip := pick(r, key[:i]+key[i+1:], key[:i]+"z"+key[i:], key[:i]+"z"+key[i+1:], key[:i]+key[i+1:i+2]+key[i:i+1]+key[i+2:])
		if strings.EqualFold(slip, key) {
			continue
		}
		if _, err := Parse(RoleGangway, conf(`"`+slip+`": null`), ""); err == nil || !strings.Contains(err.Error(), "did you mean") {
			t.Fatalf("%s for %s: %v", slip, key, err)
		}
	}
}

var roles = []Role{RoleGangway, RoleBridge, RoleHostLocal, RoleFirewall, RolePortmap, RoleLoopback}

// checkOutcome fails unless err is one printable line with a code of the
// specification's, or req keeps what its types promise.
func checkOutcome(t *testing.T, req *Request, err error) {
	if err != nil {
		if !slices.Contains([]uint{1, 2, 4, 6, 7}, cnierr.Code(err)) || strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Fatalf("code %d: %q", cnierr.Code(err), err)
		}
		return
	}
	if n := req.Network; n.Parts != 0 && !filepath.IsLocal(n.Name) || len(n.Bridge) > maxLinkName ||
		strings.ContainsAny(n.Name+n.Bridge+n.Firewall.AdminChain, " /\\\"'%*+!\n") {
		t.Fatalf("unsafe names in %+v", n)
	}
	for _, r := range slices.Concat(req.IPAM.Ranges...) {
		if !r.Subnet.Contains(r.Start) || !r.Subnet.Contains(r.End) || !r.Subnet.Contains(r.Gateway) || r.End.Less(r.Start) {
			t.Fatalf("range %+v", r)
		}
	}
	for _, fixed := range req.IPAM.Fixed {
		if r, ok := slices.Concat(req.IPAM.Ranges...).Find(fixed); !ok || fixed == r.Gateway {
			t.Fatalf("fixed address %s in %+v", fixed, req.IPAM.Ranges)
		}
	}
	for _, p := range req.Ports {
		if p.HostPort == 0 || p.ContainerPort == 0 || p.Protocol == 0 || p.HostIP.Is4In6() {
			t.Fatalf("port %+v", p)
		}
	}
}

func addSeeds(f *testing.F) {
	f.Add(conf(`"prevResult": {"interfaces": [{"name": "lo"}], "ips": [{"address": "::1/128", "interface": 0}], "routes": [{"dst": "::/0"}]}`))
	f.Add(conf(`"cniVersion": "0.2.0", "prevResult": {"ip4": {"ip": "10.0.0.2/8", "routes": [{"dst": "0.0.0.0/0"}]}}`))
	f.Add(conf(`"cni.dev/attachments": [{"containerID": "c", "ifname": "eth0"}]`))
	for _, tc := range refusals {
		f.Add(conf(tc.keys))
	}
}

func FuzzParse(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, stdin []byte) {
		for _, role := range roles {
			req, err := Parse(role, stdin, "")
			checkOutcome(t, req, err)
		}
	})
}

// FuzzSalvage holds that DEL finds whatever ADD made.
func FuzzSalvage(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, stdin []byte) {
		for _, role := range roles {
			hints := Salvage(role, stdin)
			if hints.LeaseDir != "" && filepath.Base(hints.LeaseDir) != hints.Network {
				t.Fatalf("%s: %+v", role, hints)
			}
			if req, err := Parse(role, stdin, ""); err == nil && role != RoleLoopback {
				same(t, string(role), []any{hints.CNIVersion, hints.Network, hints.LeaseDir, hints.Delegate},
					[]any{req.CNIVersion, req.Network.Name, req.IPAM.LeaseDir, req.IPAM.Delegate})
			}
		}
	})
}

func FuzzCNIArgs(f *testing.F) {
	f.Add("IgnoreUnknown=1;IP=10.1.0.9/24;MAC=02:00:00:00:00:01;NOMAD_JOB_ID=a=b")
	for _, tc := range refusals {
		f.Add(tc.args)
	}
	f.Fuzz(func(t *testing.T, cniArgs string) {
		req, err := Parse(RoleGangway, conf(""), cniArgs)
		checkOutcome(t, req, err)
		if err != nil && cnierr.Code(err) != 4 {
			t.Fatalf("code %d: %v", cnierr.Code(err), err)
		}
	})
}
