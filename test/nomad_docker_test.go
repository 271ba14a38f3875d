package test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	webAlloc   = "0a0a0a0a-0000-4000-8000-000000000001"
	otherAlloc = "0b0b0b0b-0000-4000-8000-000000000002"
)

var (
	mendingMynet = mynetWith(ipamDual, `"repairOnCheck": true`)
	// nomadsBridge is shaped like the conflist of mode = "bridge", whose leases do not outlast a reboot.
	nomadsBridge = chainOf(`{"type": "loopback"}`,
		strings.Replace(bridgeEntry, `"ranges"`, `"dataDir": "/var/run/cni", "ranges"`, 1), firewallEntry, portmapEntry)
	webJob = sending(rig.Publish(8080, 80), rig.Job("default", "web"))
)

// A dockerSite has one allocation of Nomad's Docker driver, with port 8080.
type dockerSite struct {
	*site
	docker   *rig.Docker
	conflist string
	// web is the pause container's current namespace, and had is what the first one had.
	web *rig.Container
	had string
}

func newDockerSite(t *testing.T, conflist string, options ...rig.Option) *dockerSite {
	t.Helper()
	s := &dockerSite{site: newSite(t), conflist: conflist}
	if strings.Contains(conflist, `"type": "bridge"`) {
		useNames(t, s.host)
	}
	s.docker = s.host.Docker()
	s.web = s.docker.StartPause("web", webAlloc)
	s.web.MustAdd(conflist, append(options, webJob...)...)
	s.docker.StartTask(webAlloc)
	s.had = networkOf(s.web)
	if asked := s.docker.Asked(); asked > 0 {
		t.Errorf("a new allocation's ADD asked Docker %d times", asked)
	}
	return s
}

// eachDockerSite runs test as gangway, and under the reference's names.
func eachDockerSite(t *testing.T, test func(*testing.T, *dockerSite)) {
	t.Parallel()
	for name, conflist := range map[string]string{"gangway": mendingMynet, "names": nomadsBridge} {
		t.Run(name, func(t *testing.T) { test(t, newDockerSite(t, conflist)) })
	}
}

func networkOf(c *rig.Container) string {
	return regexp.MustCompile(` (master|alias) "[^"]*"`).ReplaceAllString(c.Snapshot().Matching("eth0").String(), "")
}

func (s *dockerSite) stopDocker() {
	s.t.Helper()
	s.docker.StopAll()
	s.docker.Stop()
	s.lose(s.web)
}

// startDocker brings the pause container back with an empty namespace, and the task in it.
func (s *dockerSite) startDocker() {
	s.t.Helper()
	s.newPause()
	s.docker.StartTask(webAlloc)
	s.docker.Start()
}

func (s *dockerSite) newPause() {
	s.t.Helper()
	before := s.web
	s.web = s.docker.StartPause("web", webAlloc)
	s.web.IPv4, s.web.IPv6 = before.IPv4, before.IPv6
	s.web.Serve(80)
}

func (s *dockerSite) restartDocker() {
	s.t.Helper()
	s.stopDocker()
	s.startDocker()
}

func (s *dockerSite) reboot() {
	s.t.Helper()
	s.docker.StopAll()
	s.host.Reboot()
	s.host.DropForward()
}

func (s *dockerSite) wantBack() {
	s.t.Helper()
	if has := networkOf(s.web); has != s.had {
		s.t.Fatalf("the new namespace has\n%s\nwant\n%s", has, s.had)
	}
	s.wantWorking(s.web, 8080)
	wantText(s.t, s.host.MustGangway("ls"), "default/web", "alive")
}

func (s *dockerSite) wantDetached() {
	s.t.Helper()
	if has := networkOf(s.web); has != "" {
		s.t.Errorf("the new namespace was attached:\n%s", has)
	}
}

func TestDockerSandboxIsAttachedAgain(t *testing.T) {
	t.Parallel()
	for event, happen := range map[string]func(*dockerSite){
		"restart": (*dockerSite).restartDocker,
		"reboot":  func(s *dockerSite) { s.reboot(); s.startDocker() },
	} {
		for cure, mend := range map[string]func(*dockerSite){
			"repair": func(s *dockerSite) { s.host.Mend(s.host.Diagnose().Want("fault", "docker", "default/web")) },
			"CHECK":  func(s *dockerSite) { s.web.MustCheck(s.conflist, webJob...) },
		} {
			t.Run(event+" and "+cure, func(t *testing.T) {
				eachDockerSite(t, func(t *testing.T, s *dockerSite) {
					for range 2 {
						happen(s)
						wantText(t, s.host.MustGangway("ls"), "waiting")
						mend(s)
						s.wantBack()
					}
					s.web.MustCheck(s.conflist, webJob...)
					wantText(t, s.host.MustGangway("repair"), "nothing to mend")
					// Nomad's DEL has the path that it knew first.
					s.web.MustDel(s.conflist, rig.Publish(8080, 80), rig.NetNS("/var/run/docker/netns/000000000001"))
					s.wantNoTraceOf(s.web)
					s.wantDetached()
				})
			})
		}
	}
}

