//go:build e2e

package e2e

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestFirewalldWhereTheOperatorGaveTheBridgeItsGateway(t *testing.T) {
	s := newWalledSite(t)
	s.host.StartFirewalld2("nftables")
	s.host.Sh(`ip link add br0 up type bridge
		ip addr add 172.22.0.1/24 dev br0; ip addr add fd00:22::1/64 dev br0 nodad
		sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1`)
	s.host.WriteFile("/run/br0.conflist", rig.Chain("1.0.0", "mynet", `{"type": "bridge", "bridge": "br0", "ipMasq": true, "hairpinMode": true, "ipam": {"type": "host-local",
		"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}`,
		`{"type": "firewall"}`, `{"type": "portmap", "capabilities": {"portMappings": true}}`))
	s.host.MustGangway("migrate", "-w", "/run/br0.conflist")
	s.wantThrough(s.attach("web", s.host.ReadFile("/run/br0.conflist"), rig.Publish(8080, 80)))
}
