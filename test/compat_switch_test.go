package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

var referenceNames = []string{"bridge", "host-local", "firewall", "portmap", "loopback"}

// useNames has gangway answer to some of the reference plugins' names, or with
// none given to all five. The other plugins stay the reference's.
func useNames(t *testing.T, host *rig.Host, names ...string) {
	t.Helper()
	if len(names) == 0 {
		names = referenceNames
	}
	dir := t.TempDir()
	for _, name := range append([]string{"gangway"}, names...) {
		if err := os.Symlink(rig.Gangway(t), filepath.Join(dir, name)); err != nil {
			t.Fatal(err)
		}
	}
	host.CNIPath = []string{dir, rig.ReferenceDir(t)}
}

func useReference(t *testing.T, host *rig.Host) { host.CNIPath = []string{rig.ReferenceDir(t)} }

// oldChain returns a dual-stack chain of the reference's on one of its back
// ends, with addresses from .2 to .last.
func oldChain(backend string, last int) string {
	return rig.Chain("1.1.0", "mynet", `{"type": "loopback"}`,
		fmt.Sprintf(`{"type": "bridge", "bridge": "old0", "isDefaultGateway": true, "ipMasq": true, "ipMasqBackend": %q,
			"hairpinMode": true, "macspoofchk": true, "ipam": {"type": "host-local", "ranges": [
				[{"subnet": "172.22.0.0/24", "rangeStart": "172.22.0.2", "rangeEnd": "172.22.0.%d"}],
				[{"subnet": "fd00:22::/64", "rangeStart": "fd00:22::2", "rangeEnd": "fd00:22::%[2]d"}]]}}`, backend, last),
		`{"type": "firewall", "backend": "iptables"}`,
		fmt.Sprintf(`{"type": "portmap", "backend": %q, "capabilities": {"portMappings": true}}`, backend))
}

// withoutSpoofCheck spares the reference's DEL a complaint on stderr about
// rules that it did not write.
func withoutSpoofCheck(conflist string) string {
	return strings.Replace(conflist, `"macspoofchk": true,`, "", 1)
}

// A switchSite is a site that starts on the reference plugins.
type switchSite struct {
	*site
	// old is the reference's conflist, and conflist the one in force.
	old, conflist string
	migrates      bool
}

// eachSwitch runs test for each back end of the reference, and each way to leave it.
func eachSwitch(t *testing.T, last int, test func(*testing.T, *switchSite)) {
	t.Parallel()
	for _, name := range []string{"iptables/binaries", "iptables/conflist", "nftables/binaries", "nftables/conflist", "legacy/binaries"} {
		t.Run(name, func(t *testing.T) {
			backend, way, _ := strings.Cut(name, "/")
			s := &switchSite{site: newSite(t), migrates: way == "conflist"}
			if backend == "legacy" {
				backend = "iptables"
				s.host.UseLegacyIptables()
			}
			// The reference leaves the bridge's IPv6 waiting for duplicate detection.
			s.host.SetSysctl("ipv6/conf/default/accept_dad", "0")
			s.old = oldChain(backend, last)
			s.conflist = s.old
			useReference(t, s.host)
			test(t, s)
		})
	}
}

// toGangway swaps the binaries or the conflist.
func (s *switchSite) toGangway() {
	s.t.Helper()
	if !s.migrates {
		useNames(s.t, s.host)
		return
	}
	s.host.WriteFile("/run/old.conflist", s.old)
	s.conflist, s.host.CNIPath = s.host.MustGangway("migrate", "/run/old.conflist"), nil
}

// traces returns what the host has of a container: rules, leases and its record.
func (s *site) traces(c *rig.Container) rig.Snapshot {
	texts := []string{c.ID}
	for _, addr := range c.Addrs() {
		texts = append(texts, addr.String()+" ", addr.String()+"/", addr.String()+":", addr.String()+"]")
	}
	return s.host.Snapshot().Matching(texts...)
}

