package test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// byNomad makes a call come from a program that is called nomad.
func byNomad(host *rig.Host, call rig.Call) rig.Call {
	host.WriteFile("/run/nomad", "#!/bin/sh\n\"$1\"\nexit\n")
	host.Run("chmod", "+x", "/run/nomad")
	call.Wrapper = []string{"/run/nomad"}
	return call
}

func TestResumeThatIsKilledIsTakenAgain(t *testing.T) {
	s := newDockerSite(t, mendingMynet)
	midway := 0
	for n := 1; ; n += 7 {
		s.restartDocker()
		check := s.host.StartPaused(s.host.Command(s.web.Call("CHECK", s.conflist, webJob...)), rig.NetlinkRequest, n)
		if !check.Stopped {
			break
		}
		check.Kill()
		if has := networkOf(s.web); has != "" && has != s.had {
			midway++
		}
		s.host.MustGangway("repair")
		s.wantBack()
	}
	if midway == 0 {
		t.Error("no kill left half a link")
	}
}

func TestResumeKeepsTheNetworksLatestSettings(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.web.Serve(80)
	s.attach("probe", mynet).ReachesAll(s.web.Port(80), "web")
	strict := mynetWith(ipamDual, `"portIsolation": true`)
	for i, lose := range []func(){s.stopDocker, s.reboot} {
		s.attach(fmt.Sprint("before", i), strict)
		lose()
		s.startDocker()
		s.host.MustGangway("repair")
		s.wantBack()
		wantText(t, s.host.Run("bridge", "-details", "link", "show", "dev", attachmentName(webAlloc)), "isolated on")
	}
}

func TestResumeWithAnIPAMPlugin(t *testing.T) {
	s := newDockerSite(t, mynetWith(`"ipam": {"type": "static", "addresses": [{"address": "172.22.0.9/24"}]}`))
	s.restartDocker()
	s.host.MustGangway("repair")
	s.wantBack()

	t.Log("the plugin now gives another address")
	s.restartDocker()
	s.host.WriteFile("/run/static", `#!/bin/sh
		[ $CNI_COMMAND != ADD ] || echo '{"cniVersion": "1.1.0", "ips": [{"address": "172.22.0.10/24"}]}'`)
	static := rig.ReferenceDir(t) + "/static"
	s.host.Sh("chmod +x /run/static; mount --bind /run/static %q", static)
	wantText(t, s.host.Gangway("repair").String(), "exit 1", "172.22.0.10", "nomad alloc stop")
	s.wantDetached()
	s.host.Run("umount", static)
	s.host.MustGangway("repair")
	s.wantBack()
}

// A group's exec tasks are not Docker's, and run on when it restarts.
func TestResumeLeavesAnExecTaskItsNetwork(t *testing.T) {
	s := newDockerSite(t, mendingMynet)
	task := s.web.Start(exec.Command("sleep", "600"))
	s.docker.StopAll()
	s.web.Destroy()
	s.startDocker()
	wantText(t, s.host.Gangway("repair").String(), "exit 1", "earlier network namespace")
	s.host.Diagnose().Want("fault", "docker", "nomad alloc stop")
	s.wantDetached()
	task.Kill()
	s.host.MustGangway("repair")
	s.wantBack()
}

func TestWaitingAllocationOutlastsTheSweep(t *testing.T) {
	s := newDockerSite(t, mynetWith(ipamV4))
	s.stopDocker()
	for i := range 70 {
		c := s.host.Container(fmt.Sprint("brief", i))
		c.MustAdd(s.conflist)
		c.Destroy()
	}
	wantNoText(t, s.host.MustGangway("ls"), "brief0 ")
	s.startDocker()
	s.host.MustGangway("repair")
	s.wantBack()
}

func TestWaitingAllocationGivesItsAddressToItsReplacement(t *testing.T) {
	fixed := rig.Arg("IP", "172.22.0.53")
	s := newDockerSite(t, mynetWith(ipamV4), fixed)
	s.restartDocker()
	next := s.docker.StartPause("next", otherAlloc)
	_, err := s.host.Invoke(byNomad(s.host, next.Call("ADD", s.conflist, fixed, rig.Job("default", "other"))))
	wantCNIError(t, err, "is kept for job default/web")
	s.mustInvoke(byNomad(s.host, next.Call("ADD", s.conflist, fixed, rig.Job("default", "web"))))
	s.host.MustGangway("repair")
	s.wantDetached()
	wantText(t, networkOf(next), "172.22.0.53/")
}

