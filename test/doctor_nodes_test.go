package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDoctorFindsAnotherNodeWhereverItsRouteStands(t *testing.T) {
	s := newSite(t)
	s.attach("pod", mynetWith(ipamV4, `"clusterCIDRs": ["172.16.0.0/12"], "ingressCIDRs": ["0.0.0.0/0"]`))
	s.sh("ip link set gw-mynet type bridge nf_call_iptables 1")
	s.sh("ip route add 172.27.37.0/24 via 192.0.2.77 table 9") // which no rule leads to
	s.host.Diagnose().Want("note", "node-route", "172.16.0.0/12")
	s.sh("ip route add 172.27.37.0/24 via 192.0.2.77")
	s.host.Diagnose().WantNone()

	s.sh(`ip route del 172.27.37.0/24; ip route add 172.22.37.0/24 via 192.0.2.77
		for i in $(seq 2000); do echo route add 10.$((i / 256)).$((i % 256)).0/24 via 192.0.2.1; done | ip -batch -`)
	s.host.Diagnose().WantNone()
	s.sh("iptables -I FORWARD -s 192.0.2.77 -j DROP")
	s.host.Diagnose().Want("fault", "iptables-drop", "node 192.0.2.77")
}

func TestDoctorNamesAnEditedConflistOnTheWayToAContainer(t *testing.T) {
	s := newSite(t)
	const dir, file = "/run/net.d", "/run/net.d/mynet.conflist"
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.WriteFile(file, mynetWith(ipamDual, `"ingressCIDRs": ["192.0.2.0/24"]`))
	s.host.Diagnose("--conf-dir", dir, "--port", "8080").Want("note", "conflist", file)
	s.host.Mend(s.host.Diagnose("--conf-dir", dir, "--from", s.client.IPv4.String(), "--to", web.IPv4.String()+":80").Want("note", "conflist", "ingressCIDRs"))
	s.host.Diagnose("--conf-dir", dir, "--port", "8080").WantNone()
}
