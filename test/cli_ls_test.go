package test

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gangway-cni/gangway/test/rig"
)

// wantTable compares a command's table with rows whose cells are one space apart.
func wantTable(t *testing.T, got string, rows ...string) {
	t.Helper()
	got = regexp.MustCompile(` +\d+[sm] +`).ReplaceAllString(got, " AGE ")
	got = regexp.MustCompile(` +`).ReplaceAllString(got, " ")
	if diff := cmp.Diff(strings.Join(rows, "\n")+"\n", got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestLs(t *testing.T) {
	const (
		header = "NETWORK WORKLOAD CONTAINER ADDRESSES PORTS AGE STATE"
		job    = "mynet default/web 3f9a1c2e 172.22.0.2,fd00:22::2 8080-8082->80-82/tcp+udp AGE alive"
		pod    = `othernet kube-system/dns\x1b[2J pod 172.23.0.2,fd00:23::2 127.0.0.1:53->80/tcp,[::]:54->80/tcp AGE alive`
		bare   = "mynet bare bare 172.22.0.3,fd00:22::3 - AGE dead"
	)
	s := newSite(t)
	wantTable(t, s.host.MustGangway("ls"), header)
	wantJSON(t, s.host.MustGangway("ls", "--json"), `{"attachments": []}`)

	web := s.host.Container("web")
	web.ID = "3f9a1c2e-0b7d-4c55-9e21-6a8f0d4b7c13"
	web.MustAdd(mynet, rig.Arg("NOMAD_NAMESPACE", "default"), rig.Arg("NOMAD_JOB_ID", "web"), rig.Publish(8081, 81), rig.Publish(8080, 80), rig.Publish(8082, 82))
	s.attach("pod", othernet, rig.Arg("K8S_POD_NAMESPACE", "kube-system"), rig.Arg("K8S_POD_NAME", "dns\x1b[2J"), tcpOn("127.0.0.1", 53), tcpOn("::", 54))
	s.end(s.attach("bare", mynet))

	before := s.host.Snapshot()
	for filter, rows := range map[string][]string{
		"":                          {job, pod, bare},
		"--network mynet":           {job, bare},
		"--network nowhere":         nil,
		"--port 8082":               {job},
		"--port 8083":               nil,
		"--port 80":                 nil,
		"--port 53/tcp":             {pod},
		"--port 53/udp":             nil,
		"--address fd00:22:0::3":    {bare},
		"--address 172.22.0.0/24":   {job, bare},
		"-n othernet -a 172.22.0.2": nil,
	} {
		wantTable(t, s.host.MustGangway(strings.Fields("ls "+filter)...), slices.Concat([]string{header}, rows)...)
	}
	wantJSON(t, s.host.MustGangway("ls", "--json", "--port", "8080"), `{"attachments": [{
		"containerID": "`+web.ID+`", "ifName": "eth0", "network": "mynet", "workload": {"kind": "job", "group": "", "namespace": "default", "name": "web"},
		"addresses": ["172.22.0.2/24", "fd00:22::2/64"], "hostLink": "*", "netns": "/run/netns/web", "created": "*", "state": "alive",
		"policies": [], "auditedPolicies": [], "drops": {"ingress": 0, "egress": 0},
		"ports": [{"protocol": "tcp", "hostIP": "", "hostPort": 8080, "containerPort": 80, "count": 3},
			{"protocol": "udp", "hostIP": "", "hostPort": 8080, "containerPort": 80, "count": 3}]}]}`)
	wantText(t, s.host.MustGangway("__complete", "ls", "--network", ""), "mynet\nothernet\n")
	wantText(t, s.host.MustGangway("__complete", "doctor", "--port", ""), "8080\n")
	wantText(t, s.host.MustGangway("__complete", "detach", ""), "3f9a1c2e\nbare\npod\n")
	followed := s.host.MustGangway("doctor", "--port", "53")
	wantText(t, followed, `dns\x1b[2J`)
	wantNoText(t, followed, "\x1b")
	s.host.Unchanged(before)

	for _, misuse := range []string{"ls --port 0", "ls --port 65536", "ls --port 80/icmp", "ls --address web", "ls web", "doctor --port http", "networks mynet"} {
		if out := s.host.Gangway(strings.Fields(misuse)...); out.ExitCode != 2 || out.Stdout != "" {
			t.Errorf("gangway %s: want exit 2, got %v", misuse, out)
		}
	}
}

func TestNetworks(t *testing.T) {
	s := newSite(t)
	wantJSON(t, s.host.MustGangway("networks", "--json"), `{"networks": []}`)
	s.attach("web", mynet)
	s.attach("db", mynet)
	s.attach("small", rig.Conflist("few", `"ingressPolicy": "open", "ipam": {"subnet": "172.24.0.0/24", "rangeStart": "172.24.0.10", "rangeEnd": "172.24.0.14"}`))
	s.attach("static", rig.Conflist("static", `"ipam": {"type": "static", "addresses": [{"address": "172.25.0.2/24", "gateway": "172.25.0.1"}]}`))
	s.attach("switch", rig.Chain("1.1.0", "switch", `{"type": "gangway", "ipam": {}}`))
	s.host.WriteFile(mynetLeases+"172.22.0.200", "someone-elses\r\neth0")

	wantTable(t, s.host.MustGangway("networks"),
		"NETWORK SUBNET BRIDGE POLICY USED FREE",
		"few 172.24.0.0/24 gw-few open 1 4",
		"mynet 172.22.0.0/24 gw-mynet published 3 250",
		"mynet fd00:22::/64 gw-mynet published 2 >1e9",
		"static 172.25.0.0/24 gw-static published 1 -",
		"switch - gw-switch published - -")
	wantJSON(t, s.host.MustGangway("networks", "--json"), `{"networks": [
		{"name": "few", "bridge": "gw-few", "ingressPolicy": "open", "attachmentCount": 1, "subnets": [{"subnet": "172.24.0.0/24", "gateway": "172.24.0.1", "used": 1, "free": 4}]},
		{"name": "mynet", "bridge": "gw-mynet", "ingressPolicy": "published", "attachmentCount": 2, "subnets": [
			{"subnet": "172.22.0.0/24", "gateway": "172.22.0.1", "used": 3, "free": 250},
			{"subnet": "fd00:22::/64", "gateway": "fd00:22::1", "used": 2, "free": 9007199254740991}]},
		{"name": "static", "bridge": "gw-static", "ingressPolicy": "published", "attachmentCount": 1, "subnets": [{"subnet": "172.25.0.0/24", "gateway": "172.25.0.1", "used": 1, "free": null}]},
		{"name": "switch", "bridge": "gw-switch", "ingressPolicy": "published", "attachmentCount": 1, "subnets": []}]}`)
	s.host.Diagnose().WantNone()
}