func TestWaitingAllocationIsUninstalled(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.stopDocker()
	s.host.MustGangway("uninstall")
	s.wantNoTraceOf(s.web)
}

// After "job stop" and "job run", the old task may run on for its shutdown_delay.
func TestFixedAddressIsAwaitedFromAJobThatStops(t *testing.T) {
	fixed := rig.Arg("IP", "172.22.0.53")
	s := newDockerSite(t, mynetWith(ipamV4), fixed)
	task := s.web.Start(exec.Command("sleep", "600"))
	next := s.docker.StartPause("next", otherAlloc)
	call := byNomad(s.host, next.Call("ADD", s.conflist, fixed, rig.Job("default", "web")))

	// An ADD that does not wait has ended long before it takes so many locks.
	add := s.host.StartPaused(s.host.Command(call), rig.LockCall, 40)
	if !add.Stopped || !strings.Contains(networkOf(s.web), "172.22.0.53/") {
		t.Fatalf("the ADD did not wait for the task: %v", add.Finish())
	}
	task.Kill()
	if err := add.Finish().CNIError(); err != nil {
		t.Fatal(err)
	}
	wantText(t, networkOf(next), "172.22.0.53/")
}

func TestResumeKeepsTheBandwidthLimits(t *testing.T) {
	s := newDockerSite(t, limited, rig.Capability("bandwidth", map[string]int{"ingressRate": 8_000_000, "egressRate": 16_000_000}))
	s.restartDocker()
	s.host.MustGangway("repair")
	s.wantBack()
	wantText(t, s.host.Run("tc", "qdisc")+s.web.Run("tc", "qdisc"), "rate 8Mbit", "rate 16Mbit")
	s.web.MustDel(s.conflist)
	wantNoText(t, s.host.Run("tc", "qdisc"), "rate ")
}

// Nomad replaces a pause container that is stopped, or whose CHECK failed, and sends ADD.
func TestNomadsADDSupersedesTheAllocationsOwnLink(t *testing.T) {
	t.Parallel()
	for name, replacePause := range map[string]func(*dockerSite){
		"the watcher comes first": func(s *dockerSite) {
			s.lose(s.web)
			s.newPause()
			s.host.MustGangway("repair")
			s.wantBack()
		},
		"the old namespace lingers": func(s *dockerSite) {
			s.linger(s.web)
			s.newPause()
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachDockerSite(t, func(t *testing.T, s *dockerSite) {
				address := s.web.IPv4
				s.docker.StopAll()
				replacePause(s)
				if s.web.MustAdd(s.conflist, webJob...); s.web.IPv4 != address {
					t.Errorf("it has %s, and had %s", s.web.IPv4, address)
				}
				s.wantRefused(s.web, s.conflist, webJob, "already attached")
				s.wantWorking(s.web, 8080)
			})
		})
	}
}

func TestNomadsADDLeavesAnExecTaskItsNetwork(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.web.Start(exec.Command("sleep", "600"))
	s.docker.StopAll()
	s.web.Destroy()
	s.newPause()
	s.wantRefused(s.web, s.conflist, webJob, "already attached")
}

// After "systemctl stop docker", systemd starts dockerd again for whoever connects to its socket.
func TestStoppedDockerIsNotStarted(t *testing.T) {
	s := newDockerSite(t, mynet)
	s.restartDocker()
	s.host.Run("mkdir", "-p", "/run/systemd/system")
	s.host.MustGangway("repair")
	s.host.MustGangway("gc")
	s.host.Diagnose().Want("note", "docker", "waiting")
	if asked := s.docker.Asked(); asked > 0 {
		t.Errorf("with no dockerd running, its socket got %d questions", asked)
	}
	s.host.Sh(`ln -s "$(command -v sleep)" /run/dockerd`)
	s.host.Start(&exec.Cmd{Path: "/run/dockerd", Args: []string{"sleep", "600"}})
	s.host.MustGangway("repair")
	s.wantBack()
}
