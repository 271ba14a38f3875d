//go:build kernels

package kernels

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestClusterLoadsBridgeNetfilter plays the agent's part: it writes the member, and repairs.
func TestClusterLoadsBridgeNetfilter(t *testing.T) {
	wantNotLoaded(t, "br_netfilter")
	bin := t.TempDir() // for the modprobe that knows where the guest has its modules
	if err := os.Symlink("/modprobe", filepath.Join(bin, "modprobe")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	host := rig.NewHost(t, "host")
	unload := func() { host.Run("/modprobe", "--remove", "br_netfilter") }
	defer unload()
	host.Sh("ip addr add 192.0.2.11/32 dev lo; ip link add br0 up type bridge")
	host.DropForward()
	var vms [2]*rig.Container
	for i := range vms {
		vm := host.Container(fmt.Sprint("vm", i))
		vm.IPv4, vm.IPv6 = netip.MustParseAddr(fmt.Sprint("198.51.100.", i+1)), netip.MustParseAddr(fmt.Sprint("fd00:99::", i+1))
		host.Sh("ip link add %[1]s up master br0 type veth peer eth0 netns %[1]s", vm.Name)
		vm.Sh("ip addr add %s/24 dev eth0; ip addr add %s/64 dev eth0 nodad; ip link set eth0 up", vm.IPv4, vm.IPv6)
		vm.Serve(80)
		vms[i] = vm
	}
	writeMember := func(policies string) {
		host.WriteFile(rig.StateDir+"/gangway/cluster/member.json",
			`{"format": 1, "id": "a", "subnets": ["10.46.0.0/24"], "addresses": ["192.0.2.11"], "policies": {`+policies+`}}`)
	}
	cluster := rig.Conflist("cluster", `"bridge": "gw.cluster", "ipam": {"subnet": "10.46.0.0/24"}`)
	writeMember("")
	db, rival := attach(host, "db", cluster, rig.Job("team-a", "db")), attach(host, "rival", cluster, rig.Job("team-b", "web"))
	web := attach(host, "web", cluster, rig.Job("team-a", "web"))
	rival.ReachesAll(db.Port(80), "db")
	wantNotLoaded(t, "br_netfilter")
	keptApart := func() {
		t.Helper()
		web.ReachesAll(db.Port(80), "db")
		rival.Blocked(db.Port(80)...)
		vms[0].ReachesAll(vms[1].Port(80), "vm1")
	}

	t.Log("the first policy loads the module, and another bridge goes on past FORWARD")
	writeMember(fmt.Sprintf(`"gangway/policy/site": {"index": 1, "items": {"json": %q}}`,
		`{"policies": [{"name": "tenants", "select": {}, "ingress": [{"from": [{"sameNamespace": true}]}]}]}`))
	host.MustGangway("repair")
	keptApart()

	t.Log("so does an ADD that comes before the agent")
	unload()
	web = attach(host, "late", cluster, rig.Job("team-a", "web"))
	keptApart()

	t.Log("the module's own settings would have cut that bridge off")
	host.SetSysctl("bridge/bridge-nf-call-iptables", "1")
	host.SetSysctl("bridge/bridge-nf-call-ip6tables", "1")
	vms[0].Blocked(vms[1].Port(80)...)
}
