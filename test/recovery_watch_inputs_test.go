package test

import (
	"fmt"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestWatcherConvergesOnThePolicyFiles(t *testing.T) {
	s := newTenancy(t)
	s.host.WritePolicy("jobs.json", policyRecipe(t, "tenants"))
	db, other := s.job("team-a", "db"), s.job("team-b", "web")
	s.host.Sh("mkdir -p /run/site/closed /run/site/open; cp -r %s /run/site/closed; mkdir /run/site/open/policy.d", rig.PolicyDir)
	w := startWatcher(t, s.host)
	await := func(after string, open bool) {
		t.Helper()
		rig.Eventually(t, kernelPatience, func() error {
			if _, err := other.Ask(rig.UDP(db.IPv4, 80), 300*time.Millisecond); (err == nil) != open {
				return fmt.Errorf("after %s: want open: %t, got %w", after, open, err)
			}
			return nil
		})
	}

	w.awaitSleep()
	w.Signal(syscall.SIGSTOP)
	s.host.Run("rm", "-r", rig.PolicyDir)
	s.job("team-a", "late")
	other.Reaches(rig.UDP(db.IPv4, 80), db.Name)
	s.host.Run("cp", "-r", "/run/site/closed/policy.d", rig.PolicyDir)
	w.Signal(syscall.SIGCONT)
	await("the same files came back", false)

	for _, step := range []struct {
		script string
		open   bool
	}{
		{"ln -s open /run/site/release; ln -s site/release /run/current; rm -r " + rig.PolicyDir + "; ln -s /run/current/policy.d " + rig.PolicyDir, true},
		{"ln -s closed /run/site/next; mv -T /run/site/next /run/site/release", false},
		{"ln -s site/open /run/next; mv -T /run/next /run/current", true},
		{"mount --bind /run/site/closed /run/site/open", false},
	} {
		w.awaitSleep()
		s.host.Run("sh", "-ec", step.script)
		await(step.script, step.open)
	}
}

func TestWatcherSetsUpInstalledNetworks(t *testing.T) {
	s := newSite(t)
	s.host.OwnEtc()
	const dir = "/var/lib/net.d"
	for name, keys := range map[string]string{
		"own":   `"ipam": {"subnet": "172.22.0.0/24"}`,
		"named": `"bridge": "br0", "isGateway": true, "ipam": {"subnet": "172.23.0.0/24"}`,
	} {
		s.host.WriteFile("/run/"+name+".conflist", rig.Conflist(name, keys))
		s.host.MustGangway("install", "--no-watcher", "--dir", "/var/lib/bin", "--conflist", "/run/"+name+".conflist", "--conf-dir", dir)
	}
	s.host.WriteFile(dir+"/broken.conflist", "{")
	s.host.WriteFile(dir+"/clash.conflist", rig.Conflist("clash", fmt.Sprintf(`"ipam": {"subnet": %q}`, rig.LAN4)))
	w := startWatcher(t, s.host)
	// As Consul would, as soon as the watcher is ready.
	s.host.MustDo(func() error {
		listener, err := net.Listen("tcp", "172.22.0.1:53")
		if err != nil {
			return err
		}
		return listener.Close()
	})
	wantNoText(t, s.host.Run("ip", "link"), "br0", "gw-clash")

	s.host.WriteFile(dir+"/later.conflist", rig.Conflist("later", `"ipam": {"subnet": "172.24.0.0/24"}`))
	w.awaitText("applied: network later")
	s.wantWorking(s.attach("web", s.host.ReadFile(dir+"/own.conflist"), rig.Publish(8080, 80)), 8080)
}

func TestDoctorFindsTheWatcher(t *testing.T) {
	s := newSite(t)
	s.host.MustGangway("install", "--dir", "/var/lib/bin")
	s.host.Diagnose().Want("note", "watcher")
	w := startWatcher(t, s.host)
	s.host.Diagnose().WantNone()

	w.awaitSleep()
	s.host.Run("rm", "-r", "/run/gangway")
	w.awaitSleep()
	s.host.Diagnose().WantNone()
	w.Kill()
	s.host.Diagnose().Want("note", "watcher")
}
