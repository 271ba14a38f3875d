package test

import (
	"os/exec"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// reloadRuleset saves the ruleset, passes it through a sed command, and loads it.
func (s *site) reloadRuleset(sed string) {
	s.t.Helper()
	s.host.Run("sh", "-ec", `{ echo flush ruleset; nft list ruleset | sed "$0"; } >/run/saved; nft -f /run/saved`, sed)
}

func TestAnEditedRuleIsNoticed(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	s := &site{t: t, lan: lan, host: lan.Host("host"), client: lan.Client("client")}
	conflist := mynetWith(ipamDual, `"backend": "none"`)
	s.host.WritePolicy("site.json", `{"policies": [{"name": "db", "select": {"namespace": "db"}, "ingress": [{"ports": ["81/tcp"]}]}]}`)
	web, db := s.attach("web", conflist, rig.Publish(8080, 80)), s.attach("db", conflist, rig.Job("db", "db"))
	s.client.Sh("ip route add 172.22.0.0/24 via %s; ip route add fd00:22::/64 via %s", s.host.IPv4, s.host.IPv6)

	s.reloadRuleset("")
	web.MustCheck(conflist)
	db.MustCheck(conflist)
	wantNoText(t, s.host.MustGangway("repair"), "mended")

	for _, edit := range []struct {
		sed      string
		from     *rig.Node
		opened   *rig.Container
		sentence string
	}{
		{`/published ports only/s/ drop / accept /`, s.client, web, `published ports only", but it was edited`},
		{`s/port 81 /port 80 /`, web.Node, db, `ingress rule 1", but it was edited`},
	} {
		s.reloadRuleset(edit.sed)
		edit.from.Reaches(rig.TCP(edit.opened.IPv6, 80), edit.opened.Name)
		wantCNIError(t, edit.opened.Check(conflist), edit.sentence)
		if out := s.host.Gangway("doctor"); out.ExitCode != 1 {
			t.Errorf("doctor sees no fault: %v", out)
		} else {
			wantText(t, out.Stdout, "was edited")
		}
		wantText(t, s.repaired(), edit.sentence)
		edit.from.Blocked(edit.opened.Port(80)...)
		edit.opened.MustCheck(conflist)
	}
}

func TestACatchAllElementIsRemoved(t *testing.T) {
	s := newTenancy(t).startTenants()
	if out := s.host.Start(exec.Command("nft", "add element inet gangway_policy ingress4 { * : accept }")).Wait(); out.ExitCode != 0 {
		t.Skipf("catch-all elements need Linux 5.13 and nft 0.9.9: %v", out)
	}
	s.host.Sh(`nft add element bridge gangway_policy veths '{ * }'; nft add element inet gangway ports4 '{ * : 172.22.0.2 . 80 }'`)
	wantText(t, s.repaired(), "wrong elements")
	wantNoText(t, s.host.Nft("ruleset"), " *", "\t*")
	wantText(t, s.host.MustGangway("repair"), "nothing to mend")
	s.web.ReachesAll(s.published(s.db), s.db.Name)
	s.wantApart()
}
