package nlquery

import (
	"errors"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// These tests only read, so any namespace will do.
func dialRoute(t *testing.T) *Conn {
	t.Helper()
	conn, err := Dial(unix.NETLINK_ROUTE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return conn
}

func linkRequest(name string) []byte {
	return Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).PutText(unix.IFLA_IFNAME, name)
}

func linkName(reply []byte) string {
	return Attrs(reply[unix.SizeofIfInfomsg:]).Get(unix.IFLA_IFNAME).Text()
}

func TestDumpListsLoopback(t *testing.T) {
	replies, err := dialRoute(t).Dump(unix.RTM_GETLINK, nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize())
	if err != nil || !slices.ContainsFunc(replies, func(reply []byte) bool { return linkName(reply) == "lo" }) {
		t.Errorf("no lo among %d links: %v", len(replies), err)
	}
}

func TestGetEachKeepsOrderAcrossBatches(t *testing.T) {
	const count = 3*pipelineDepth + 1
	next := 0
	err := dialRoute(t).GetEach(unix.RTM_GETLINK, count, func(int) []byte { return linkRequest("lo") }, func(i int, reply []byte) {
		if i != next || linkName(reply) != "lo" {
			t.Errorf("reply %d is for request %d, and names %q", next, i, linkName(reply))
		}
		next++
	})
	if err != nil || next != count {
		t.Errorf("%d replies of %d: %v", next, count, err)
	}
}

func TestFailureLeavesNoReplyBehind(t *testing.T) {
	conn := dialRoute(t)
	names := []string{"lo", "no-such-link", "lo"}
	if err := conn.GetEach(unix.RTM_GETLINK, len(names), func(i int) []byte { return linkRequest(names[i]) }, func(int, []byte) {}); !errors.Is(err, unix.ENODEV) {
		t.Fatalf("got %v, want ENODEV", err)
	}
	if reply, err := conn.Get(unix.RTM_GETLINK, linkRequest("no-such-link")); !errors.Is(err, unix.ENODEV) {
		t.Errorf("the next request got %x, %v", reply, err)
	}
}
