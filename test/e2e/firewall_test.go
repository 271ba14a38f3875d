//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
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

// installFirewall gives the host, and not the real machine, the files of the
// package that has program, and an /etc that it can write to.
func (s *walledSite) installFirewall(program string) {
	s.t.Helper()
	path, err := exec.LookPath(program)
	if err != nil && os.Getenv("GANGWAY_E2E_FIREWALLS") != "1" {
		s.t.Skipf("%s is not on PATH; to have it fetched, run: GANGWAY_E2E_FIREWALLS=1 make e2e", program)
	}
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		s.t.Fatal(err)
	}
	// /etc is copied, as a user namespace may not put an overlay on a folder with mounts in it.
	s.host.Run("sh", "-ec", `mkdir -p /run/own/etc /run/own/usr/lib
		cp -RPp /etc/. /run/own/etc 2>/dev/null || true
		if [ -d "$0/etc" ] && [ "$0" != / ]; then
			cp -R "$0/etc" "$0/usr" /run/own
			[ ! -d "$0/lib" ] || cp -R "$0/lib" /run/own/usr
			for dir in lib share sbin; do mount -t overlay -o "lowerdir=/run/own/usr/$dir:/usr/$dir" overlay "/usr/$dir"; done
		fi
		mount --bind /run/own/etc /etc`, filepath.Join(path, "../../.."))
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
