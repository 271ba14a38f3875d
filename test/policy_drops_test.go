package test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const closedDB = `{"policies": [
	{"name": "db-in", "select": {"namespace": "shop", "job": "db"}, "ingress": [{"from": [{"sameNamespace": true}]}]},
	{"name": "db-out", "select": {"namespace": "shop", "job": "db"}, "egress": []}]}`

func TestDropsNamesEachRefusedConnection(t *testing.T) {
	s := newTenancy(t)
	db, web, other := s.job("shop", "db"), s.job("shop", "web"), s.job("blog", "web")
	s.host.Serve(4646)
	open := other.Dial(rig.TCP(db.IPv4, 53))
	s.apply(closedDB)
	w := startWatcher(t, s.host)
	all, asJSON, filtered := s.host.Drops(), s.host.Drops("--json"), s.host.Drops("--workload", "blog/*", "--port", "80/udp", "--address", "::/0")

	web.ReachesAll(db.Port(80), db.Name)
	other.Blocked(db.Port(80)...)
	for _, target := range db.Port(80) {
		client := map[bool]netip.Addr{false: other.IPv4, true: other.IPv6}[target.Addr().Is6()]
		line := fmt.Sprintf("refused blog/web (%s) -> shop/db (%s) port 80/%s: ingress under db-in", client, target.Addr(), target.Protocol)
		all.Await(line)
		rig.Eventually(t, kernelPatience, func() error {
			if !strings.Contains(w.said(), line+"\n") {
				return fmt.Errorf("the watcher has not logged %q: %s", line, w.said())
			}
			return nil
		})
	}
	s.client.Blocked(rig.TCP(s.host.IPv4, s.ports[db]))
	all.Await(fmt.Sprintf("refused %s -> shop/db (%s) port 80/tcp", s.client.IPv4, db.IPv4))
	db.Blocked(rig.TCP(s.host.IPv4, 4646))
	all.Await(fmt.Sprintf("refused shop/db (%s) -> host (%s) port 4646/tcp: egress under db-out", db.IPv4, s.host.IPv4))
	if _, err := open.Ask(300 * time.Millisecond); err == nil {
		t.Error("a forbidden connection goes on")
	}
	all.Await("refused blog/web", "port 53/tcp")
	wantNoText(t, strings.Join(all.Lines(), "\n"), "shop/web", "left out")

	var drop struct {
		Time           time.Time
		Direction      string
		Client, Server struct{ Name, Address, Network, ContainerID string }
		Policies       []string
	}
	line := asJSON.Await(`"port":4646`)
	if err := json.Unmarshal([]byte(line), &drop); err != nil || drop.Time.IsZero() || drop.Client.ContainerID == "" {
		t.Errorf("got %s and %v", line, err)
	}
	wantText(t, fmt.Sprint(drop), "egress {shop/db "+db.IPv4.String()+" mynet", "{host ", "[db-out]")
	filtered.Await(db.IPv6.String(), "port 80/udp")
	wantNoText(t, strings.Join(filtered.Lines(), "\n"), "/tcp", db.IPv4.String())

	t.Log("without --follow it ends, and there is room for six listeners")
	wantText(t, s.host.Gangway("drops", "--for", "10ms").String(), "for 10ms", "exit 0")
	s.host.Drops()
	s.host.Drops()
	wantText(t, s.host.Gangway("drops").String(), "all have a listener", "exit 1")
}

