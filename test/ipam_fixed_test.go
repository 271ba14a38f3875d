package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestFixedAddressLeavesTheCursor(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{
		"as gangway":      mynetWith(ipamV4),
		"under the names": chainOf(`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "172.22.0.0/24"}}`),
	} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			s.attach("dns", conflist, rig.Arg("IP", "172.22.0.53"))
			wantAddrs(t, s.attach("web", conflist), "172.22.0.2")
			wantAddrs(t, s.attach("dns2", conflist, rig.Arg("IP", "172.22.0.54")), "172.22.0.54")
			s.attach("next-in-line", conflist, rig.Arg("IP", "172.22.0.3"))
			wantAddrs(t, s.attach("db", conflist), "172.22.0.4")
		})
	}
}

func TestRangeStartReservesABlockForFixedAddresses(t *testing.T) {
	s := newNamesSite(t)
	const ipam = `"ipam": {"type": "host-local", "ranges": [
		[{"subnet": "172.22.0.0/24", "rangeStart": "172.22.0.100", "rangeEnd": "172.22.0.199"}], [{"subnet": "fd00:22::/64", "rangeStart": "fd00:22::100"}]]}`
	conflist, late := mynetWith(ipam), s.host.Container("late")
	at := func(addrs string) []rig.Option { return sending(rig.Arg("IP", addrs)) }
	s.wantRefused(late, chainOf(`{"type": "bridge", `+ipam+`}`), at("172.22.0.53"), "none of the network's ranges")

	dns := s.attach("dns", conflist, rig.Arg("IP", "172.22.0.53,fd00:22::53"), rig.Publish(8080, 80))
	wantAddrs(t, dns, "172.22.0.53", "fd00:22::53")
	s.wantWorking(dns, 8080)
	wantAddrs(t, s.attach("web", conflist), "172.22.0.100", "fd00:22::100")
	s.wantRefused(late, conflist, at("172.22.0.53"), "container dns")
	s.wantRefused(late, conflist, at("172.22.0.1"), "gateway")
	for _, addr := range []string{"172.22.0.0", "172.22.0.255", "172.22.1.1", "fd00:22::"} {
		s.wantRefused(late, conflist, at(addr), addr, "subnets")
	}

	t.Log("the host may keep addresses of its own in the block")
	s.sh("ip addr add 172.22.0.10/24 dev gw-mynet")
	s.wantRefused(late, conflist, at("172.22.0.10"), "the host's own", mynetBridge)
	s.sh("ip addr del 172.22.0.10/24 dev gw-mynet")

	t.Log("another network on the bridge keeps its own part of the subnet")
	s.attach("other", rig.Conflist("othernet", `"bridge": "gw-mynet", "ipam": {"subnet": "172.22.0.0/24", "rangeStart": "172.22.0.200"}`))
	s.wantRefused(late, conflist, at("172.22.0.201"), "othernet")

	s.host.Diagnose().WantNone()
	dns.MustDel(conflist)
	s.wantNoTraceOf(dns)
}

func TestFixedAddressOnTheLANStaysInItsRange(t *testing.T) {
	s := newSite(t)
	s.bridgeTheLAN()
	conflist := mynetWith(onTheLAN, `"isGateway": false, "ipam": {"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.200"}`)
	s.attach("web", conflist, rig.Arg("IP", "192.0.2.222"))
	s.wantRefused(s.host.Container("late"), conflist, sending(rig.Arg("IP", s.client.IPv4.String())), "another machine's", "rangeStart")
}
