package test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

// The files in testdata/format1 are what 0.1.0 wrote, and those in its folder
// 0.2.0 are that release's. Every later release must open them: never regenerate them.

var storedOrigin = regexp.MustCompile(`"origin":\{"boot":"[^"]+","netns":\d+\}`)

func storedFile(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata/format1", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// hostNetns returns the number by which stored files name the host's network
// namespace: its cookie or, before Linux 5.14, its inode.
func (s *site) hostNetns() (number uint64) {
	s.host.MustDo(func() error {
		socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		if number, err = unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err != nil {
			var stat unix.Stat_t
			err = unix.Stat("/proc/1/ns/net", &stat)
			number = stat.Ino
		}
		return err
	})
	return number
}

// restoreFile puts a stored file at path, as if it had been written on this host since it booted.
func (s *site) restoreFile(name, path string) {
	s.t.Helper()
	origin := fmt.Sprintf(`"origin":{"boot":%q,"netns":%d}`, strings.TrimSpace(s.host.ReadFile("/proc/sys/kernel/random/boot_id")), s.hostNetns())
	s.host.WriteFile(path, storedOrigin.ReplaceAllLiteralString(storedFile(s.t, name), origin))
}

func (s *site) restoreRunFile(name, kind string) {
	s.t.Helper()
	s.restoreFile(name, fmt.Sprintf("/run/gangway/%s-%d.json", kind, s.hostNetns()))
}

// restoreContainer makes the container and the veth that a stored record and alias describe.
func (s *site) restoreContainer(record, alias string) *rig.Container {
	s.t.Helper()
	var r struct {
		ContainerID, MAC string
		Addresses        []struct{ Address, Gateway string }
	}
	if err := json.Unmarshal([]byte(storedFile(s.t, record)), &r); err != nil {
		s.t.Fatal(err)
	}
	c := s.host.Container(r.ContainerID)
	c.Serve(80, 81)
	s.host.Sh("ip link add %s up type veth peer name eth0 address %s netns %s; ip link set %[1]s alias '%[4]s'",
		attachmentName(c.ID), r.MAC, c.Name, strings.TrimSpace(storedFile(s.t, alias)))
	c.Sh(`ip link set eth0 up; ip addr add %s dev eth0; ip addr add %s dev eth0 nodad; ip route add default via %s; ip route add default via %s`,
		r.Addresses[0].Address, r.Addresses[1].Address, r.Addresses[0].Gateway, r.Addresses[1].Gateway)
	c.IPv4, c.IPv6 = addressesInside(c)
	return c
}

func TestFormat1StillOpens(t *testing.T) {
	t.Parallel()
	for _, kept := range []string{"record.json plan.json", "record.json", "plan.json"} {
		t.Run(kept, func(t *testing.T) {
			s := newSite(t)
			web := s.restoreContainer("record.json", "alias")
			if strings.Contains(kept, "record") {
				s.restoreFile("record.json", gangwayRecords+"vethgaeod5os3h4.json")
			}
			if strings.Contains(kept, "plan") {
				s.restoreRunFile("plan.json", "plan")
			}

			s.host.MustGangway("repair")
			s.wantEgress(web)
			wantText(t, s.host.Snapshot().String(), "NOMAD-ADMIN", "10.244.0.0/16", mynetLeases+`172.22.0.2 "web\r\neth0"`)
			// Ports are in the record alone. masqAll hides the client.
			if strings.Contains(kept, "record") {
				web.MustCheck(mynet)
				s.client.ReachesAll(append(s.host.Port(8080), s.host.Port(8081)...), "web")
				s.host.Reaches(rig.TCP(rig.Localhost4, 9090), "web")
				_, err := s.host.Container("late").Add(othernet, rig.Publish(8081, 80))
				wantCNIError(t, err, "job default/web")
			}
			s.mustInvoke(bareDel("web"))
			wantNoText(t, s.host.Snapshot().String(), "vethg", "file ", "8080")
		})
	}
}

// The network is on a hypervisor's bridge. "old" is in its retired subnets, and
// "db" in the bridge's own. db has a port on 127.0.0.1, and a policy admits only the LAN to it.
func TestStateOfTheSecondReleaseStillOpens(t *testing.T) {
	s := newSite(t)
	vm := s.hypervisor()
	s.host.Sh("ip addr add 172.24.0.1/24 dev %[1]s; ip addr add fd00:24::1/64 dev %[1]s nodad", mynetBridge)
	const localnet = "ipv4/conf/" + mynetBridge + "/route_localnet"
	s.host.SetSysctl(localnet, "1")
	old, db := s.restoreContainer("0.2.0/old.json", "0.2.0/old.alias"), s.restoreContainer("0.2.0/db.json", "0.2.0/db.alias")
	for _, c := range []*rig.Container{old, db} {
		s.host.Run("ip", "link", "set", attachmentName(c.ID), "master", mynetBridge, "group", "26487")
		s.restoreFile("0.2.0/"+c.ID+".json", gangwayRecords+attachmentName(c.ID)+".json")
	}
	s.restoreRunFile("0.2.0/plan.json", "plan")
	s.restoreRunFile("0.2.0/policy.json", "policy")
	// With a typo in the file, the policy can come only from what was stored.
	s.host.WritePolicy("team.json", "{")

	wantText(t, s.host.Gangway("repair").String(), "exit 1", "team.json")
	s.wantWorking(old, 7070)
	s.wantWorking(db, 8080)
	s.host.Reaches(rig.TCP(rig.Localhost4, 9090), "db")
	vm.ReachesAll(s.host.Port(7070), "old")
	vm.Blocked(db.Port(80)...)
	// FORWARD's DROP holds for the VM only if the bridge is known to be shared.
	vm.Blocked(s.client.Port(80)...)
	s.host.Sh("rm %s/team.json; iptables -P FORWARD ACCEPT; ip6tables -P FORWARD ACCEPT", rig.PolicyDir)
	s.host.MustGangway("repair")
	vm.ReachesAll(db.Port(80), "db")
	s.wantLeftAlone(vm)

	// gangway undoes what it changed, and no more.
	s.host.Run("ip", "link", "del", "vnet99")
	s.mustInvoke(bareDel("old"))
	s.mustInvoke(bareDel("db"))
	s.host.MustGangway("repair")
	left := s.host.Snapshot().String()
	wantNoText(t, left, "vethg", "file ", "172.24.", "fd00:24:")
	for _, gateway := range mynetGateways {
		wantText(t, left, "addr "+gateway.String()+"/")
	}
	if got := s.host.Sysctl(localnet); got != "0" {
		t.Errorf("route_localnet is %s on the hypervisor's bridge after the last DEL", got)
	}
}

func TestLedgerOfTheSecondReleaseStillOpens(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	const dir, replaced = "/run/cni/bin", "another portmap\n"
	// Another build stands in for the binary of 0.2.0, so the ledger gets its digest.
	binary := host.ReadFile(rig.Gangway(t)) + "0.2.0"
	digest := fmt.Sprintf("%x", sha256.Sum256([]byte(binary)))
	host.WriteFile("/var/lib/gangway/installed.json", regexp.MustCompile(`[0-9a-f]{64}`).ReplaceAllString(storedFile(t, "0.2.0/installed.json"), digest))
	host.WriteFile("/var/lib/gangway/originals"+dir+"/portmap", replaced)
	for _, name := range append([]string{"gangway"}, referenceNames...) {
		host.WriteFile(dir+"/"+name, binary)
	}

	host.MustGangway("install", "--dir", dir)
	host.Run("cmp", rig.Gangway(t), dir+"/portmap")
	host.MustGangway("uninstall")
	if left := host.Sh("cd %s; ls; cat portmap", dir); left != "portmap\n"+replaced {
		t.Errorf("want the replaced portmap alone, got:\n%s", left)
	}
}
