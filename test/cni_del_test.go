package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDelNeedsOnlyTheKey(t *testing.T) {
	t.Parallel()
	for name, mishap := range map[string]func(*site, *rig.Container, *rig.Call){
		"no result and no ports": func(*site, *rig.Container, *rig.Call) {},
		"namespace gone":         func(s *site, c *rig.Container, _ *rig.Call) { s.lose(c) },
		"namespace not named":    func(_ *site, _ *rig.Container, del *rig.Call) { del.NetNS = "" },
		"namespace unmounted":    func(s *site, c *rig.Container, _ *rig.Call) { s.host.Run("umount", "-l", c.NetNS) },
		"network renamed": func(_ *site, _ *rig.Container, del *rig.Call) {
			del.Stdin = strings.ReplaceAll(del.Stdin, "mynet", "renamed")
		},
		"config invalid": func(_ *site, _ *rig.Container, del *rig.Call) {
			del.Stdin = `{"cniVersion": "9", "name": "../x", "ipMask": 1, "ipam": {"subnet": "no"}}`
		},
		"config not JSON": func(_ *site, _ *rig.Container, del *rig.Call) { del.Stdin, del.Env = `{"cniV`, []string{"CNI_PATH="} },
		"state wiped":     func(s *site, _ *rig.Container, del *rig.Call) { s.host.Sh(wipeState); *del = bareDel("web") },
		"state wiped and namespace gone": func(s *site, c *rig.Container, del *rig.Call) {
			s.host.Sh(wipeState)
			s.lose(c)
			*del = bareDel("web")
		},
		"record torn": func(s *site, _ *rig.Container, _ *rig.Call) { s.host.Sh("truncate -s 40 %s*", gangwayRecords) },
		"record torn and namespace gone": func(s *site, c *rig.Container, _ *rig.Call) {
			s.host.Sh("truncate -s 0 %s*", gangwayRecords)
			s.lose(c)
		},
		"leases torn": func(s *site, _ *rig.Container, _ *rig.Call) {
			s.host.Sh("cd %s; truncate -s 2 172.*; truncate -s 0 fd00*", mynetLeases)
		},
		"run emptied": func(s *site, _ *rig.Container, _ *rig.Call) { s.host.Sh("rm -r /run/gangway") },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			neighbour := s.attach("neighbour", mynet, rig.Publish(9090, 80))
			before := s.host.Snapshot()
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			del := web.Call("DEL", mynet)
			mishap(s, web, &del)
			for range 2 {
				s.mustInvoke(del)
				// The neighbour's files share the damage.
				if diff := before.Without("file ").Diff(s.host.Snapshot().Without("file ")); diff != "" {
					t.Errorf("DEL left:\n%s", diff)
				}
				s.wantNoTraceOf(web)
				if files := strings.Fields(s.host.Run("ls", gangwayRecords)); len(files) != 1 {
					t.Errorf("records %v, want the neighbour's alone", files)
				}
			}
			s.wantWorking(neighbour, 9090)
		})
	}
}

func TestDelAfterAFlush(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("nft flush ruleset")
	s.mustInvoke(bareDel("web"))
	s.wantNoTraceOf(web)
}

func TestDelOnAFullDisk(t *testing.T) {
	s := newSite(t)
	const disks = "/var/lib/cni /run/gangway"
	s.host.Sh("for d in %s; do mkdir -p $d; mount -t tmpfs -o size=256k tmpfs $d; done", disks)
	idle := s.idleWith(mynet)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("for d in %s; do ! head -c 1M /dev/zero >$d/filler; done", disks)

	_, err := s.host.Invoke(s.host.Container("late").Call("ADD", mynet))
	wantCNIError(t, err, "no space left")
	s.mustInvoke(bareDel("web"))
	s.host.Sh("for d in %s; do rm $d/filler; done", disks)
	s.host.Unchanged(idle)
	s.wantWorking(s.attach("next", mynet, rig.Publish(8080, 80)), 8080)
}

func TestLateDelSparesTheSuccessor(t *testing.T) {
	t.Parallel()
	conflist := mynetWith(ipamSingle)
	for name, end := range map[string]func(*site, *rig.Container){
		"lost DEL":    func(s *site, c *rig.Container) { s.lose(c) },
		"second DEL":  func(s *site, c *rig.Container) { s.mustInvoke(bareDel(c.ID)) },
		"wiped state": func(s *site, c *rig.Container) { s.lose(c); s.host.Sh(wipeState) },
		"reboot":      func(s *site, _ *rig.Container) { s.host.Reboot() },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			old := s.attach("old", conflist, rig.Publish(8080, 80))
			end(s, old)
			successor := s.attach("successor", conflist, rig.Publish(8080, 80))
			wantAddrs(t, successor, old.IPv4.String(), old.IPv6.String())
			before := s.host.Snapshot()
			old.MustDel(conflist, rig.Publish(8080, 80))
			s.host.Unchanged(before)
			s.wantWorking(successor, 8080)
		})
	}
}
