package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDamagedStateGivesNoAddressTwice(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{
		"everything":          wipeState,
		"everything and /run": wipeState + " /run/gangway",
		"records":             "rm -r " + gangwayRecords,
		"lease folder":        "rm -r " + mynetLeases,
		"leases alone":        "rm " + mynetLeases + "172.*",
		"empty files":         "find /var/lib/cni /run/gangway -type f -exec truncate -s 0 {} +",
		"torn files":          "find /var/lib/cni /run/gangway -type f -exec truncate -s 3 {} +",
		"hollow records":      `for f in ` + gangwayRecords + `/*; do echo '{"format": 1}' >"$f"; done`,
		"zeroed files":        "find /var/lib/cni /run/gangway -type f -exec truncate -s 0 {} + -exec truncate -s 20 {} +",
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			conflist := mynetOfSize(4)
			idle := s.idleWith(conflist)
			// The allocator goes round, so that the next address in line is taken.
			live := []*rig.Container{s.attach("live0", conflist, rig.Publish(8080, 80)), s.attach("live1", conflist, rig.Publish(8081, 80))}
			s.attach("passer", conflist).MustDel(conflist)
			live = append(live, s.attach("live2", conflist, rig.Publish(8082, 80)))
			s.host.Sh("%s", damage)

			live = append(live, s.attach("live3", conflist, rig.Publish(8083, 80)))
			wantAddrs(t, live[3], "172.22.0.5")
			_, err := s.host.Container("late").Add(conflist)
			wantCNIError(t, err, "is full")
			_, err = s.host.Container("rival").Add(othernet, rig.Publish(8080, 80))
			wantCNIError(t, err, "8080", "live0")
			for i, c := range live {
				s.wantWorking(c, 8080+i)
				s.mustInvoke(bareDel(c.ID))
			}
			s.host.Unchanged(idle)
		})
	}
}

func TestFilesTornByAPowerCutBlockNothing(t *testing.T) {
	t.Parallel()
	for _, size := range []int{0, 3} {
		t.Run(fmt.Sprint(size, " bytes"), func(t *testing.T) {
			s := newSite(t)
			conflist := mynetOfSize(2)
			s.attach("returner", conflist, rig.Publish(8080, 80))
			s.attach("leaver", conflist, rig.Publish(8081, 80))
			s.host.Reboot()
			s.host.Sh("find /var/lib/cni -type f -exec truncate -s %d {} +", size)

			for i, name := range []string{"returner", "newcomer"} {
				s.wantWorking(s.attach(name, conflist, rig.Publish(8080+i, 80)), 8080+i)
			}
			s.host.MustGangway("gc")
			s.mustInvoke(bareDel("returner"))
			s.mustInvoke(bareDel("newcomer"))
			wantNoText(t, s.host.Snapshot().String(), "file ")
		})
	}
}

func TestLostRecordOfAnOwnerTooLongForTheAlias(t *testing.T) {
	s := newSite(t)
	conflist := rig.Conflist(strings.Repeat("n", 100), ipamDual)
	idle := s.idleWith(conflist)
	for i, tc := range []struct {
		size   int
		damage string
	}{{150, wipeState}, {240, wipeState}, {240, "rm -r " + gangwayRecords}} {
		web := s.reborn(strings.Repeat("i", tc.size), fmt.Sprint("web", i))
		s.mustInvoke(web.Call("ADD", conflist, rig.Publish(8080, 80)))
		s.host.Sh("%s", tc.damage)
		s.host.MustGangway("repair")
		wantText(t, s.host.MustGangway("repair"), "nothing to mend")
		s.mustInvoke(gcCall(web, conflist, `"cni.dev/valid-attachments": [{"containerID": "`+web.ID+`", "ifname": "eth0"}],`))
		s.client.ReachesAll(s.host.Port(8080), web.Name)
		s.mustInvoke(bareDel(web.ID))
		s.host.Unchanged(idle)
	}
}

func TestNewerRecordIsNeverTouched(t *testing.T) {
	s := newSite(t)
	conflist := mynetOfSize(2)
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	record := gangwayRecords + attachmentName(web.ID) + ".json"
	const newer = `{"format": 2, "parts": "of another type"}`
	s.host.WriteFile(record, newer)

	before := s.host.Snapshot()
	_, err := s.reborn("web", "again").Add(conflist)
	wantCNIError(t, err, record, "format 2", "newer gangway")
	wantCNIError(t, web.Check(conflist), "format 2")
	wantCNIError(t, web.Del(conflist), "format 2")
	wantText(t, s.host.Gangway("repair").String(), "exit 1", "format 2")
	s.host.MustGangway("gc")
	s.mustInvoke(gcCall(web, conflist, `"cni.dev/valid-attachments": [],`))
	s.host.Unchanged(before)

	s.wantWorking(s.attach("db", conflist, rig.Publish(9090, 80)), 9090)
	s.wantWorking(web, 8080)
	s.host.Reboot()
	s.attach("db", conflist)
	if got := s.host.ReadFile(record); got != newer {
		t.Errorf("the record is now %s", got)
	}
}
