package test

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

var (
	killCount  = flag.Int("kills", 20, "how many ADDs, and how many DELs, to kill at random moments")
	killStride = flag.Int("stride", 9, "kill a first ADD at every so many of its system calls")
	firstSeed  = flag.Uint64("seed", 1, "the seed of the kills, and of the model's first run")
)

// killAfter reports whether the call was still running after delay.
func (s *site) killAfter(call rig.Call, delay time.Duration) bool {
	s.t.Helper()
	p := s.host.StartCall(call)
	// time.Sleep would round this up to a millisecond.
	_ = unix.Nanosleep(new(unix.NsecToTimespec(delay.Nanoseconds())), nil)
	out := p.Kill()
	if out.ExitCode > 0 {
		s.t.Fatalf("%s %s: %v", call.Command, call.ContainerID, out)
	}
	return out.ExitCode != 0
}

// addAgain follows a killed ADD with another, which is refused only if the first had finished.
func (s *site) addAgain(c *rig.Container, conflist string, options ...rig.Option) {
	s.t.Helper()
	if _, err := c.Add(conflist, options...); err != nil {
		wantCNIError(s.t, err, "already attached")
		s.mustInvoke(c.Call("CHECK", conflist)) // libcni would send the result of an earlier ADD
		c.IPv4, c.IPv6 = addressesInside(c)
	}
}

// followKill is what a runtime may do after a killed call: for an even turn a
// DEL, and for an odd one an ADD, which must then work, and its DEL.
func (s *site) followKill(c *rig.Container, turn int) {
	s.t.Helper()
	if turn%2 == 1 {
		s.addAgain(c, mynet, rig.Publish(8080, 80))
		s.wantWorking(c, 8080)
	}
	s.mustInvoke(bareDel(c.ID))
	wantNoText(s.t, c.Snapshot().String(), "eth0")
	c.Destroy()
}

// TestKilledAtEachChange kills a call as it is about to make its first system
// call of a kind that changes the host, then its second, and so on.
func TestKilledAtEachChange(t *testing.T) {
	t.Parallel()
	for turn := range 6 {
		verb := []string{"first ADD", "ADD", "DEL"}[turn/2]
		t.Run(verb+[]string{", then DEL", ", then ADD"}[turn%2], func(t *testing.T) {
			s := newSite(t)
			idle, kills, stride := s.idleWith(mynet), 0, 1
			if verb == "first ADD" {
				stride = *killStride
			}
			for _, syscall := range []string{"write", "sendto", "sendmsg", "linkat", "renameat,renameat2", "unlinkat"} {
				for n := 1; ; n += stride {
					if verb == "first ADD" {
						s.host.Sh("ip link del gw-mynet; nft flush ruleset; rm -r /run/gangway; " + wipeState)
						s.host.DropForward()
					}
					c := s.reborn("web", fmt.Sprint("web-", syscall, n))
					call := c.Call(strings.TrimPrefix(verb, "first "), mynet, rig.Publish(8080, 80))
					if verb == "DEL" {
						c.MustAdd(mynet, rig.Publish(8080, 80))
					}
					call.Wrapper = []string{"strace", "--follow-forks", "--detach-on=execve", "--output=/dev/null", "--trace=" + syscall,
						fmt.Sprintf("--inject=%s:signal=KILL:when=%d", syscall, n)}
					out := s.host.StartCall(call).Wait()
					s.followKill(c, turn)
					if verb == "first ADD" {
						wantNoText(t, s.host.Snapshot().String(), "vethg", "file ")
						wantSameFacts(t, idle, s.idleWith(mynet))
					} else {
						s.host.Unchanged(idle)
					}
					if t.Failed() {
						t.Fatalf("that was after a kill at %s number %d", syscall, n)
					}
					if out.ExitCode == 0 {
						break
					}
					kills++
				}
			}
			if t.Logf("%d kills", kills); kills < 5 {
				t.Error("too few calls were killed to prove anything")
			}
		})
	}
}

// A kill just after the veth was made leaves it down and with no alias.
func TestRepairDoesNotFinishAKilledAdd(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	s.host.Sh("ip link set %s down nomaster alias ''", attachmentName(web.ID))
	web.Sh("ip link set eth0 down; ip addr flush dev eth0")
	s.host.MustGangway("repair")
	wantCNIError(t, web.Check(mynet), "cut short")
	web.MustAdd(mynet, rig.Publish(8080, 80))
	s.wantWorking(web, 8080)
}

func TestKilledAtRandom(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"ADD", "DEL"} {
		t.Run(verb, func(t *testing.T) {
			s := newSite(t)
			neighbour := s.attach("neighbour", mynet, rig.Publish(9090, 80))
			before, dice := s.host.Snapshot(), rand.New(rand.NewPCG(*firstSeed, 0))
			aim, kills, midway := 10*time.Millisecond, 0, 0
			for turn := 0; kills < *killCount || midway < *killCount/4; turn++ {
				if turn == 10**killCount {
					t.Fatalf("only %d of %d kills fell in mid-work, which is too few to prove anything", midway, kills)
				}
				c := s.reborn("web", fmt.Sprint("web", turn))
				if verb == "DEL" {
					c.MustAdd(mynet, rig.Publish(8080, 80))
				}
				killed := s.killAfter(c.Call(verb, mynet, rig.Publish(8080, 80)), time.Duration((0.5+dice.Float64())*float64(aim)))
				if killed {
					kills++
				}
				// The aim follows the machine's speed, so that the kills fall among the changes.
				switch record, veth := s.holds("web"); {
				case !killed || verb == "DEL" && !record:
					aim -= aim / 10
				case verb == "ADD" && !record || verb == "DEL" && veth:
					aim += aim / 10
				default:
					midway++
				}
				s.followKill(c, turn)
				if s.host.Unchanged(before); t.Failed() {
					t.Fatalf("that was after kill %d", kills)
				}
			}
			s.wantWorking(neighbour, 9090)
			t.Logf("%d kills of %s, %d of them in mid-work; none left anything", kills, verb, midway)
		})
	}
}

// holds reports whether the host has a record and a veth for a container's eth0.
func (s *site) holds(id string) (record, veth bool) {
	s.t.Helper()
	name := attachmentName(id)
	s.host.MustDo(func() error {
		_, err := net.InterfaceByName(name)
		veth = err == nil
		if _, err = os.Stat(gangwayRecords + name + ".json"); errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		record = true
		return err
	})
	return record, veth
}
