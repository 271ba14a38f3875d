package test

import (
	"encoding/json"
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestDoctorFollowsAPortToItsListener(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	web.MustAdd(mynet, rig.Publish(8080, 80))
	follow := func(port string) rig.Diagnosis { return s.host.Diagnose("--port", port) }
	port := rig.TCP(s.host.IPv4, 8080)

	web.Serve(3000)
	s.client.Blocked(port)
	follow("8080").Want("fault", "listener", "nothing listens on port 80/tcp in the container", "listens on port 3000")

	local := web.ServeOn(rig.TCP(rig.Localhost4, 80))
	s.client.Blocked(port)
	follow("8080").Want("fault", "listener", "listens on 127.0.0.1 only", "listen on 0.0.0.0")
	local.Close()

	web.ServeOn(rig.TCP(netip.IPv4Unspecified(), 80))
	s.client.Reaches(port, "web")
	s.client.Blocked(rig.TCP(s.host.IPv6, 8080))
	follow("8080").Want("note", "listener", "0.0.0.0 only", "fd00:22::2")

	web.ServeOn(rig.TCP(web.IPv6, 80))
	follow("8080").WantNone()
	follow("8080/udp").Want("fault", "listener", "nothing listens on port 80/udp")
	wantText(t, s.host.MustGangway("doctor", "--port", "8080"), "port 8080/tcp\n", "172.22.0.2:80", "listens on 0.0.0.0:80", "no faults")

	web.Run("iptables", "-P", "INPUT", "DROP")
	s.client.Blocked(port)
	follow("8080").Want("fault", "container-firewall", "policy of chain INPUT")

	web.Sh("iptables -P INPUT ACCEPT; iptables -t nat -A PREROUTING -p udp -j REDIRECT --to-ports 3000")
	s.client.Reaches(rig.UDP(s.host.IPv4, 8080), "web")
	follow("8080/udp").WantNone()
}

func TestDoctorSaysWhatHasAPortThatIsNotPublished(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, tcpOn("", 8080), tcpOn("127.0.0.1", 8081), tcpOn("192.0.2.99", 8082))
	s.host.Serve(9000)
	s.sh(kubeProxy("30080"))
	follow := func(port string) rig.Diagnosis { return s.host.Diagnose("--port", port) }
	follow("80").Want("fault", "unpublished", "publishes its port 80 as 8080/tcp")
	follow("8080/udp").Want("fault", "unpublished", "as 8080/tcp")
	follow("9000").Want("fault", "unpublished", "a socket on the host listens on 0.0.0.0:9000/tcp")
	follow("30080").Want("fault", "unpublished", "Kubernetes Service")
	follow("8081").Want("note", "host-address", "only the host")
	follow("8082").Want("fault", "host-address", "192.0.2.99, which the host does not have")
}

func TestDoctorKeepsOneContainersFaultFromAnothersPort(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, rig.Publish(8080, 80))
	s.attach("web2", mynet, rig.Publish(8081, 80))
	s.sh("nft delete element inet gangway ports4 '{ tcp . 8081 }'")
	s.host.Diagnose("--port", "8081").Want("fault", "ports")
	s.host.Diagnose("--port", "8080").WantNone()
}

func TestDoctorDoesNotVouchForARouteThatIsMissing(t *testing.T) {
	s := newSite(t)
	const vouches = "has its route"
	port := rig.TCP(s.host.IPv4, 8080)
	web := s.attach("web", mynetWith(ipamV4, `"isGateway": false`), tcpOn("", 8080))
	s.client.Blocked(port)
	s.host.Diagnose().Want("fault", "route", "isGateway")
	s.host.Diagnose("--port", "8080").Want("fault", "route")

	web.MustDel(mynet)
	s.attach("next", mynetWith(ipamV4), tcpOn("", 8080))
	s.client.Reaches(port, "next")
	wantText(t, s.host.MustGangway("doctor", "--port", "8080"), vouches)

	s.sh("ip route del 172.22.0.0/24")
	s.host.Diagnose("--port", "8080").Want("fault", "links", "lacks its route")
	wantNoText(t, s.host.Gangway("doctor", "--port", "8080").Stdout, vouches)
}

func TestDoctorInAnotherNamespaceSaysWhereToRun(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynet, tcpOn("", 8080))
	out := s.host.Try("unshare", "--net", rig.Gangway(t), "doctor", "--port", "8080").Stdout
	wantText(t, out, "run doctor in the runtime's network namespace")
}

// wantJSON compares field names too, in their exact case. "*" stands for any text but "".
func wantJSON(t *testing.T, got, want string) {
	t.Helper()
	var g, w any
	if err := json.Unmarshal([]byte(got), &g); err != nil {
		t.Fatalf("%v in %s", err, got)
	}
	if err := json.Unmarshal([]byte(want), &w); err != nil {
		t.Fatal(err)
	}
	anyText := cmp.FilterValues(func(a, b string) bool { return a == "*" && b != "" || b == "*" && a != "" }, cmp.Ignore())
	if diff := cmp.Diff(w, g, anyText); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestDoctorJSON(t *testing.T) {
	s := newSite(t)
	s.attach("web", mynetWith(ipamV4), tcpOn("", 8080))
	s.host.Sh(forwardingOff)
	const finding = `{"check": "sysctls", "severity": "fault", "network": "mynet", "message": "*", "details": [], "effect": "*", "remedy": "*", "commands": ["gangway repair"]}`
	wantJSON(t, s.host.Gangway("doctor", "--json").Stdout, `{"networkCount": 1, "attachmentCount": 1, "findings": [`+finding+`]}`)
	wantJSON(t, s.host.Gangway("doctor", "--json", "--port", "8080").Stdout, `{"findings": [`+finding+`], "paths": [{"port": "8080/tcp", "containerID": "web", "steps": [
		{"name": "published", "status": "ok", "message": "*", "findings": []},
		{"name": "rules", "status": "fault", "message": "", "findings": [`+finding+`]},
		{"name": "dnat", "status": "ok", "message": "*", "findings": []},
		{"name": "firewall", "status": "ok", "message": "*", "findings": []},
		{"name": "route", "status": "note", "message": "*", "findings": []},
		{"name": "container", "status": "ok", "message": "*", "findings": []},
		{"name": "listener", "status": "ok", "message": "*", "findings": []}]}]}`)
}
