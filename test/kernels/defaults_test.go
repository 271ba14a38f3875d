//go:build kernels

package kernels

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// Old kernels differ in what postrouting knows of a packet, and in what a bridge's rules see.
func TestSafeDefaults(t *testing.T) {
	lan := rig.NewLAN(t)
	host := lan.Host("host")
	web, thief := attach(host, "web", mynet, rig.Publish(8080, 80)), attach(host, "thief", mynet)
	lan.Router.ReachesAll(host.Port(8080), "web")
	host.Diagnose().WantNone()

	t.Log("the host routes for nobody else")
	lan.Internet.Serve(443)
	client := lan.Client("client")
	host.Sh("echo 0 >/proc/sys/net/ipv4/conf/all/send_redirects; echo 0 >/proc/sys/net/ipv4/conf/%s/send_redirects", rig.Uplink)
	client.Sh("ip route add %s via %s; ip route add %s via %s", lan.Internet.IPv4, host.IPv4, lan.Internet.IPv6, host.IPv6)
	client.Blocked(lan.Internet.Port(443)...)

	t.Log("a neighbour cannot take an address")
	thief.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad", web.IPv4, web.IPv6)
	web.Sh("ip link set eth0 down")
	host.Sh("ip neigh flush all")
	host.Blocked(web.Port(80)...)

	host.Sh("nft flush ruleset; ip neigh flush all")
	host.ReachesAll(web.Port(80), "thief")
	client.ReachesAll(lan.Internet.Port(443), "internet")
}
