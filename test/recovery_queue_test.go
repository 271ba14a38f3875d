package test

import (
	"os"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// In a crowd of calls, one turn at the host's lock can take longer to come than all of an ADD's patience.
func TestTimeInTheQueueDoesNotCountAgainstAnAdd(t *testing.T) {
	s := newSite(t)
	old := s.attach("old", mynet, rig.Publish(8080, 80))
	s.host.Run("umount", "-l", old.NetNS) // its server keeps the namespace
	web, added := s.host.Container("web"), make(chan error)
	web.Serve(80)
	go func() { _, err := web.Add(mynet, rig.Publish(8080, 80)); added <- err }()

	const someLooks, beyondItsWait = 500 * time.Millisecond, 3500 * time.Millisecond
	time.Sleep(someLooks)
	unlock := s.holdLock("/run/gangway/lock")
	time.Sleep(beyondItsWait)
	unlock()
	time.Sleep(someLooks)
	s.host.Run("ip", "link", "delete", attachmentName(old.ID))
	if err := <-added; err != nil {
		t.Fatal(err)
	}
	s.wantPublished(web, 8080)
}

// The holder of the firewalls' lock takes the host's too, and so may stand in a long queue.
func TestLockIsNotStuckWhileTheHostsChangesHands(t *testing.T) {
	s := newSite(t)
	s.attach("db", othernet)
	unlock := s.holdLock("/run/gangway/firewall.lock")
	web, added := s.host.Container("web"), make(chan error)
	go func() { _, err := web.Add(mynet); added <- err }()

	for range 12 {
		time.Sleep(time.Second)
		s.host.MustDo(func() error { return os.Chtimes("/run/gangway/lock", time.Now(), time.Now()) }) // as a waiter does at its turn
	}
	unlock()
	if err := <-added; err != nil {
		t.Fatal(err)
	}
	s.wantEgress(web)
}