func (s *site) wantNoTraces(c *rig.Container) {
	s.t.Helper()
	if left := s.traces(c); len(left) > 0 {
		s.t.Errorf("%s left behind:\n%s", c.Name, left)
	}
}

// wantServed checks a published port from the host, which the reference serves
// although FORWARD drops.
func (s *site) wantServed(c *rig.Container, port int) {
	s.t.Helper()
	s.host.ReachesAll(append(s.host.Port(port), rig.Targets(port, rig.Localhost4)...), c.Name)
}

func TestSwitchKeepsTheReferencesContainers(t *testing.T) {
	eachSwitch(t, 4, func(t *testing.T, s *switchSite) {
		first, second := s.attach("old-first", s.old, rig.Publish(8080, 80)), s.attach("old-second", s.old, rig.Publish(8081, 80))
		s.wantEgress(first)
		var conns []*rig.Conn
		for _, addr := range s.host.Addrs() {
			conns = append(conns, s.host.Dial(rig.TCP(addr, 8080)))
		}
		for _, target := range s.internet.Port(443) {
			conns = append(conns, first.Dial(target))
		}

		s.toGangway()
		first.MustCheck(s.conflist, rig.Publish(8080, 80))
		// The cursor is no protection: the search starts at the old containers' addresses.
		s.host.Sh("rm %slast_reserved_ip.*", mynetLeases)
		fresh := s.attach("fresh", s.conflist, rig.Publish(8082, 80))
		wantAddrs(t, fresh, "172.22.0.4", "fd00:22::4")
		s.wantPublished(fresh, 8082)
		s.wantEgress(fresh)
		fresh.ReachesAll(first.Port(80), first.Name)
		_, err := s.host.Container("surplus").Add(s.conflist)
		wantCNIError(t, err, "is full")
		s.host.MustGangway("repair")
		s.host.MustGangway("gc")
		fresh.MustDel(s.conflist, rig.Publish(8082, 80))
		s.host.MustGangway("repair")

		first.MustCheck(s.conflist, rig.Publish(8080, 80))
		s.wantServed(first, 8080)
		s.wantEgress(first)
		for _, conn := range conns {
			if _, err := conn.Ask(5 * time.Second); err != nil {
				t.Errorf("the connection to %v did not outlast the switch: %v", conn.RemoteAddr(), err)
			}
		}

		t.Log("a live container's port is taken")
		heir := s.host.Container("heir")
		heir.Serve(80)
		for _, port := range []rig.Option{rig.Publish(8080, 80), tcpOn(s.host.IPv6.String(), 8080)} {
			_, err = heir.Add(s.conflist, port)
			wantCNIError(t, err, "8080/", "old-first", "reference plugins")
			heir.MustDel(s.conflist)
		}
		s.wantServed(first, 8080)

		t.Log("DEL removes all of one container and nothing of another, and a UDP flow follows its port")
		flow := s.host.Dial(rig.UDP(s.host.IPv4, 8080))
		if answer, err := flow.Ask(5 * time.Second); answer.Name != first.Name {
			t.Fatalf("got %v, %v", answer, err)
		}
		kept := s.traces(second)
		first.MustDel(s.conflist, rig.Publish(8080, 80))
		s.wantNoTraces(first)
		wantNoText(t, first.Snapshot().String(), "eth0")
		if diff := kept.Diff(s.traces(second)); diff != "" {
			t.Errorf("the other container's rules changed:\n%s", diff)
		}
		heir.MustAdd(s.conflist, rig.Publish(8080, 80))
		s.wantPublished(heir, 8080)
		if answer, err := flow.Ask(5 * time.Second); answer.Name != heir.Name {
			t.Errorf("the flow got %v, %v", answer, err)
		}
		first.MustDel(s.conflist, rig.Publish(8080, 80))
		s.wantPublished(heir, 8080)
		s.wantServed(second, 8081)

		t.Log("DEL needs only the ID")
		s.host.Sh("rm %s/results/*", rig.StateDir)
		second.MustDel(s.conflist, rig.NetNS(""))
		s.wantNoTraces(second)
		wantNoText(t, second.Snapshot().String(), "eth0")
		wantNoText(t, s.host.Snapshot().String(), "CNI-DN-", "cni-br-iface")
	})
}

