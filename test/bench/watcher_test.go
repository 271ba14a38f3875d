//go:build bench

package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

type measuredWatcher struct {
	*station
	process *rig.Process
}

// watchedStation returns a host with some containers, and the last of them.
func watchedStation(t *testing.T, containers int) (w measuredWatcher, last *box) {
	w.station = newStation(t, ours)
	for range containers {
		last = w.box(1, "tcp")
		w.run("ADD", last)
	}
	w.process = w.host.Start(exec.Command("sh", "-c", `exec "$0" repair --watch >/run/watcher.log 2>&1`, rig.Gangway(t)))
	rig.Eventually(t, time.Minute, func() error { return w.host.Try("grep", "watching", "/run/watcher.log").CNIError() })
	return w, last
}

// spent waits until the watcher sleeps, and returns the processor time that it has used.
func (w measuredWatcher) spent() time.Duration {
	for before := time.Duration(-1); ; time.Sleep(300 * time.Millisecond) {
		var now time.Duration
		paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", w.process.Cmd.Process.Pid)) // only a bad pattern fails
		for _, path := range paths {
			text, _ := os.ReadFile(path) // a thread may have ended
			now += time.Duration(max(numberAfter("", string(text)), 0))
		}
		if now == 0 {
			w.t.Fatalf("the watcher has ended: %s", w.host.ReadFile("/run/watcher.log"))
		}
		if now == before {
			return now
		}
		before = now
	}
}

// TestWatcherAfterAFlush counts from the end of nft, to the first answer through the rules that have come back.
func TestWatcherAfterAFlush(t *testing.T) {
	w, b := watchedStation(t, 10)
	b.Serve(b.ports[0].ContainerPort)
	port := rig.TCP(w.host.IPv4, b.ports[0].HostPort)
	var took samples
	for range min(*rounds, 20) {
		w.spent()
		w.host.Run("nft", "flush", "ruleset")
		for began := time.Now(); ; time.Sleep(time.Millisecond) {
			if _, err := w.client.Ask(port, 5*time.Millisecond); err == nil {
				took = append(took, ms(time.Since(began)))
				break
			} else if time.Since(began) > time.Minute {
				t.Fatal(err)
			}
		}
	}
	other("The watcher, with 10 containers: from a flush until a published port answers, median and slowest", "%.0f ms, %.0f ms", took.median(), took.quantile(1)).
		under(50, took.median(), "ms")
}

func TestWatcherBesideAnAdd(t *testing.T) {
	w, _ := watchedStation(t, 250)
	var spent samples
	for range min(*rounds, 20) {
		b := w.box(1, "tcp")
		before := w.spent()
		w.run("ADD", b)
		spent = append(spent, ms(w.spent()-before))
	}
	other("The watcher, with 250 containers: its processor time for an ADD", "%.1f ms", spent.median()).under(10, spent.median(), "ms")
}