func TestDropsBoundsAScan(t *testing.T) {
	s := newTenancy(t)
	db, scanner, other := s.job("shop", "db"), s.job("blog", "scanner"), s.job("blog", "web")
	s.apply(closedDB)
	w := startWatcher(t, s.host)
	drops := s.host.Drops()
	other.Blocked(rig.UDP(db.IPv4, 53))
	w.awaitText("blog/web")

	const ports = 3000
	scanner.ReachesAll(other.Port(80), other.Name)
	scanner.Run("ip", "neighbour", "replace", db.IPv4.String(), "dev", "eth0", "lladdr", strings.Fields(db.Run("ip", "-brief", "link", "show", "eth0"))[2]) // or packets would overflow the queue for ARP
	scanner.MustDo(func() error {
		socket, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer socket.Close()
		for port := uint16(1); port <= ports && err == nil; port++ {
			_, err = socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(db.IPv4, port))
		}
		return err
	})
	// accounted returns the scan's packets that a text shows, and those that it says are left out.
	accounted := func(text string) (shown, leftOut int) {
		for _, match := range regexp.MustCompile(`left out (\d+)`).FindAllStringSubmatch(text, -1) {
			count, _ := strconv.Atoi(match[1])
			leftOut += count
		}
		return strings.Count(text, "refused blog/scanner"), leftOut
	}
	rig.Eventually(t, kernelPatience, func() error {
		if shown, leftOut := accounted(strings.Join(drops.Lines(), "\n")); shown+leftOut != ports || shown == 0 || leftOut == 0 {
			return fmt.Errorf("of %d packets, drops shows %d and leaves out %d", ports, shown, leftOut)
		}
		return nil
	})

	t.Log("the scan has not used up the watcher's log")
	other.Blocked(rig.UDP(db.IPv4, 80))
	rig.Eventually(t, kernelPatience, func() error {
		if !strings.Contains(w.said(), "blog/web") {
			return fmt.Errorf("the watcher said only: %s", w.said())
		}
		return nil
	})
	if err := w.Cmd.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	rig.Eventually(t, kernelPatience, func() error {
		if shown, leftOut := accounted(w.said()); shown != 20 || leftOut != ports-20 {
			return fmt.Errorf("of %d packets, the watcher logs %d and leaves out %d", ports, shown, leftOut)
		}
		return nil
	})
}

func TestAuditChangesNoVerdict(t *testing.T) {
	s := newTenancy(t)
	db, web, backup := s.job("shop", "db"), s.job("shop", "web"), s.job("shop", "backup")
	db.Serve(5432)
	recipe := policyRecipe(t, "database")
	s.apply(recipe)
	drops := s.host.Drops("--audit")
	web.Reaches(rig.TCP(db.IPv4, 5432), db.Name)
	backup.ReachesAll(db.Port(5432), db.Name)
	s.client.ReachesAll(s.published(db), db.Name)
	drops.Await("would refuse shop/backup", "-> shop/db", "port 5432/tcp: ingress under database")
	drops.Await("would refuse "+s.client.IPv4.String(), "port 80/tcp")
	wantNoText(t, strings.Join(drops.Lines(), "\n"), "shop/web")

	t.Log("nothing calls it enforced")
	wantText(t, s.host.MustGangway("ls"), "database(audit)", "0/0")
	wantText(t, s.host.MustGangway("status"), "policies  none", "audited   database")
	wantNoText(t, s.host.MustGangway("metrics")+s.host.MustGangway("doctor", "--port", fmt.Sprint(s.ports[db])), "database")
	s.host.MustGangway("doctor", "--from", "shop/backup", "--to", "shop/db:5432")

	t.Log("a job keeps an address that it gave itself")
	own := netip.MustParseAddr("172.22.0.99")
	backup.Run("ip", "address", "add", own.String()+"/24", "dev", "eth0")
	web.Reaches(rig.TCP(own, 80), backup.Name)

	t.Log("a saved ruleset is the same")
	s.host.Sh("nft list ruleset >/run/saved && nft flush ruleset && nft -f /run/saved")
	wantNoText(t, s.host.MustGangway("repair"), "gangway_policy")

	t.Log("enforcing it cuts what it reported")
	open := backup.Dial(rig.TCP(db.IPv4, 5432))
	if _, err := open.Ask(kernelPatience); err != nil {
		t.Fatal(err)
	}
	s.apply(strings.Replace(recipe, `"audit": true, `, "", 1))
	if _, err := open.Ask(300 * time.Millisecond); err == nil {
		t.Error("a connection that was audited outlasts the audit")
	}
	web.Blocked(rig.TCP(own, 80))

	t.Log("it allows nothing beside a policy that limits")
	s.host.WritePolicy("closed.json", `{"policies": [{"name": "closed", "select": {"namespace": "shop", "job": "db"}, "ingress": [{"ports": ["80"]}]}]}`)
	s.apply(recipe)
	web.ReachesAll(db.Port(80), db.Name)
	web.Blocked(rig.TCP(db.IPv4, 5432))

	s.host.WritePolicy("jobs.json", strings.Replace(recipe, "true", `"true"`, 1))
	wantText(t, s.host.Gangway("validate", rig.PolicyDir).String(), "audit", "true or false", "exit 1")
}
