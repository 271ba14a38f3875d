package test

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const bridgeV4Entry = `{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24"}}`

// afterALaterPlugin attaches c with bridge, and returns calls for the rest of a chain.
// Their prevResult has addresses where bridge's had 172.22.0.2/24.
func afterALaterPlugin(c *rig.Container, addresses ...string) func(command, entry string) rig.Call {
	c.Serve(80)
	result, _ := json.Marshal(c.MustAdd(chainOf(bridgeV4Entry)))
	prev := strings.Replace(string(result), "172.22.0.2/24", strings.Join(addresses, `", "interface": 2}, {"address": "`), 1)
	return func(command, entry string) rig.Call {
		call := c.Call(command, chainOf(entry), rig.Publish(8080, 80))
		call.Stdin = `{"prevResult": ` + prev + "," + call.Stdin[1:]
		return call
	}
}

func TestFirewallOpensAnAddressThatALaterPluginAdded(t *testing.T) {
	bothWays(t, func(_ *testing.T, s *site) {
		web := s.host.Container("web")
		call := afterALaterPlugin(web, "172.22.0.2/24", "172.23.0.7/24")
		web.Sh("ip addr add 172.23.0.7/24 dev eth0; ip addr add 172.23.0.8/24 dev eth0")
		s.host.Sh("ip route add 172.23.0.0/24 dev cni0")
		s.lan.Router.Sh("ip route add 172.22.0.0/15 via %s", s.host.IPv4)
		sendFrom := func(addr string) { web.Sh("ip route replace default via 172.22.0.1 src %s", addr) }
		internet := rig.TCP(s.internet.IPv4, 443)

		s.mustInvoke(call("ADD", firewallEntry))
		sendFrom("172.23.0.8")
		web.Blocked(internet)
		sendFrom("172.23.0.7")
		web.Reaches(internet, "internet")
		s.host.Sh("rm -rf /run/gangway")
		s.mustInvoke(call("CHECK", firewallEntry))
		web.Reaches(internet, "internet")
		s.mustInvoke(call("DEL", firewallEntry))
		web.Blocked(internet)
	})
}

func TestPortsFollowAnAddressThatALaterPluginChanged(t *testing.T) {
	bothWays(t, func(_ *testing.T, s *site) {
		web := s.host.Container("web")
		call := afterALaterPlugin(web, "172.22.0.99/24")
		web.Sh("ip addr flush dev eth0; ip addr add 172.22.0.99/24 dev eth0; ip route add default via 172.22.0.1")
		s.mustInvoke(call("ADD", portmapEntry))
		s.host.ReachesAll(rig.Targets(8080, s.host.IPv4, rig.Localhost4), "web")
		s.mustInvoke(call("CHECK", portmapEntry))
		s.mustInvoke(call("DEL", portmapEntry))
		s.host.Blocked(rig.TCP(s.host.IPv4, 8080))
		s.host.Reaches(rig.TCP(netip.MustParseAddr("172.22.0.99"), 80), "web")
	})
}

func TestPortsToAnAddressOutsideTheBridgesSubnetAreRefused(t *testing.T) {
	s := newNamesSite(t)
	_, err := s.host.Invoke(afterALaterPlugin(s.host.Container("web"), "172.23.0.7/24")("ADD", portmapEntry))
	wantCNIError(t, err, "172.23.0.7", "172.22.0.0/24")
}
