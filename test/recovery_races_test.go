package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestRefusedAddEvictsNobody(t *testing.T) {
	t.Parallel()
	renamed := strings.Replace(mynet, "mynet", "renamed", 1)
	t.Run("an idle network", func(t *testing.T) {
		s := newSite(t)
		far := s.attach("far", othernet, rig.Publish(8080, 80))
		s.attach("first", mynet).MustDel(mynet)
		s.host.Serve(7070)
		web := s.reborn("web", "web")
		s.wantRefused(web, renamed, sending(rig.Publish(8080, 80)), "8080", "far")
		s.wantRefused(web, renamed, sending(rig.Publish(7070, 80)), "7070", "in use")

		web.MustAdd(renamed, rig.Publish(9090, 80))
		s.wantWorking(web, 9090)
		s.wantWorking(far, 8080)
	})
	t.Run("a dead container", func(t *testing.T) {
		s := newSite(t)
		s.attach("far", othernet, rig.Publish(8080, 80))
		address := rig.Capability("ips", []string{"172.22.0.9"})
		s.lose(s.attach("dead", mynet, address))
		web := s.reborn("web", "web")
		s.wantRefused(web, mynet, sending(address, rig.Publish(8080, 80)), "8080", "far")

		web.MustAdd(mynet, address, rig.Publish(9090, 80))
		s.wantWorking(web, 9090)
	})
}

// startProbingAdd starts an ADD that stays in duplicate address detection, for
// fd00:22::99, until fail gives that address to the bridge.
func (s *site) startProbingAdd(name string, keys ...string) (fail func()) {
	s.t.Helper()
	c := s.host.Container(name)
	c.SetSysctl("ipv6/conf/default/dad_transmits", "60")
	conflist := mynetWith(append(keys, ipamDual, `"enabledad": true`)...)
	add := s.host.StartCall(c.Call("ADD", conflist, rig.Capability("ips", []string{"fd00:22::99"})))
	rig.Eventually(s.t, kernelPatience, func() error {
		if len(c.Snapshot().Matching("addr fd00:22::99/")) == 0 {
			return errors.New("the container has no address yet")
		}
		return nil
	})
	return func() {
		s.t.Helper()
		s.host.Sh("ip addr add fd00:22::99/128 dev %s nodad", mynetBridge)
		wantCNIError(s.t, add.Wait().CNIError(), "address")
		s.host.Sh("ip addr del fd00:22::99/128 dev %s", mynetBridge)
	}
}

func TestFailedAddLeavesAnothersSettings(t *testing.T) {
	s := newSite(t)
	web, db := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("db", mynet)
	web.ReachesAll(db.Port(80), "db")

	const isolation = `"portIsolation": true`
	fail := s.startProbingAdd("doomed", isolation)
	next := s.attach("next", mynetWith(ipamDual, isolation))
	fail()
	web.Blocked(db.Port(80)...)
	next.Blocked(db.Port(80)...)
	s.host.MustGangway("repair")
	web.Blocked(db.Port(80)...)
	s.wantWorking(web, 8080)
	s.wantEgress(next)
}

func (s *site) awaitFile(path, text string) {
	s.t.Helper()
	rig.Eventually(s.t, kernelPatience, func() error {
		return s.host.Do(func() error {
			got, err := os.ReadFile(path)
			if err == nil && !strings.Contains(string(got), text) {
				return fmt.Errorf("no %q in %s: %s", text, path, got)
			}
			return err
		})
	})
}

func TestSlowIPAMPluginHoldsUpNoOtherNetwork(t *testing.T) {
	t.Parallel()
	for _, reclaimer := range []string{"ADD", "gc"} {
		t.Run(reclaimer, func(t *testing.T) {
			s := newSite(t)
			s.host.WriteFile("/run/cni/slow", `#!/bin/sh
if [ "$CNI_COMMAND" = DEL ] && [ -p /run/cni/gate ]; then
	echo waiting >/run/cni/said
	read -r _ </run/cni/gate
fi
exec /run/cni/host-local
`)
			s.host.Sh("chmod +x /run/cni/slow; ln -s '%s' '%s/host-local' /run/cni", rig.Gangway(t), rig.ReferenceDir(t))
			s.host.CNIPath = []string{"/run/cni"}
			slownet := mynetWith(`"ipam": {"type": "slow", "subnet": "172.22.0.0/24", "dataDir": "/run/leases"}`)
			dead := s.attach("dead", slownet, rig.Publish(8080, 80))
			s.lose(dead)

			s.host.Sh("mkfifo /run/cni/gate")
			cmd := exec.Command(rig.Gangway(t), "gc")
			if reclaimer == "ADD" {
				cmd = s.host.Command(s.reborn("web", "web").Call("ADD", slownet, rig.Publish(8080, 80)))
			}
			reclaim := s.host.Start(cmd)
			s.awaitFile("/run/cni/said", "waiting")
			far := s.attach("far", othernet, rig.Publish(9090, 80))
			s.wantWorking(far, 9090)
			far.MustDel(othernet)

			s.host.Sh("mv /run/cni/gate /run/cni/open; echo >/run/cni/open")
			if out := reclaim.Wait(); out.ExitCode != 0 {
				t.Fatalf("%s: %v", reclaimer, out)
			}
			wantNoText(t, s.host.Run("ls", "/run/leases/mynet"), dead.IPv4.String())
			if reclaimer == "ADD" {
				s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			}
		})
	}
}

