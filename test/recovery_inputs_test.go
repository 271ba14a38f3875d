package test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// The host must follow from its inputs, whatever the order in which they came,
// and a change of input is no damage.

func TestABridgeThatGainsATapKeepsItsRules(t *testing.T) {
	s := newOpenSite(t)
	s.host.Sh(beARouter + "; ip link add br0 address 02:00:00:00:aa:01 up type bridge")
	conflist := mynetWith(ipamDual, `"bridge": "br0"`)
	forger := s.attach("forger", conflist)
	addAddresses(forger.Node, "eth0", madeUp...)
	s.client.Serve(80)
	arrived := watch(s.client, forged)
	wantForged := func(want packets) {
		t.Helper()
		sendAs(forger.Node, madeUp, s.client, 80)
		forger.ReachesAll(s.client.Port(80), "client") // by now they would have come
		wantPackets(t, "on the LAN", arrived, want)
	}
	s.host.Sh("ip tuntap add tap0 mode tap; ip link set tap0 master br0 up")
	s.attach("second", conflist)
	wantForged(packets{})
	before := s.host.Snapshot()

	s.host.Sh("rm -r /run/gangway")
	s.host.MustGangway("repair")
	s.host.Unchanged(before)
	wantForged(packets{})
	s.wantWorking(s.attach("third", conflist, rig.Publish(8080, 80)), 8080)

	// With a route back, the addresses are no longer made up.
	routeVia(s.host.Node, forger.Node, madeUp...)
	wantForged(packets{1, 1})
}

func (s *site) repairCount() float64 {
	s.t.Helper()
	return sample(s.t, s.host.MustGangway("metrics"), "repairs_total")
}

// wantNoRepairs runs work, and checks that nothing called it damage. said returns
// what the commands printed meanwhile. A flush at the end is the control.
func (s *site) wantNoRepairs(work func() (said string)) {
	s.t.Helper()
	logged := s.host.Syslog()
	wantNoText(s.t, work(), "mended", "is missing")
	wantNoText(s.t, strings.Join(logged(), "\n"), "repaired", "mended")
	if count := s.repairCount(); count != 0 {
		s.t.Errorf("gangway_repairs_total is %v", count)
	}
	s.flushRuleset()
	wantText(s.t, s.host.MustGangway("repair"), "mended")
	if s.repairCount() == 0 {
		s.t.Error("gangway_repairs_total did not count a flush")
	}
}

// stop ends the watcher once it is idle, and returns what it said.
func (w watcher) stop() string {
	w.t.Helper()
	w.awaitSleep()
	w.Signal(syscall.SIGTERM)
	w.Wait()
	return w.said()
}

func TestAPolicyEditIsNoDamage(t *testing.T) {
	t.Parallel()
	for _, by := range []string{"repair", "ADD", "the watcher"} {
		t.Run(by, func(t *testing.T) {
			s := newTenancy(t)
			s.host.WritePolicy("jobs.json", `{"policies": []}`)
			db, web := s.job("team", "db"), s.job("default", "web")
			s.wantNoRepairs(func() (said string) {
				var w watcher
				if by == "the watcher" {
					w = startWatcher(t, s.host)
				}
				const rules = `{"policies": [{"name": "db", "select": {"namespace": "team"}, "ingress": [%s]}]}`
				for i, edit := range []struct {
					text string
					open bool
				}{
					{fmt.Sprintf(rules, ""), false},
					{fmt.Sprintf(rules, `{"from": [{"namespace": "default"}]}`), true},
					{fmt.Sprintf(rules, `{"from": [{"sameNamespace": true}]}`), false},
					{`{"policies": []}`, true},
				} {
					s.host.WritePolicy("jobs.json", edit.text)
					switch by {
					case "repair":
						said += s.host.MustGangway("repair")
					case "ADD":
						s.job("other", fmt.Sprint("job", i))
					default:
						s.awaitVerdict(web, db, edit.open)
					}
					wantReach(web.Node, db, edit.open)
				}
				if by == "the watcher" {
					return w.stop()
				}
				return said
			})
		})
	}
}

