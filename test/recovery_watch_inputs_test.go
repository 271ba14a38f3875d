package test

import (
	"fmt"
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
