package test

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	gangwayRecords = "/var/lib/cni/gangway/"
	wipeState      = "rm -rf /var/lib/cni/*"
	// kernelPatience bounds the wait for what the kernel does in the background.
	kernelPatience = time.Minute
	// conflictWait is how long an ADD waits for a namespace that is going.
	conflictWait = 3 * time.Second
)

// mynetOfSize has room for only so many containers, from 172.22.0.2 up.
func mynetOfSize(size int) string {
	return mynetWith(fmt.Sprintf(`"ipam": {"subnet": "172.22.0.0/24", "rangeEnd": "172.22.0.%d"}`, 1+size))
}

// idleWith returns the host as it is once a network's last container has gone.
func (s *site) idleWith(conflist string) rig.Snapshot {
	s.t.Helper()
	c := s.attach("forerunner", conflist, rig.Publish(8080, 80))
	c.MustDel(conflist)
	c.Destroy()
	return s.host.Snapshot()
}

// lose ends containers with no DEL, and waits until the kernel has removed their veths.
func (s *site) lose(containers ...*rig.Container) {
	s.t.Helper()
	var veths []string
	for _, c := range containers {
		veths = append(veths, "link "+attachmentName(c.ID))
		c.Destroy()
	}
	rig.Eventually(s.t, kernelPatience, func() error {
		if left := s.host.Node.Snapshot().Matching(veths...); len(left) > 0 {
			return fmt.Errorf("still there: %v", left)
		}
		return nil
	})
}

// linger ends c but keeps its namespace, as one open socket would, until the file is closed.
func (s *site) linger(c *rig.Container) (namespace *os.File) {
	s.t.Helper()
	s.host.MustDo(func() (err error) { namespace, err = os.Open(c.NetNS); return err })
	s.t.Cleanup(func() { namespace.Close() })
	c.Destroy()
	return namespace
}

// outlastKernel repeats an ADD that waited its full time for a namespace to go,
// which a loaded kernel can exceed. An ADD that fails sooner has not waited.
func outlastKernel(add func() error) error {
	for deadline := time.Now().Add(kernelPatience); ; {
		began := time.Now()
		if err := add(); err == nil || time.Since(began) < conflictWait || time.Now().After(deadline) {
			return err
		}
	}
}

// reborn makes a new namespace for a container ID.
func (s *site) reborn(id, name string) *rig.Container {
	s.t.Helper()
	c := s.host.Container(name)
	c.ID = id
	c.Serve(80)
	return c
}

// bareDel is a DEL that has the key and nothing else.
func bareDel(id string) rig.Call {
	return rig.Call{Command: "DEL", ContainerID: id, IfName: "eth0", Stdin: `{"cniVersion": "1.1.0", "name": "x", "type": "gangway"}`}
}

func (s *site) mustInvoke(call rig.Call) {
	s.t.Helper()
	if _, err := s.host.Invoke(call); err != nil {
		s.t.Fatalf("%s %s: %v", call.Command, call.ContainerID, err)
	}
}

// wantWorking checks egress, and that the host's port leads to c.
func (s *site) wantWorking(c *rig.Container, port int) {
	s.t.Helper()
	s.wantEgress(c)
	s.wantPublished(c, port)
}

// wantNoTraceOf checks that no link, rule or file names c or its addresses.
func (s *site) wantNoTraceOf(c *rig.Container) {
	s.t.Helper()
	traces := []string{" " + c.ID + " ", `"` + c.ID + `\`}
	for _, addr := range c.Addrs() {
		traces = append(traces, addr.String()+" ", addr.String()+"/")
	}
	if left := s.host.Snapshot().Matching(traces...); len(left) > 0 {
		s.t.Errorf("left of %s:\n%s", c.Name, left)
	}
}

// wantSameFacts compares two snapshots in any order, less what differs between hosts.
func wantSameFacts(t *testing.T, want, got rig.Snapshot) {
	t.Helper()
	facts := func(s rig.Snapshot) rig.Snapshot {
		s = s.Without("eth0")
		for i, line := range s {
			if strings.HasPrefix(line, "link ") {
				s[i], _, _ = strings.Cut(line, " mac ")
			}
		}
		slices.Sort(s)
		return s
	}
	if diff := facts(want).Diff(facts(got)); diff != "" {
		t.Errorf("the host differs (-want +got):\n%s", diff)
	}
}

// attachmentName is the name of the host veth and the record of a container's
// eth0, as docs/state.md gives it.
func attachmentName(id string) string {
	sum := sha256.Sum256([]byte(id + "\x00eth0"))
	return "vethg" + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:]))[:10]
}

// addressesInside reads the addresses of a container whose ADD gave no result.
func addressesInside(c *rig.Container) (ipv4, ipv6 netip.Addr) {
	for _, line := range c.Snapshot().Matching("addr ").Matching("dev eth0") {
		if addr := netip.MustParsePrefix(strings.Fields(line)[1]).Addr(); addr.Is4() {
			ipv4 = addr
		} else {
			ipv6 = addr
		}
	}
	return ipv4, ipv6
}
