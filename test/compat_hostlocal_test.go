package test

import (
	"fmt"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const egressLease = "/var/lib/cni/networks/egress/169.254.172.2"

// callEgress calls host-local for a network of its own, with the key of c's
// attachment, as a plugin in the middle of a chain may.
func (s *site) callEgress(c *rig.Container, command, members string) {
	s.t.Helper()
	s.mustInvoke(rig.Call{
		Plugin: "host-local", Command: command, ContainerID: c.ID, NetNS: c.NetNS, IfName: "eth0",
		Stdin: fmt.Sprintf(`{"cniVersion": "1.1.0", "name": "egress", %s "ipam": {"type": "host-local", "subnet": "169.254.172.0/24"}}`, members),
	})
}

func TestGCKeepsALaterPluginsListedLease(t *testing.T) {
	s := newNamesSite(t)
	web := s.attach("web", namesChain)
	s.callEgress(web, "ADD", "")
	s.callEgress(web, "GC", `"cni.dev/valid-attachments": [{"containerID": "web", "ifname": "eth0"}],`)
	wantText(t, s.host.ReadFile(egressLease), "web")
	s.callEgress(web, "GC", `"cni.dev/valid-attachments": [],`)
	wantNoText(t, s.host.Snapshot().String(), egressLease)
	s.wantEgress(web)
}

// Amazon's chain is a plugin with addresses of its own, one that calls host-local, and portmap.
func TestPortmapBesideALeaseOfAnotherNetwork(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"lease first", "ports first"} {
		t.Run(order, func(t *testing.T) {
			s := newNamesSite(t)
			web := s.attach("web", chainOf(`{"type": "ptp", "ipam": {"type": "static",
				"addresses": [{"address": "172.22.0.7/24", "gateway": "172.22.0.1"}], "routes": [{"dst": "0.0.0.0/0"}]}}`))
			portmap := chainOf(`{"type": "portmap", "capabilities": {"portMappings": true}, "prevResult": {"ips": [{"address": "172.22.0.7/24"}]}}`)
			first := func(command string) { s.callEgress(web, command, "") }
			second := func(command string) { s.mustInvoke(web.Call(command, portmap, rig.Publish(8080, 80))) }
			if order == "ports first" {
				first, second = second, first
			}
			first("ADD")
			second("ADD")
			s.host.MustGangway("repair")
			s.host.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
			wantText(t, s.host.ReadFile(egressLease), "web")
			wantNoText(t, s.host.Snapshot().String(), "egress/172.22.0.7")
			second("DEL")
			first("DEL")
			wantNoText(t, s.host.Snapshot().String(), egressLease, "vethg")
		})
	}
}