func TestDockerSandboxIsAttachedAgainByTheWatcher(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		w := startWatcher(t, s.host)
		s.restartDocker()
		w.awaitText("new network namespace")
		s.wantBack()

		t.Log("a socket that is closing keeps the old namespace")
		s.docker.StopAll()
		s.linger(s.web)
		s.startDocker()
		w.awaitText("new network namespace")
		s.wantBack()

		s.reboot()
		w = startWatcher(t, s.host)
		s.startDocker()
		w.awaitText("new network namespace")
		s.wantBack()
		w.awaitSleep()
		asked := s.docker.Asked()
		w.awaitSleep()
		if more := s.docker.Asked() - asked; more > 0 {
			t.Errorf("with nothing waiting, the watcher asked Docker %d times", more)
		}
	})
}

func TestDockerAllocationKeepsItsAddressWhileItWaits(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		s.reboot()
		s.docker.Start()
		s.docker.Hang()
		other := s.attach("other", s.conflist, rig.Publish(8081, 80))
		if other.IPv4 == s.web.IPv4 || other.IPv6 == s.web.IPv6 || s.docker.Asked() > 0 {
			t.Errorf("another container got %v, after %d questions to Docker; the allocation has %v", other.Addrs(), s.docker.Asked(), s.web.Addrs())
		}
		s.docker.Stop()
		s.host.MustGangway("gc")
		s.host.MustGangway("repair")
		_, err := s.host.Container("fixed").Add(s.conflist, rig.Arg("IP", s.web.IPv4.String()))
		wantCNIError(t, err, "is kept for job default/web")

		s.docker = s.host.Docker()
		s.newPause()
		s.host.MustGangway("repair")
		s.wantBack()
		s.wantWorking(other, 8081)
	})
}

func TestDockerAllocationGivesWay(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		conflist string
		wants    []rig.Option
	}{
		"when the range is full": {mynetOfSize(1), nil},
		"when its port is taken": {mynet, sending(rig.Publish(8080, 80))},
	} {
		t.Run(name, func(t *testing.T) {
			s := newDockerSite(t, tc.conflist)
			s.restartDocker()
			other := s.attach("other", tc.conflist, tc.wants...)
			s.host.MustGangway("repair")
			s.wantDetached()
			s.wantEgress(other)
			s.host.Diagnose().Want("fault", "docker", webAlloc, "nomad alloc stop")
			s.newPause()
			if _, err := s.web.Add(tc.conflist); err == nil || !strings.Contains(err.Error(), "main-"+webAlloc) {
				t.Errorf("with its task in an earlier namespace, ADD gave %v", err)
			}
		})
	}
}

func TestDockerAllocationThatStoppedIsNotRevived(t *testing.T) {
	eachDockerSite(t, func(_ *testing.T, s *dockerSite) {
		// Nomad cannot remove the pause container while dockerd is down.
		s.stopDocker()
		s.web.MustDel(s.conflist, webJob...)
		s.startDocker()
		s.host.MustGangway("repair")
		s.wantDetached()
		s.wantNoTraceOf(s.web)
	})
}

func TestDockerAllocationWithNoPauseContainerIsFreed(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		s.stopDocker()
		s.docker.Start()
		s.host.MustGangway("repair")
		wantText(t, s.host.MustGangway("ls"), "waiting")
		s.docker.RemovePause(webAlloc)
		s.host.MustGangway("repair")
		s.wantNoTraceOf(s.web)
	})
}

// Nomad removes a pause container that is stopped before it makes the next.
func TestDockerAllocationKeepsItsAddressBetweenPauseContainers(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.stopDocker()
	s.docker.RemovePause(webAlloc)
	s.docker.Start()
	startWatcher(t, s.host)
	rig.Eventually(t, kernelPatience, func() error {
		if asked := s.docker.Asked(); asked < 3 { // a round has two questions
			return fmt.Errorf("the watcher has asked %d times", asked)
		}
		return nil
	})
	address := s.web.IPv4
	s.newPause()
	if s.web.MustAdd(mynet, webJob...); s.web.IPv4 != address {
		t.Errorf("it has %s, and had %s", s.web.IPv4, address)
	}
	s.wantWorking(s.web, 8080)
}

// When CHECK fails, Nomad replaces the pause container and sends ADD.
func TestDockerTaskIsNeverPartedFromItsNetwork(t *testing.T) {
	t.Parallel()
	const tuning = `{"type": "tuning", "mtu": 1300}`
	for name, tc := range map[string]struct {
		conflist, damage, says string
	}{
		"tuning follows":            {rig.Conflist("mynet", ipamDual+`, "repairOnCheck": true`, tuning), "", "tuning"},
		"tuning follows the names":  {chainOf(bridgeEntry, firewallEntry, portmapEntry, tuning), "", "tuning"},
		"the reference's follows":   {rig.Conflist("mynet", ipamDual+`, "repairOnCheck": true`, firewallEntry), "", "firewall"},
		"nothing says what follows": {mendingMynet, "rm /var/lib/cni/results/*", "/var/lib/cni/results"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newDockerSite(t, tc.conflist)
			s.host.Run("sh", "-c", tc.damage)
			s.restartDocker()
			wantText(t, s.host.Gangway("repair").String(), "exit 1", tc.says)
			s.host.Diagnose().Want("fault", "docker", tc.says, "nomad alloc stop")
			wantCNIError(t, s.web.Check(tc.conflist, webJob...), tc.says)
			s.wantDetached()

			s.docker.RemovePause(webAlloc)
			s.newPause()
			s.wantRefused(s.web, tc.conflist, webJob, "main-"+webAlloc)
			s.docker.Stop()
			s.wantRefused(s.web, tc.conflist, webJob, "Docker")

			t.Log("after a reboot no task runs yet")
			s.reboot()
			s.docker.Start()
			s.newPause()
			s.web.MustAdd(tc.conflist, webJob...)
			s.wantWorking(s.web, 8080)
		})
	}
}

