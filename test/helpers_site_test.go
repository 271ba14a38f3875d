// Package test drives the built binary as a runtime does, on throwaway hosts,
// and judges it by real packets.
package test

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	ipamV4   = `"ipam": {"subnet": "172.22.0.0/24"}`
	ipamV6   = `"ipam": {"subnet": "fd00:22::/64"}`
	ipamDual = `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`
	// ipamSingle has one address of each family, so each container reuses the last one's.
	ipamSingle = `"ipam": {"ranges": [
		[{"subnet": "172.22.0.0/24", "rangeStart": "172.22.0.2", "rangeEnd": "172.22.0.2"}],
		[{"subnet": "fd00:22::/64", "rangeStart": "fd00:22::2", "rangeEnd": "fd00:22::2"}]]}`

	mynetBridge = "gw-mynet"
	mynetLeases = "/var/lib/cni/networks/mynet/"
)

var (
	// mynet and othernet are dual-stack networks with every default.
	mynet    = mynetWith(ipamDual)
	othernet = rig.Conflist("othernet", `"ipam": {"ranges": [[{"subnet": "172.23.0.0/24"}], [{"subnet": "fd00:23::/64"}]]}`)

	mynetGateways = []netip.Addr{netip.MustParseAddr("172.22.0.1"), netip.MustParseAddr("fd00:22::1")}
)

// mynetWith returns a network called mynet with the given keys.
func mynetWith(keys ...string) string {
	return rig.Conflist("mynet", strings.Join(keys, ", "))
}

// A site is a host with FORWARD at DROP, a client on its LAN, and a server on
// port 443 of the internet.
type site struct {
	t        *testing.T
	lan      *rig.LAN
	host     *rig.Host
	client   *rig.Node
	internet *rig.Node
}

// newSite also marks the test as parallel.
func newSite(t *testing.T) *site {
	t.Helper()
	t.Parallel()
	return newSerialSite(t)
}

// newSerialSite is for a test whose load would make others time out.
func newSerialSite(t *testing.T) *site {
	t.Helper()
	lan := rig.NewLAN(t)
	s := &site{t: t, lan: lan, host: lan.Host("host"), client: lan.Client("client"), internet: lan.Internet}
	s.host.DropForward()
	s.internet.Serve(443)
	return s
}

// attach adds a container that serves on port 80.
func (s *site) attach(name, conflist string, options ...rig.Option) *rig.Container {
	s.t.Helper()
	c := s.host.Container(name)
	c.Serve(80)
	c.MustAdd(conflist, options...)
	return c
}

// wantEgress checks that c reaches the internet, as the host, in each of its families.
func (s *site) wantEgress(c *rig.Container) {
	s.t.Helper()
	for _, target := range inFamiliesOf(c.Node, s.internet.Port(443)) {
		wantSeenAs(s.t, c.Reaches(target, "internet"), s.host.Node)
	}
}

// wantPublished checks that the client reaches c at the host's port, as itself,
// in each of c's families.
func (s *site) wantPublished(c *rig.Container, port int) {
	s.t.Helper()
	for _, target := range inFamiliesOf(c.Node, s.host.Port(port)) {
		wantSeenAs(s.t, s.client.Reaches(target, c.Name), s.client)
	}
}

// wantRefused checks that an ADD fails with a one-line CNI error that mentions
// each of texts, and changes nothing on the host or in the container. It
// returns the error's code.
func (s *site) wantRefused(c *rig.Container, conflist string, options []rig.Option, texts ...string) uint {
	s.t.Helper()
	host, inside := s.host.Snapshot(), c.Snapshot()
	_, err := c.Add(conflist, options...)
	wantCNIError(s.t, err, texts...)
	s.host.Unchanged(host)
	if diff := inside.Diff(c.Snapshot()); diff != "" {
		s.t.Errorf("the refused ADD changed the container:\n%s", diff)
	}
	return rig.Code(err)
}

func sending(options ...rig.Option) []rig.Option { return options }

// tcpOn publishes container port 80 at one TCP port of hostIP.
func tcpOn(hostIP string, port int) rig.Option {
	return rig.Ports(rig.Port{HostPort: port, ContainerPort: 80, Protocol: "tcp", HostIP: hostIP})
}

func inFamiliesOf(n *rig.Node, targets []rig.Target) []rig.Target {
	return slices.DeleteFunc(targets, func(target rig.Target) bool {
		return !slices.ContainsFunc(n.Addrs(), func(a netip.Addr) bool { return a.Is4() == target.Addr().Is4() })
	})
}

func wantSeenAs(t *testing.T, seen netip.Addr, n *rig.Node) {
	t.Helper()
	if !slices.Contains(n.Addrs(), seen) {
		t.Errorf("the server saw %v, want %s, %v", seen, n.Name, n.Addrs())
	}
}

func wantCNIError(t *testing.T, err error, texts ...string) {
	t.Helper()
	if rig.Code(err) == 0 {
		t.Fatalf("got %v, want a CNI error that mentions %q", err, texts)
	}
	if strings.Contains(err.Error(), "\n") {
		t.Errorf("the error is more than one line: %q", err)
	}
	wantText(t, err.Error(), texts...)
}

func wantText(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("no %q in: %s", text, got)
		}
	}
}

func wantNoText(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if strings.Contains(got, text) {
			t.Errorf("unwanted %q in: %s", text, got)
		}
	}
}

func wantAddrs(t *testing.T, c *rig.Container, want ...string) {
	t.Helper()
	var got []string
	for _, addr := range c.Addrs() {
		got = append(got, addr.String())
		wantText(t, c.Snapshot().String(), "addr "+addr.String()+"/")
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s has %v, want %v", c.Name, got, want)
	}
}
