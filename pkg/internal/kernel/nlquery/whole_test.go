package nlquery

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// scripted returns a Conn, and a function that queues a message for it as the
// reply to a request.
func scripted(t *testing.T) (*Conn, func(request uint32, kind, flags uint16, body string)) {
	t.Helper()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	conn, kernel := &Conn{fd: ends[0], buf: make([]byte, bufferSize)}, &Conn{fd: ends[1]}
	t.Cleanup(conn.Close)
	t.Cleanup(kernel.Close)
	return conn, func(request uint32, kind, flags uint16, body string) {
		kernel.sent = request
		if _, err := unix.Write(kernel.fd, kernel.message(nil, kind, flags, []byte(body))); err != nil {
			t.Fatal(err)
		}
	}
}

func TestInterruptedDumpStartsOver(t *testing.T) {
	conn, reply := scripted(t)
	const interruptions = 8
	for request := range uint32(interruptions) {
		reply(request, unix.RTM_NEWLINK, unix.NLM_F_MULTI, fmt.Sprint("part", request))
		reply(request, unix.NLMSG_DONE, unix.NLM_F_MULTI|unix.NLM_F_DUMP_INTR, "")
	}
	reply(interruptions, unix.RTM_NEWLINK, unix.NLM_F_MULTI, "whole")
	reply(interruptions, unix.NLMSG_DONE, unix.NLM_F_MULTI, "")
	if err := conn.Stream(unix.RTM_GETLINK, nil, func([]byte) {}); !errors.Is(err, nl.ErrDumpInterrupted) {
		t.Errorf("an interrupted stream returns %v", err)
	}
	if all, err := conn.Dump(unix.RTM_GETLINK, nil); err != nil || len(all) != 1 || string(all[0]) != "whole" {
		t.Errorf("got %q, %v", all, err)
	}
}

func TestInterruptedDumpsThatAgreeAreTaken(t *testing.T) {
	conn, reply := scripted(t)
	for request, body := range []string{"part", "same", "same"} {
		reply(uint32(request), unix.RTM_NEWLINK, unix.NLM_F_MULTI|unix.NLM_F_DUMP_INTR, body)
		reply(uint32(request), unix.NLMSG_DONE, unix.NLM_F_MULTI, "")
	}
	if all, err := conn.Dump(unix.RTM_GETLINK, nil); err != nil || len(all) != 1 || string(all[0]) != "same" {
		t.Errorf("got %q, %v", all, err)
	}
}

func TestDumpThatIsNeverWholeFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all, err := Whole(func() ([]string, error) { return []string{"part"}, nl.ErrDumpInterrupted })
		if all != nil || cnierr.Code(err) != types.ErrTryAgainLater {
			t.Errorf("got %q, %v", all, err)
		}
	})
}

func TestLateReplyIsNotTakenForTheNext(t *testing.T) {
	conn, reply := scripted(t)
	if _, err := conn.Get(unix.RTM_GETLINK, nil); cnierr.Code(err) != types.ErrTryAgainLater {
		t.Fatalf("with no reply: %v", err)
	}
	reply(0, unix.RTM_NEWLINK, 0, "late")
	reply(1, unix.RTM_NEWLINK, 0, "next")
	if got, err := conn.Get(unix.RTM_GETLINK, nil); err != nil || !slices.Equal(got, []byte("next")) {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestSocketHasADeadline(t *testing.T) {
	limit, err := unix.GetsockoptTimeval(dialRoute(t).Fd(), unix.SOL_SOCKET, unix.SO_RCVTIMEO)
	if err != nil || time.Duration(limit.Nano()) != Timeout {
		t.Errorf("a read waits for %v (%v)", limit, err)
	}
}
