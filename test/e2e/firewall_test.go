//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A walledSite is a host with a real firewall, a client on its LAN, and a server
// on port 443 of the internet.
type walledSite struct {
	t      *testing.T
	lan    *rig.LAN
	host   *rig.Host
	client *rig.Node
}

func newWalledSite(t *testing.T) *walledSite {
	t.Helper()
	t.Parallel()
	lan := rig.NewLAN(t)
	lan.Internet.Serve(443)
	return &walledSite{t, lan, lan.Host("host"), lan.Client("client")}
}

// firewallds start this machine's firewalld, and trixie's, which dispatches packets in another way.
var firewallds = map[string]func(h *rig.Host, backend string){"own": (*rig.Host).StartFirewalld, "trixie": (*rig.Host).StartFirewalld2}

// eachFirewalld runs a test with each of them.
func eachFirewalld(t *testing.T, backend string, test func(t *testing.T, s *walledSite)) {
	t.Helper()
	t.Parallel()
	for name, start := range firewallds {
		t.Run(name, func(t *testing.T) {
			s := newWalledSite(t)
			start(s.host, backend)
			test(t, s)
		})
	}
}

func walledNetwork(keys ...string) string {
	return rig.Conflist("mynet", strings.Join(append(keys, `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`), ", "))
}

// attach adds a container that serves on port 80.
func (s *walledSite) attach(name, conflist string, options ...rig.Option) *rig.Container {
	s.t.Helper()
	c := s.host.Container(name)
	c.Serve(80)
	c.MustAdd(conflist, options...)
	return c
}

// wantThrough checks c's egress, and its port 8080 from the LAN, the host and itself.
func (s *walledSite) wantThrough(c *rig.Container) {
	s.t.Helper()
	c.ReachesAll(s.lan.Internet.Port(443), "internet")
	for _, from := range []*rig.Node{s.client, s.host.Node, c.Node} {
		from.ReachesAll(s.host.Port(8080), c.Name)
	}
	s.host.ReachesAll(rig.Targets(8080, rig.Localhost4), c.Name)
}

func (s *walledSite) wantNoEgress(c *rig.Container) {
	s.t.Helper()
	c.Blocked(s.lan.Internet.Port(443)...)
}

// wantWalled checks that the firewall keeps the LAN from the host's own ports.
func (s *walledSite) wantWalled(from *rig.Node) {
	s.t.Helper()
	defer s.host.Serve(2379).Close()
	s.host.ReachesAll(s.host.Port(2379), s.host.Name)
	from.Blocked(s.host.Port(2379)...)
}

// routeTo gives from a route to c through the host.
func (s *walledSite) routeTo(from *rig.Node, c *rig.Container) {
	s.t.Helper()
	from.Sh("ip route replace %s via %s; ip route replace %s via %s", c.IPv4, s.host.IPv4, c.IPv6, s.host.IPv6)
}