func TestHeldLeaseLockHoldsUpNoOtherNetwork(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"ADD", "DEL"} {
		t.Run(verb, func(t *testing.T) {
			s := newSite(t)
			s.attach("near", othernet)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			if verb == "ADD" {
				web.MustDel(mynet)
			}
			unlock := s.holdLock(mynetLeases + "lock")

			call := web.Call(verb, mynet, rig.Publish(8080, 80))
			call.Wrapper = []string{"strace", "--follow-forks", "--output=/run/flocks", "--trace=flock", "--trace-path=" + mynetLeases + "lock"}
			waiter := s.host.StartCall(call)
			s.awaitFile("/run/flocks", "flock(")
			far := s.attach("far", othernet, rig.Publish(9090, 80))
			if waiter.Ended() {
				t.Fatalf("the other network's ADD returned only after the %s gave up: %v", verb, waiter.Wait())
			}
			unlock()
			if out := waiter.Wait(); out.ExitCode != 0 {
				t.Fatalf("%s: %v", verb, out)
			}
			s.wantWorking(far, 9090)
			if verb == "DEL" {
				s.wantNoTraceOf(web)
			} else {
				s.wantPublished(web, 8080)
			}
		})
	}
}

// The 65th ADD looks for dead records, and reclaims all but the newest 32.
func TestSweepPassesOverAHeldLeaseLock(t *testing.T) {
	s := newSite(t)
	dead := []*rig.Container{s.attach("locked", mynet)}
	for i := range 63 {
		dead = append(dead, s.attach(fmt.Sprint("dead", i), othernet))
	}
	s.lose(dead...)
	s.holdLock(mynetLeases + "lock")
	heard := s.host.Syslog()
	s.attach("sweeper", othernet)
	wantNoText(t, strings.Join(heard(), "\n"), "lock")
	records := s.host.Run("ls", gangwayRecords)
	wantText(t, records, attachmentName("locked"))
	wantNoText(t, records, attachmentName("dead0"))
}

// Nothing shows whether the port's owner lives, so the ADD may take the port or be refused.
func TestAddEndsAtAPortWhoseOwnerHasNoRecord(t *testing.T) {
	s := newNamesSite(t, "portmap")
	conflist := chainOf(bridgeEntry, portmapEntry, firewallEntry)
	first := s.attach("first", conflist, rig.Publish(9090, 80))
	s.host.Sh(`nft add element inet gangway ports4 '{ tcp . 8080 comment "%s" : 172.22.0.99 . 80 }'`, attachmentName("nobody"))

	web := s.attach("web", chainOf(bridgeEntry, firewallEntry))
	prev := fmt.Sprintf(`{"type": "portmap", "capabilities": {"portMappings": true}, "prevResult": {"cniVersion": "1.1.0",
		"interfaces": [{"name": "eth0", "sandbox": %q}], "ips": [{"interface": 0, "address": "%s/24"}, {"interface": 0, "address": "%s/64"}]}}`,
		web.NetNS, web.IPv4, web.IPv6)
	call := web.Call("ADD", chainOf(prev), rig.Publish(8080, 80))
	call.Wrapper = []string{"timeout", "20"}
	out := s.host.StartCall(call).Wait()
	if out.ExitCode == 0 {
		s.wantPublished(web, 8080)
	} else {
		wantCNIError(t, out.CNIError(), "8080")
	}
	s.wantPublished(first, 9090)
}

func TestPortIsolationOutlastsLostState(t *testing.T) {
	t.Parallel()
	for name, mend := range map[string]func(*site){
		"repair":                 func(s *site) { s.host.MustGangway("repair") },
		"ADD on another network": (*site).passThrough,
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web, db := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("db", mynet)
			web.ReachesAll(db.Port(80), "db")
			s.attach("next", mynetWith(ipamDual, `"portIsolation": true`))
			// The second round starts from the records that the first rebuilt.
			for _, loss := range []string{wipeState + " /run/gangway", "rm -r /run/gangway"} {
				s.host.Sh("%s", loss)
				mend(s)
				web.Blocked(db.Port(80)...)
				s.wantWorking(web, 8080)
			}
		})
	}
}

const notUTF8 = "eth\xff"

func TestInterfaceNameMustBeUTF8(t *testing.T) {
	s := newSite(t)
	idle := s.idleWith(mynet)
	web := s.reborn("web", "web")
	if code := s.wantRefused(web, mynet, sending(rig.IfName(notUTF8)), "CNI_IFNAME"); code != 4 {
		t.Errorf("code %d, want 4", code)
	}
	s.mustInvoke(web.Call("DEL", mynet, rig.IfName(notUTF8)))
	s.host.Unchanged(idle)

	web.MustAdd(mynet, rig.IfName("ethé"))
	s.wantEgress(web)
}
