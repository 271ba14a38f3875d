package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// A watcher is a running "gangway repair --watch".
type watcher struct {
	*rig.Process
	t    testing.TB
	host *rig.Host
}

func startWatcher(t testing.TB, host *rig.Host, flags ...string) watcher {
	t.Helper()
	host.WriteFile("/run/watch/log", "")
	w := watcher{host.Start(exec.Command("sh", append([]string{"-c", `exec "$0" repair --watch "$@" >>/run/watch/log 2>&1`, rig.Gangway(t)}, flags...)...)), t, host}
	w.awaitText("watching")
	return w
}

func (w watcher) said() string { return w.host.ReadFile("/run/watch/log") }

// awaitText waits until the watcher has said text, and then forgets all that it said.
func (w watcher) awaitText(text string) {
	w.t.Helper()
	rig.Eventually(w.t, kernelPatience, func() error {
		if said := w.said(); !strings.Contains(said, text) {
			return fmt.Errorf("no %q in: %s", text, said)
		}
		return nil
	})
	w.host.WriteFile("/run/watch/log", "")
}

// proc reads each match of a pattern in the watcher's /proc folder.
func (w watcher) proc(pattern string, read func(string) (string, error)) string {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/%s", w.Cmd.Process.Pid, pattern))
	if len(paths) == 0 {
		w.t.Fatalf("the watcher has ended: %s", w.said())
	}
	var all string
	for _, path := range paths {
		text, _ := read(path)
		all += text + "\n"
	}
	return all
}

var (
	contextSwitches = regexp.MustCompile(`ctxt_switches:\s+\d+|State:\s+\S`)
	// heldLock leaves out the lock that says that the watcher runs.
	heldLock = regexp.MustCompile(`(?m)^/run/gangway/[^/\n]+$`)
)

// awaitSleep waits until no thread of the watcher has run for longer than it gathers events.
func (w watcher) awaitSleep() {
	w.t.Helper()
	sample := func() string {
		return fmt.Sprint(contextSwitches.FindAllString(w.proc("task/*/status", func(path string) (string, error) {
			text, err := os.ReadFile(path)
			return string(text), err
		}), -1))
	}
	rig.Eventually(w.t, kernelPatience, func() error {
		before := sample()
		time.Sleep(500 * time.Millisecond)
		if sample() != before || strings.ContainsAny(before, "RD") || heldLock.MatchString(w.proc("fd/*", os.Readlink)) {
			return errors.New("the watcher keeps running, or holds a lock")
		}
		return nil
	})
}

func TestWatcherMends(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("iptables -F")
	w := startWatcher(t, s.host, "--json") // which has every fault
	s.wantWorking(web, 8080)
	for _, d := range hostDamages {
		w.awaitSleep()
		s.host.WriteFile("/run/watch/log", "")
		s.inflict(d, web)
		w.awaitText(d.said)
		s.wantWorking(web, 8080)
	}
	w.awaitSleep()
	s.host.Sh("nft add element inet gangway ports4 '{ tcp . 7070 : %s . 80 }'", web.IPv4)
	w.awaitText("host port 7070/tcp has no live owner")
	s.client.Blocked(s.host.Port(7070)...)

	w.awaitSleep()
	wantNoText(t, w.proc("fd/*", os.Readlink), "net:", "/run/netns")
	w.Signal(syscall.SIGTERM)
	if out := w.Wait(); out.ExitCode != 0 {
		t.Errorf("after SIGTERM: %v %s", out, w.said())
	}
}

func TestWatcherLetsOrdinaryWorkPass(t *testing.T) {
	s := newSite(t)
	s.host.Sh("iptables-legacy -P FORWARD DROP")
	s.attach("far", othernet)
	s.idleWith(mynet)
	w := startWatcher(t, s.host)
	w.awaitSleep()
	// Any full repair would mend this, and the kernel does not report it.
	const tripwire = "ipv4/conf/gw-othernet/accept_redirects"
	s.host.SetSysctl(tripwire, "1")

	for i := range 3 {
		c := s.attach(fmt.Sprint("c", i), mynet, rig.Publish(8080, 80))
		s.wantWorking(c, 8080)
		w.awaitSleep()
		c.MustDel(mynet)
	}
	s.host.Sh("nft add table inet someone; iptables -t nat -N SOMEONE; iptables-legacy -S; ip route add 203.0.113.0/24 dev eth0; ip route del 203.0.113.0/24")
	w.awaitSleep()
	if said := w.said(); said != "" || s.host.Sysctl(tripwire) != "1" {
		t.Fatalf("the watcher ran a repair: %s", said)
	}
	s.host.Sh("iptables -F")
	w.awaitText("accept_redirects")
}

func TestWatcherRestsBesideAFaultItCannotMend(t *testing.T) {
	s := newSite(t)
	s.attach("far", othernet)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Sh("ip link del gw-othernet; ip link add gw-othernet type veth")
	w := startWatcher(t, s.host)
	w.awaitSleep()
	s.host.Sh("nft flush ruleset")
	w.awaitText("inet gangway is missing")
	s.wantWorking(web, 8080)
	w.awaitSleep()
}

func TestWatcherWritesNothingAfterALaterRelease(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	w := startWatcher(t, s.host)
	w.awaitSleep()
	s.host.Sh(`sed -i -E 's/"release": ?"[^"]*"/"release":"99.0.0"/' /run/gangway/plan-*.json; nft flush ruleset`)
	w.awaitText("gangway 99.0.0 has changed this host")
	wantNoText(t, s.host.Nft("ruleset"), "gangway")
	s.host.MustGangway("repair")
	s.wantWorking(web, 8080)
}
