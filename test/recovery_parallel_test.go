package test

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

// allAtOnce runs call for each container, and returns the errors by position.
func allAtOnce(containers []*rig.Container, call func(int, *rig.Container) error) []error {
	errs, start := make([]error, len(containers)), make(chan struct{})
	var calls sync.WaitGroup
	for i, c := range containers {
		calls.Go(func() { <-start; errs[i] = call(i, c) })
	}
	close(start)
	calls.Wait()
	return errs
}

func (s *site) crowd(prefix string, count int) []*rig.Container {
	containers := make([]*rig.Container, count)
	for i := range containers {
		name := fmt.Sprint(prefix, i)
		containers[i] = s.reborn(name, name)
	}
	return containers
}

func TestTwoHundredAddsAndDelsAtOnce(t *testing.T) {
	s := newSerialSite(t)
	conflist := mynetWith(ipamV4)
	containers, owners := s.crowd("c", 200), map[netip.Addr]string{}
	// Each link would otherwise flood all the others with its IPv6 announcements.
	for _, c := range containers {
		c.SetSysctl("ipv6/conf/default/disable_ipv6", "1")
	}
	for i, err := range allAtOnce(containers, func(i int, c *rig.Container) error {
		_, err := c.Add(conflist, rig.Publish(8000+i, 80))
		return err
	}) {
		c := containers[i]
		if err != nil || owners[c.IPv4] != "" {
			t.Fatalf("ADD %s: %v, with the address of %q", c.Name, err, owners[c.IPv4])
		}
		owners[c.IPv4] = c.Name
		s.client.Reaches(rig.TCP(s.host.IPv4, 8000+i), c.Name)
	}
	for _, err := range allAtOnce(containers, func(_ int, c *rig.Container) error { return c.Del(conflist) }) {
		if err != nil {
			t.Error(err)
		}
	}
	got := s.host.Snapshot()
	s.host = s.lan.Host("calm")
	s.host.DropForward()
	wantSameFacts(t, s.idleWith(conflist), got)
}

func TestExactlyOneRacerGetsAPort(t *testing.T) {
	s := newSite(t)
	for port := 8080; port < 8090; port++ {
		racers := s.crowd(fmt.Sprint("c", port, "-"), 2)
		errs := allAtOnce(racers, func(i int, c *rig.Container) error {
			_, err := c.Add([]string{mynet, othernet}[i*port%2], rig.Publish(port, 80))
			return err
		})
		winner := 0
		if errs[0] != nil {
			winner = 1
		}
		if errs[winner] != nil {
			t.Fatalf("both lost: %v", errs)
		}
		wantCNIError(t, errs[1-winner], fmt.Sprint(port), racers[winner].Name)
		s.wantPublished(racers[winner], port)
		s.wantNoTraceOf(racers[1-winner])
	}
}

// An audit gives the dead their lost leases back. It must not do so for one
// whose DEL has just released them.
func TestDelsRacingRepairsLeaveNoLease(t *testing.T) {
	s := newSerialSite(t)
	idle := s.idleWith(mynet)
	containers := s.crowd("c", 30)
	for _, c := range containers {
		c.MustAdd(mynet)
	}
	for _, err := range allAtOnce(containers, func(_ int, c *rig.Container) error {
		repair := s.host.Start(exec.Command(rig.Gangway(t), "repair"))
		defer repair.Wait()
		return c.Del(mynet)
	}) {
		if err != nil {
			t.Error(err)
		}
	}
	s.host.Unchanged(idle)
}

func TestStuckLockGivesTryAgainLater(t *testing.T) {
	s := newSite(t)
	db := s.reborn("db", "db")
	db.MustAdd(mynet)
	var lock *os.File
	s.host.MustDo(func() (err error) {
		if lock, err = os.Open("/run/gangway/lock"); err != nil {
			return err
		}
		return unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	})
	web, deleted := s.reborn("web", "web"), make(chan error)
	go func() { deleted <- db.Del(mynet) }()
	if code := s.wantRefused(web, mynet, nil, "/run/gangway/lock"); code != 11 {
		t.Errorf("code %d, want 11", code)
	}
	// A DEL waits its turn before it deletes a veth, or a crowd of them would stall the lock's holder in the kernel.
	wantCNIError(t, <-deleted, "/run/gangway/lock")
	s.wantEgress(db)
	lock.Close()
	web.MustAdd(mynet)
	s.wantEgress(web)
}
