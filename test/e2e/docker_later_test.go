//go:build e2e

package e2e

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// dockerd sets FORWARD to DROP only if it is the one that makes the host a router.
func TestDockerStartsAfterTheFirstADD(t *testing.T) {
	c := &nomadCluster{LAN: rig.NewLAN(t), t: t}
	c.Internet.Serve(443)
	host, laptop := c.newDockerClient("host"), c.Client("laptop")
	host.dockerd.Signal(syscall.SIGTERM)
	host.dockerd.Wait()
	host.Reboot()
	host.furnish()

	web := host.Container("web")
	web.Serve(80)
	web.MustAdd(rig.Conflist("mynet", `"ipam": {"ranges": [[{"subnet": "10.77.3.0/25"}], [{"subnet": "fd77::/64"}]]}`), rig.Publish(8080, 80))
	host.startDocker()
	id := strings.TrimSpace(host.docker("run", "--detach", "--publish", "8081:80", "busybox:1"))
	inspect := func(field string) string {
		return strings.TrimSpace(host.docker("inspect", "--format", "{{"+field+"}}", id))
	}
	theirs := host.Enter("theirs", "/proc/"+inspect(".State.Pid")+"/ns/net")
	theirs.IPv4 = netip.MustParseAddr(inspect(".NetworkSettings.IPAddress"))
	theirs.Serve(80)

	host.Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects")
	laptop.Sh("ip route add %s via %s; ip route add %s via %s", c.Internet.IPv4, host.IPv4, c.Internet.IPv6, host.IPv6)
	wantWorking := func() {
		t.Helper()
		theirs.Reaches(rig.TCP(c.Internet.IPv4, 443), "internet")
		laptop.Reaches(rig.TCP(host.IPv4, 8081), "theirs")
		web.ReachesAll(c.Internet.Port(443), "internet")
		laptop.ReachesAll(host.Port(8080), "web")
		laptop.Blocked(c.Internet.Port(443)...)
	}
	wantWorking()
	host.MustGangway("repair")
	wantWorking()

	host.Sh("iptables -P FORWARD ACCEPT")
	laptop.Reaches(rig.TCP(c.Internet.IPv4, 443), "internet")
}