// awaitVerdict waits until from reaches to, or no longer does.
func (s *site) awaitVerdict(from, to *rig.Container, reaches bool) {
	s.t.Helper()
	rig.Eventually(s.t, kernelPatience, func() error {
		if _, err := from.Ask(rig.TCP(to.IPv4, 80), 300*time.Millisecond); (err == nil) != reaches {
			return errors.Join(fmt.Errorf("want it to be %t that %s reaches %s", reaches, from.Name, to.Name), err)
		}
		return nil
	})
}

func TestChurnOnASharedBridgeIsNoDamage(t *testing.T) {
	eachName(t, "", func(s *site, conflist string) {
		s.hypervisor()
		s.attach("web", conflist, rig.Publish(8080, 80))
		s.wantNoRepairs(func() (said string) {
			w := startWatcher(s.t, s.host)
			// The repairs fall anywhere in the calls, and between those of a chain.
			var calls sync.WaitGroup
			var running atomic.Int32
			for i := range 3 {
				c := s.host.Container(fmt.Sprint("c", i))
				running.Add(1)
				calls.Go(func() {
					defer running.Add(-1)
					for range 3 {
						_, err := c.Add(conflist, rig.Publish(9090+i, 80))
						if err = errors.Join(err, c.Del(conflist)); err != nil {
							s.t.Error(err)
						}
					}
				})
			}
			for ; running.Load() > 0; time.Sleep(20 * time.Millisecond) {
				said += s.host.Gangway("repair").String()
			}
			calls.Wait()
			wantNoText(s.t, said, "exit 1")
			return said + w.stop()
		})
	})
}

// silentBus makes the host look as if it ran firewalld, behind a D-Bus that takes
// connections and never answers.
func (s *site) silentBus() (callers chan net.Conn) {
	s.host.Run("mkdir", "/run/dbus", "/run/firewalld")
	var bus net.Listener
	s.host.MustDo(func() (err error) {
		bus, err = net.Listen("unix", "/run/dbus/system_bus_socket")
		return err
	})
	// Closing it here, outside the host, must not remove the real machine's socket.
	bus.(*net.UnixListener).SetUnlinkOnClose(false)
	s.t.Cleanup(func() { bus.Close() })
	callers = make(chan net.Conn, 100)
	go func() {
		for conn, err := bus.Accept(); err == nil; conn, err = bus.Accept() {
			callers <- conn
		}
	}()
	return callers
}

// whileWaitingForDBus starts an ADD, and runs others while that waits for the bus. Since
// it is stopped, it waits for as long as they take, with whatever locks it holds.
func (s *site) whileWaitingForDBus(conflist string, others func()) {
	s.t.Helper()
	callers := s.silentBus()
	waiting := s.host.StartCall(s.host.Container("waiting").Call("ADD", conflist))
	select {
	case conn := <-callers:
		defer conn.Close()
	case <-time.After(kernelPatience):
		s.t.Fatalf("the ADD never called D-Bus: %v", waiting.Kill())
	}
	waiting.Signal(syscall.SIGSTOP)
	others()
	if len(callers) > 0 {
		s.t.Error("an ADD that does not need D-Bus waited for it too")
	}
	waiting.Signal(syscall.SIGCONT)
	wantCNIError(s.t, waiting.Wait().CNIError(), "firewalld")
}

func TestSilentDBusHoldsUpNoOtherNetwork(t *testing.T) {
	t.Parallel()
	unzoned := numbered(24, `"backend": "iptables"`)
	t.Run("telling the network managers of a new bridge", func(t *testing.T) {
		s := newSite(t)
		s.attach("db", unzoned)
		s.whileWaitingForDBus(mynet, func() { s.wantWorking(s.attach("next", unzoned, rig.Publish(8080, 80)), 8080) })
	})
	t.Run("asking firewalld", func(t *testing.T) {
		s := newSite(t)
		s.attach("web", mynet)
		s.attach("db", unzoned)
		s.flushRuleset()
		s.whileWaitingForDBus(mynet, func() {
			s.wantWorking(s.attach("next", unzoned, rig.Publish(8080, 80)), 8080)
			s.flushRuleset()
			s.wantWorking(s.attach("mender", unzoned, rig.Publish(9090, 80)), 9090)
		})
	})
}
