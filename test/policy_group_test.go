package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestPolicySelectsATaskGroup(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		s.host.WritePolicy("jobs.json", `{"policies": [{"name": "db", "description": "Only the web tier", "select": {"namespace": "shop", "job": "store", "group": "db*"},
			"ingress": [{"from": [{"namespace": "shop", "job": "store", "group": "web tier"}]}]}]}`)
		group := func(name, job, group string) *rig.Container {
			return s.attach(name, s.conflist, rig.Job("shop", job), rig.Arg("NOMAD_GROUP_NAME", group))
		}
		web, db, cache, other := group("web", "store", "web tier"), group("db", "store", "db"), group("cache", "store", "cache"), group("other", "blog", "web tier")
		long := group("long", "store", strings.Repeat("x", 250))
		wantApart := func() {
			s.t.Helper()
			web.ReachesAll(db.Port(80), "db")
			other.ReachesAll(cache.Port(80), "cache")
			cache.Blocked(db.Port(80)...)
			other.Blocked(db.Port(80)...)
		}
		wantApart()
		web.ReachesAll(long.Port(80), "long")
		wantText(s.t, s.host.MustGangway("ls"), "GROUP", "web tier")
		wantText(s.t, s.host.MustGangway("ls", "--json"), `"group": "cache"`)

		s.t.Log("the veths' aliases have the groups, but for one that did not fit")
		s.host.Sh("rm %svethg*", gangwayRecords)
		wantText(s.t, s.host.Gangway("repair").String(), "cannot tell its group")
		wantApart()
		web.Blocked(long.Port(80)...)
	})
}