func TestSwitchDELAsTheFirstCall(t *testing.T) {
	eachSwitch(t, 3, func(t *testing.T, s *switchSite) {
		live, dead := s.attach("old-live", s.old, rig.Publish(8080, 80)), s.attach("old-dead", s.old, rig.Publish(8081, 80))
		dead.Destroy()
		s.toGangway()
		for _, c := range []*rig.Container{live, dead} {
			c.MustDel(s.conflist)
			s.wantNoTraces(c)
		}
		wantNoText(t, live.Snapshot().String(), "eth0")
	})
}

func TestSwitchCHECKFailsForABrokenContainer(t *testing.T) {
	s := newSite(t)
	old := oldChain("iptables", 9)
	useReference(t, s.host)
	damage := map[string]string{"ip link del eth0": "has no link eth0", "ip -4 addr flush dev eth0": "lacks its address"}
	containers := map[string]*rig.Container{}
	for command := range damage {
		containers[command] = s.attach(fmt.Sprint("old", len(containers)), old)
	}
	useNames(t, s.host)
	s.attach("fresh", old)
	for command, c := range containers {
		c.MustCheck(old)
		c.Sh("%s", command)
		wantCNIError(t, c.Check(old), damage[command])
	}
}

func TestSwitchGCAndDetach(t *testing.T) {
	eachSwitch(t, 9, func(t *testing.T, s *switchSite) {
		kept, collected := s.attach("old-kept", s.old, rig.Publish(8080, 80)), s.attach("old-collected", s.old, rig.Publish(8081, 80))
		s.toGangway()
		s.host.Sh("rm %s/results/*", rig.StateDir) // or libcni would send DELs
		if err := s.host.GC(s.conflist, kept); err != nil {
			t.Fatal(err)
		}
		s.wantNoTraces(collected)
		wantNoText(t, collected.Snapshot().String(), "eth0")
		s.wantServed(kept, 8080)

		s.attach("fresh", s.conflist)
		s.host.MustGangway("detach", kept.ID)
		s.wantNoTraces(kept)
		wantNoText(t, kept.Snapshot().String(), "eth0")
	})
}

func TestSwitchWithAnotherIPAM(t *testing.T) {
	s := newSite(t)
	old := rig.Chain("1.1.0", "mynet",
		`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, "capabilities": {"ips": true}, "ipam": {"type": "static"}}`,
		`{"type": "firewall"}`, `{"type": "portmap", "capabilities": {"portMappings": true}}`)
	useReference(t, s.host)
	at := func(address string) rig.Option { return rig.Capability("ips", []string{address}) }
	live, dead := s.attach("old-live", old, at("172.22.0.7/24"), rig.Publish(8080, 80)), s.attach("old-dead", old, at("172.22.0.8/24"), rig.Publish(8081, 80))
	useNames(t, s.host)
	live.MustCheck(old, at("172.22.0.7/24"))

	dead.Destroy()
	rig.Eventually(t, 10*time.Second, func() error {
		// No list: only what has ended goes. The static plugin has no GC.
		if _, err := s.host.Invoke(rig.Call{Plugin: "portmap", Command: "GC", Stdin: `{"cniVersion": "1.1.0", "name": "mynet"}`}); err != nil {
			return err
		}
		if left := s.traces(dead); len(left) > 0 {
			return fmt.Errorf("left behind:\n%s", left)
		}
		return nil
	})
	s.host.Reaches(rig.TCP(s.host.IPv4, 8080), live.Name)
	live.MustDel(old, at("172.22.0.7/24"))
	s.wantNoTraces(live)
	wantNoText(t, live.Snapshot().String(), "eth0")
}

