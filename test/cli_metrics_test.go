package test

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// sample returns the value of the one line of a metric that has each of labels.
func sample(t *testing.T, page, name string, labels ...string) float64 {
	t.Helper()
	lines := slices.DeleteFunc(regexp.MustCompile(`(?m)^gangway_`+name+`[{ ].*$`).FindAllString(page, -1), func(line string) bool {
		return slices.ContainsFunc(labels, func(label string) bool { return !strings.Contains(line, label) })
	})
	if len(lines) != 1 {
		t.Fatalf("%d lines of %s have %q:\n%s", len(lines), name, labels, page)
	}
	value, err := strconv.ParseFloat(lines[0][strings.LastIndex(lines[0], " ")+1:], 64)
	if err != nil {
		t.Fatal(err)
	}
	return value
}

func TestMetricsCountTrafficAndDropsFromTheWorkloadsSide(t *testing.T) {
	s := newSite(t)
	s.host.WritePolicy("db.json", `{"policies": [{"name": "db", "select": {"namespace": "data"}, "ingress": []}]}`)
	web := s.attach("web", mynet, rig.Job("default", `a "web"\`))
	db := s.attach("db", mynet, rig.Job("data", "db"))
	const job = `workload="a \"web\"\\"`
	before := s.host.MustGangway("metrics")

	// Nothing listens there, so hardly anything comes back.
	web.Sh("head -c 100000 /dev/zero | socat -u -b 1000 - UDP4-SENDTO:%s:9", s.internet.IPv4)
	web.Blocked(db.Port(80)...)
	after := s.host.MustGangway("metrics")
	grown := func(name string, labels ...string) float64 {
		return sample(t, after, name, labels...) - sample(t, before, name, labels...)
	}
	if sent, received := grown("workload_transmit_bytes_total", job), grown("workload_receive_bytes_total", job); sent < 100000 || received >= 100000 {
		t.Errorf("web sent %v bytes and received %v", sent, received)
	}
	if packets := grown("workload_transmit_packets_total", job); packets < 100 {
		t.Errorf("web sent %v packets", packets)
	}
	const drops = "workload_policy_drops_total"
	if in, out := grown(drops, `container="db"`, `"ingress"`), grown(drops, `container="db"`, `"egress"`); in == 0 || out != 0 || grown(drops, job, `"ingress"`) != 0 {
		t.Errorf("db had %v drops in and %v out:\n%s", in, out, after)
	}
}

func TestMetricsCountAddressesAndEvents(t *testing.T) {
	s := newSite(t)
	conflist := mynetOfSize(3)
	s.attach("web", conflist, rig.Publish(8080, 80))
	s.lose(s.attach("gone", conflist, rig.Publish(9090, 80)), s.attach("lost", conflist))
	s.wantRefused(s.host.Container("greedy"), conflist, sending(rig.Publish(8080, 80)), "8080")
	s.host.MustGangway("detach", "lost")
	s.lose(s.attach("heir", conflist, rig.Publish(9090, 80)))
	s.flushRuleset()
	s.host.MustGangway("repair")

	// Reading holds up no ADD, and so waits for none either.
	s.holdLock("/run/gangway/lock")
	page := s.host.MustGangway("metrics")
	for metric, want := range map[string]float64{
		"addresses_used": 2, "addresses_reclaimable": 1, "addresses_free": 1,
		`attachments state="alive"`: 1, `attachments state="dead"`: 1,
		`failures_total "ADD"`: 1, `failures_total "DEL"`: 0, `failures_total "repair"`: 0,
		"reclaims_total": 1, "repairs_total": 1,
	} {
		if words := strings.Fields(metric); sample(t, page, words[0], words[1:]...) != want {
			t.Errorf("%s is not %v:\n%s", metric, want, page)
		}
	}
}

// The manual's alert on repairs must not go off for work that runtimes ask for.
func TestMetricsCountOnlyDamageAsRepairs(t *testing.T) {
	s := newSite(t)
	wantRepairs := func(after string, want float64) {
		t.Helper()
		if got := sample(t, s.host.MustGangway("metrics"), "repairs_total"); got != want {
			t.Fatalf("%v repairs after %s, want %v", got, after, want)
		}
	}
	s.attach("web", mynet, rig.Publish(8080, 80))
	checked := mynetWith(ipamDual, `"macspoofchk": true`)
	s.attach("checked", checked).MustDel(checked)
	wantRepairs("the last DEL with macspoofchk", 0)
	s.attach("isolated", mynetWith(ipamDual, `"portIsolation": true`, `"ingressPolicy": "open"`))
	wantRepairs("a change of the conflist", 0)
	s.passThrough()
	s.attach("renamed", strings.Replace(othernet, "othernet", "renamed", 1))
	wantRepairs("a network's new name", 0)

	s.flushRuleset()
	s.attach("next", mynet)
	wantRepairs("a flush of gangway's table and of iptables", 1)
}

func TestWatcherLogsEachRepairOnce(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	heard := s.host.Syslog()
	startWatcher(t, s.host)
	s.host.Sh("ip link set %s down", attachmentName(web.ID))
	rig.Eventually(t, kernelPatience, func() error {
		if page := s.host.MustGangway("metrics"); sample(t, page, "repairs_total") != 1 {
			return fmt.Errorf("no repair yet:\n%s", page)
		}
		return nil
	})
	// Under systemd its output goes to the journal too, so syslog must not hear of it.
	wantNoText(t, strings.Join(heard(), "\n"), "repaired")
	s.wantWorking(web, 8080)
}
