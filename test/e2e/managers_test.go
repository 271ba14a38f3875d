//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const managerPatience = time.Minute

// newManagedSite has the packaged snippets, an /etc of its own, and two bridges of
// the operator's with names like gangway's. With /sys read-only, neither manager
// waits for udev.
func newManagedSite(t *testing.T) *walledSite {
	s := newWalledSite(t)
	s.host.Sh(`mkdir -p /run/own /run/NetworkManager/conf.d /run/systemd/network
		cp -RPp /etc/. /run/own 2>/dev/null || true
		rm -rf /run/own/NetworkManager /run/own/systemd
		grep -q ^systemd-network: /run/own/passwd || echo systemd-network:x:998:998::/:/bin/false >>/run/own/passwd
		mount --bind /run/own /etc
		mount -o remount,ro,bind /sys
		cp %[1]q/10-gangway.conf /run/NetworkManager/conf.d
		cp %[1]q/10-gangway.network /run/systemd/network`, rig.Path(t, "scripts", "packaging"))
	s.host.StartBus()
	return s
}

// attachEverywhere adds a container to gangway's default bridge, to one named as
// Nomad's, and to a cni0 that was there before.
func (s *walledSite) attachEverywhere() map[string]*rig.Container {
	s.host.Sh(`ip link add cni0 up type bridge
		ip link add gw-office up type bridge; ip addr add 203.0.113.1/24 dev gw-office`)
	attached := map[string]*rig.Container{}
	for i, bridge := range []string{"gw-net0", "nomad", "cni0"} {
		keys := fmt.Sprintf(`"bridge": %q, "ipam": {"ranges": [[{"subnet": "172.22.%[2]d.0/24"}], [{"subnet": "fd00:22:%[2]d::/64"}]]}`, bridge, i)
		attached[bridge] = s.attach(bridge, rig.Conflist(fmt.Sprint("net", i), keys))
	}
	return attached
}

// awaitOutput waits until a script prints text.
func (s *walledSite) awaitOutput(script, text string) {
	s.t.Helper()
	rig.Eventually(s.t, managerPatience, func() error {
		if out := s.host.Try("sh", "-c", script); !strings.Contains(out.Stdout, text) {
			return fmt.Errorf("no %q from %s: %v", text, script, out)
		}
		return nil
	})
}

func TestNetworkManagerLeavesTheBridgesAlone(t *testing.T) {
	s := newManagedSite(t)
	s.host.WriteFile("/etc/NetworkManager/NetworkManager.conf", `[main]
plugins=keyfile
dns=none
hostname-mode=none
no-auto-default=*
auth-polkit=false
[connectivity]
enabled=false
[device-uplink]
match-device=interface-name:eth0
managed=0
`)
	s.host.Start(exec.Command("NetworkManager-trixie", "--no-daemon"))
	s.awaitOutput("nmcli-trixie -g RUNNING general", "running")
	attached := s.attachEverywhere()
	s.awaitOutput("nmcli-trixie -g DEVICE,STATE device", "gw-office:connected")

	s.host.Sh("nmcli-trixie networking off")
	s.awaitOutput("ip -4 addr show gw-office | grep -c inet", "0") // the control
	s.host.Sh("nmcli-trixie networking on")
	for bridge, c := range attached {
		s.awaitOutput("nmcli-trixie -g DEVICE,STATE device", bridge+":unmanaged")
		s.host.ReachesAll(c.Port(80), c.Name)
	}
}

func TestNetworkdLeavesTheBridgesAlone(t *testing.T) {
	s := newManagedSite(t)
	s.host.WriteFile("/run/systemd/network/99-all.network", "[Match]\nName=*\n[Network]\nLinkLocalAddressing=no\nConfigureWithoutCarrier=yes\n")
	s.host.WriteFile("/run/systemd/network/00-uplink.network", "[Match]\nName=eth0 lo\n[Link]\nUnmanaged=yes\n")
	start := func() *rig.Process {
		p := s.host.Start(exec.Command("systemd-networkd-trixie"))
		s.awaitOutput("cat /run/systemd/netif/links/1", "ADMIN_STATE=unmanaged")
		return p
	}
	awaitState := func(link, state string) {
		t.Helper()
		s.awaitOutput(fmt.Sprintf("cat /run/systemd/netif/links/$(cat /sys/class/net/%s/ifindex)", link), "ADMIN_STATE="+state)
	}
	networkd := start()
	attached := s.attachEverywhere()
	wantUnmanaged := func() {
		t.Helper()
		awaitState("gw-office", "configured")
		for bridge, c := range attached {
			awaitState(bridge, "unmanaged")
			s.host.ReachesAll(c.Port(80), c.Name)
		}
	}
	wantUnmanaged()

	networkd.Kill()
	s.host.Sh("rm /run/systemd/netif/links/*; ip addr replace 203.0.113.1/24 dev gw-office")
	start()
	s.awaitOutput("ip -4 addr show gw-office | grep -c inet", "0") // the control
	wantUnmanaged()
}