func TestSwitchDELLeavesTheContainersOtherNetwork(t *testing.T) {
	eachSwitch(t, 9, func(t *testing.T, s *switchSite) {
		web := s.attach("old-web", s.old, rig.Publish(8080, 80))
		s.toGangway()
		kept := s.traces(web)
		// The ADD fails on eth0, which the DEL that follows must not take for its own.
		other := strings.NewReplacer("mynet", "othernet", "old0", "other0", "172.22.", "172.23.", "fd00:22:", "fd00:23:").Replace(s.conflist)
		_, err := web.Add(other)
		wantCNIError(t, err, "already has a link")
		web.MustDel(other)
		web.MustDel(other, rig.IfName("eth1"))
		if diff := kept.Diff(s.traces(web)); diff != "" {
			t.Errorf("the container's rules changed:\n%s", diff)
		}
		s.wantServed(web, 8080)
	})
}

func TestReferenceLeasesAreReclaimedAfterAReboot(t *testing.T) {
	s := newSite(t)
	old := oldChain("iptables", 3)
	useReference(t, s.host)
	s.attach("old", old).Destroy()
	useNames(t, s.host)
	s.attach("fresh", old)
	_, err := s.host.Container("surplus").Add(old)
	wantCNIError(t, err, "is full")

	s.host.Reboot()
	for _, name := range []string{"first", "second"} {
		s.wantEgress(s.attach(name, old))
	}
}

func TestWipedStateGivesNoAddressOfTheReferencesTwice(t *testing.T) {
	s := newSite(t)
	old := oldChain("iptables", 5)
	useReference(t, s.host)
	first, gone, third := s.attach("first", old), s.attach("gone", old), s.attach("third", old)
	gone.MustDel(old)
	useNames(t, s.host)
	s.host.Sh("rm -rf %s/*", rig.StateDir)
	wantAddrs(t, s.attach("early", old), "172.22.0.3", "fd00:22::3")
	s.host.MustGangway("repair")
	wantAddrs(t, s.attach("late", old), "172.22.0.5", "fd00:22::5")
	_, err := s.host.Container("greedy").Add(old, rig.Arg("IP", first.IPv4.String()))
	wantCNIError(t, err, "another plugin's container")

	third.Run("ip", "link", "del", "eth0")
	wantAddrs(t, s.attach("heir", old), "172.22.0.4", "fd00:22::4")
}

func TestSwitchKeepsBridgesApart(t *testing.T) {
	s := newSite(t)
	network := func(name, subnet string) string {
		return rig.Chain("1.0.0", name,
			fmt.Sprintf(`{"type": "bridge", "bridge": %q, "isDefaultGateway": true, "ipMasq": true, "ipam": {"type": "host-local", "subnet": %q}}`, name, subnet),
			`{"type": "firewall", "ingressPolicy": "same-bridge"}`)
	}
	red, blue := network("red", "172.22.0.0/24"), network("blue", "172.23.0.0/24")
	useReference(t, s.host)
	oldRed, oldBlue := s.attach("old-red", red), s.attach("old-blue", blue)
	useNames(t, s.host)
	newRed := s.attach("new-red", red)
	s.wantEgress(newRed)
	newRed.ReachesAll(oldRed.Port(80), oldRed.Name)
	s.host.ReachesAll(oldBlue.Port(80), oldBlue.Name)
	newRed.Blocked(oldBlue.Port(80)...)
	oldRed.Blocked(oldBlue.Port(80)...)
	oldBlue.Blocked(newRed.Port(80)...)
}

func TestOperatorsCommandsAfterTheSwitch(t *testing.T) {
	s := newSite(t)
	useReference(t, s.host)
	old := oldChain("iptables", 9)
	s.attach("old-web", old, rig.Publish(8080, 80))
	useNames(t, s.host)
	s.attach("fresh", old, rig.Publish(8081, 80))
	wantText(t, s.host.MustGangway("ls"), "old-web", "fresh")
	wantText(t, s.host.MustGangway("doctor"), "no faults")
}
