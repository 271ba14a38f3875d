package test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// These tests stop a process before one of its system calls, do what another party
// might, and let it go on. Each tries a series of such moments, so none depends on
// the order in which gangway works.

// eachMoment calls try for the first moment, and for every stride-th after it,
// until try reports that the process ended sooner.
func eachMoment(t *testing.T, syscall rig.Syscall, stride int, try func(n int) (stopped bool)) {
	t.Helper()
	n := 1
	defer func() {
		if t.Failed() {
			t.Logf("that was at %s number %d", syscall, n)
		}
	}()
	for ; try(n); n += stride {
		if t.Failed() {
			t.FailNow()
		}
	}
	if n == 1 {
		t.Fatalf("the process made no %s, so nothing was tried", syscall)
	}
}

// passThrough is an ADD and a DEL that have nothing to do with mynet.
func (s *site) passThrough() {
	s.t.Helper()
	c := s.attach("passer", othernet)
	c.MustDel(othernet)
	c.Destroy()
}

func (s *site) flushRuleset() {
	s.t.Helper()
	s.host.Run("nft", "flush", "ruleset")
	s.host.DropForward()
}

func TestFlushDuringAddLosesNoPort(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		add            string
		syscall        rig.Syscall
		stride         int
		watcherRepairs bool
	}{
		{"first", rig.NetlinkRequest, 31, false},
		{"first", rig.NftTransaction, 1, false},
		{"first", rig.NetlinkRequest, 31, true},
		{"usual", rig.NetlinkRequest, 5, false},
	} {
		t.Run(fmt.Sprintf("%s ADD, %s, watcher %t", tc.add, tc.syscall, tc.watcherRepairs), func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			s.passThrough()
			if tc.watcherRepairs {
				startWatcher(t, s.host)
			}
			eachMoment(t, tc.syscall, tc.stride, func(n int) bool {
				conflist := mynet
				if tc.add == "first" {
					conflist = rig.Conflist(fmt.Sprint("net", n), fmt.Sprintf(`"ipam": {"ranges": [[{"subnet": "10.%d.%d.0/24"}], [{"subnet": "fd00:10:%d::/64"}]]}`, n/256, n%256, n))
				}
				c := s.reborn("next", fmt.Sprint("next", n))
				add := s.host.StartPaused(s.host.Command(c.Call("ADD", conflist, rig.Publish(9090, 80))), tc.syscall, n)
				if add.Stopped {
					s.flushRuleset()
				}
				if out := add.Finish(); out.ExitCode != 0 {
					t.Fatalf("the ADD that met the flush: %v", out)
				}
				if !tc.watcherRepairs {
					s.passThrough()
				}
				c.IPv4, c.IPv6 = addressesInside(c)
				s.wantWorking(web, 8080)
				s.wantWorking(c, 9090)
				s.mustInvoke(bareDel(c.ID))
				if tc.add == "first" {
					// Or each ADD would have more to do than the last, and the moments no end.
					s.host.Sh("ip link del gw-net%d", n)
					s.host.MustGangway("repair")
				}
				return add.Stopped
			})
		})
	}
}

func TestStateDeletedDuringACallGivesNoAddressTwice(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		verb, wipe string
		stride     int
	}{
		{"ADD", "rm -f " + mynetLeases + "*[.:]*[.:]* " + gangwayRecords + "*", 5},
		{"ADD", wipeState, 7},
		{"DEL", "rm -f " + mynetLeases + "*[.:]*[.:]* " + gangwayRecords + "*", 3},
	} {
		t.Run(tc.verb+" "+strings.Fields(tc.wipe)[1], func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			eachMoment(t, rig.NetlinkRequest, tc.stride, func(n int) bool {
				c := s.attach(fmt.Sprint("c", n), mynet, rig.Publish(9090, 80))
				if tc.verb == "ADD" {
					c.MustDel(mynet)
				}
				call := s.host.StartPaused(s.host.Command(c.Call(tc.verb, mynet, rig.Publish(9090, 80))), rig.NetlinkRequest, n)
				if call.Stopped {
					s.host.Sh("%s", tc.wipe)
				}
				if out := call.Finish(); out.ExitCode != 0 {
					t.Fatalf("the %s that met the deletion: %v", tc.verb, out)
				}
				late := s.host.Container(fmt.Sprint("late", n))
				_, err := late.Add(mynet, rig.Capability("ips", []string{web.IPv4.String()}))
				wantCNIError(t, err, web.IPv4.String(), "container web")
				s.wantWorking(web, 8080)
				s.mustInvoke(bareDel(c.ID))
				return call.Stopped
			})
		})
	}
}

func TestDoctorSparesAnAddThatIsRunning(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Publish(8080, 80))
	fail := s.startProbingAdd("slow")
	out := s.host.Gangway("doctor")
	fail()
	if out.ExitCode != 0 {
		t.Errorf("doctor: %v", out)
	}
}

func TestDoctorSparesWhatChangesWhileItRuns(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"DEL", "DEL and ADD"} {
		t.Run(verb, func(t *testing.T) {
			s := newSite(t)
			web, tried := s.reborn("web", "web"), 0
			for syscall, stride := range map[rig.Syscall]int{rig.LockCall: 1, rig.NetlinkRequest: 41} {
				eachMoment(t, syscall, stride, func(n int) bool {
					web.MustAdd(mynet, rig.Publish(8080, 80))
					doctor := s.host.StartPaused(exec.Command(rig.Gangway(t), "doctor"), syscall, n)
					if doctor.Stopped && !doctor.HoldsLock() {
						tried++
						web.MustDel(mynet)
						if verb != "DEL" {
							web.MustAdd(mynet, rig.Publish(8080, 80))
						}
					}
					if out := doctor.Finish(); out.ExitCode != 0 {
						t.Errorf("doctor: %v", out)
					}
					web.MustDel(mynet)
					return doctor.Stopped
				})
			}
			if tried == 0 {
				t.Error("doctor held a lock at every moment, so nothing was tried")
			}
		})
	}
}

func TestDetachReportsOnlyWhatItRemoved(t *testing.T) {
	s := newSite(t)
	web, replaced := s.reborn("web", "web"), 0
	eachMoment(t, rig.LockCall, 1, func(n int) bool {
		web.MustAdd(mynet, rig.Publish(8080, 80))
		detach := s.host.StartPaused(exec.Command(rig.Gangway(t), "detach", "--json", "web"), rig.LockCall, n)
		if _, veth := s.holds("web"); veth && detach.Stopped && !detach.HoldsLock() {
			replaced++
			web.MustDel(mynet)
			web.MustAdd(mynet, rig.Publish(8080, 80))
		}
		out := detach.Finish()
		if len(removed(t, out.Stdout)) == 0 {
			s.wantWorking(web, 8080)
		} else {
			s.wantNoTraceOf(web)
		}
		web.MustDel(mynet)
		return detach.Stopped
	})
	if replaced == 0 {
		t.Error("detach never let go of its locks before the removal, so nothing was tried")
	}
}