func TestDockerSandboxWaitsForItsTask(t *testing.T) {
	s := newDockerSite(t, mendingMynet)
	s.restartDocker()
	s.newPause() // "docker restart" of the pause container alone
	wantText(t, s.host.Gangway("repair").String(), "exit 1", "main-"+webAlloc)
	wantCNIError(t, s.web.Check(s.conflist, webJob...), "main-"+webAlloc)
	s.wantDetached()
	s.docker.StartTask(webAlloc)
	s.host.MustGangway("repair")
	s.wantBack()
}

func TestDockerSandboxIsLeftAloneByAPlainCHECK(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.restartDocker()
	if err := s.web.Check(mynet, webJob...); err == nil {
		t.Error("CHECK passed")
	}
	s.wantDetached()
}

func TestDockerSandboxGetsASecondTry(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		s.restartDocker()
		s.web.Sh("ip link add eth0 type bridge")
		wantText(t, s.host.Gangway("repair").String(), "exit 1", "eth0")
		wantText(t, s.host.MustGangway("ls"), "waiting")
		s.web.Sh("ip link del eth0")
		s.host.MustGangway("repair")
		s.wantBack()
	})
}

func TestDockerSandboxComesBackUnderItsPolicy(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		s.reboot()
		s.host.WritePolicy("web.json", fmt.Sprintf(`{"policies": [{"name": "web", "select": {"namespace": "default", "job": "web"},
			"ingress": [{"from": [{"cidr": "%s/32"}, {"cidr": "%s/128"}]}]}]}`, s.client.IPv4, s.client.IPv6))
		s.startDocker()
		s.web.MustCheck(s.conflist, webJob...)
		s.wantBack()
		s.lan.Client("other").Blocked(s.host.Port(8080)...)
	})
}

func TestWhatLeavesARebootUncovered(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.web.Serve(80)
	s.host.HideInEtc("systemd")
	s.host.Sh("mkdir -p /etc/nomad.d /run/bin /run/conf")
	install := func(flags ...string) string {
		return s.host.Gangway(append([]string{"install", "--no-watcher", "--dir", "/run/bin", "--conf-dir", "/run/conf"}, flags...)...).Stderr
	}
	wantText(t, install(), s.host.Diagnose().Want("note", "reboot", "repair --watch").Remedy, "/run/bin has no plugin named bridge")
	said := install("--drop-in")
	wantText(t, said, s.host.Diagnose().Want("note", "reboot", "Nomad 1.6").Message)
	wantNoText(t, said, "named bridge")

	s.host.WriteFile("/etc/systemd/system/multi-user.target.wants/gangway-repair.service", "")
	wantNoText(t, install(), "reboot")
	s.host.Diagnose().WantNone()

	s.host.Run("mv", "/run/docker.sock", "/run/other.sock")
	s.host.Diagnose().Want("note", "reboot", "DOCKER_HOST")
	wantNoText(t, s.host.Run("env", "DOCKER_HOST=unix:///run/other.sock", rig.Gangway(t), "doctor"), "DOCKER_HOST")
	s.host.Run("mv", "/run/other.sock", "/run/docker.sock")

	s.docker.StartPause("tuned", otherAlloc).MustAdd(rig.Conflist("mynet", ipamDual, `{"type": "tuning"}`))
	s.host.Diagnose().Want("note", "reboot", "0b0b0b0b", "tuning")
	wantText(t, install(), "0b0b0b0b", "tuning")
}

func TestRebootLeavesTheReferencesAllocationsUncovered(t *testing.T) {
	s := &dockerSite{site: newSite(t)}
	s.host.HideInEtc("systemd")
	s.host.Sh("mkdir -p /etc/nomad.d /run/bin /run/conf")
	s.docker = s.host.Docker()
	s.web = s.docker.StartPause("web", webAlloc)
	s.web.MustAdd(chainOf(bridgeEntry))
	s.docker.StartTask(webAlloc)
	note := s.host.Diagnose().Want("note", "reboot", "0a0a0a0a", "--drop-in")
	wantText(t, s.host.Gangway("install", "--dir", "/run/bin", "--conf-dir", "/run/conf").Stderr, note.Message)

	s.docker.StopAll()
	s.startDocker()
	s.host.Diagnose().Want("fault", "docker", "nomad alloc stop "+webAlloc)
}
