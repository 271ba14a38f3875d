package test

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/containernetworking/plugins/pkg/testutils"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestVersionListsEverySpec(t *testing.T) {
	t.Parallel()
	out, err := rig.NewHost(t, "host").Invoke(rig.Call{Command: "VERSION", Stdin: `{"cniVersion": "1.1.0"}`})
	if err != nil {
		t.Fatal(err)
	}
	var info struct{ SupportedVersions []string }
	if err := json.Unmarshal([]byte(out), &info); err != nil || !slices.Equal(info.SupportedVersions, testutils.AllSpecVersions[:]) {
		t.Errorf("VERSION printed %s (%v), want %v", out, err, testutils.AllSpecVersions)
	}
}

func TestEverySpecVersion(t *testing.T) {
	for _, version := range testutils.AllSpecVersions {
		t.Run(version, func(t *testing.T) {
			s := newSite(t)
			conflist := rig.Chain(version, "mynet", `{"type": "gangway", "capabilities": {"portMappings": true}, `+ipamDual+`}`)
			web := s.attach("web", conflist, rig.Publish(8080, 80))
			wantAddrs(t, web, "172.22.0.2", "fd00:22::2")
			s.wantEgress(web)
			s.wantPublished(web, 8080)
			if testutils.SpecVersionHasCHECK(version) {
				web.MustCheck(conflist)
			}
			web.MustDel(conflist)
			wantNoText(t, s.host.Snapshot().String(), "vethg", "8080", mynetLeases)

			// libcni would hide a result in another version's shape.
			out, err := s.host.Invoke(web.Call("ADD", conflist))
			if err != nil {
				t.Fatal(err)
			}
			if result, err := create.CreateFromBytes([]byte(out)); err != nil || result.Version() != version {
				t.Errorf("the result is not of version %s (%v): %s", version, err, out)
			}
			switch {
			case !testutils.SpecVersionHasMultipleIPs(version):
				wantText(t, out, `"ip4"`, `"ip6"`)
				wantNoText(t, out, `"ips"`)
			case testutils.SpecVersionHasIPVersion(version):
				wantText(t, out, `"ips"`, `"version"`)
			default:
				wantText(t, out, `"ips"`)
				wantNoText(t, out, `"version"`)
			}
		})
	}
}
