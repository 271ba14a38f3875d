//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const watcherUnit = "gangway-repair.service"

// wantUnit checks what systemd says of the watcher, as in "enabled active".
func wantUnit(t *testing.T, host *rig.Systemd, want string) {
	t.Helper()
	got := host.Try("sh", "-c", fmt.Sprintf("echo $(systemctl is-enabled %[1]s) $(systemctl is-active %[1]s)", watcherUnit)).Stdout
	if got != want+"\n" {
		t.Fatalf("the unit is %q, want %q\n%s", got, want, host.Sh("journalctl --unit %s", watcherUnit))
	}
}

// awaitSuccess waits until a script succeeds.
func awaitSuccess(t *testing.T, host *rig.Systemd, script string) {
	t.Helper()
	rig.Eventually(t, time.Minute, func() error {
		if out := host.Try("sh", "-ec", script); out.ExitCode != 0 {
			return fmt.Errorf("%s: %v%s", script, out, host.Sh("journalctl --unit %s", watcherUnit))
		}
		return nil
	})
}

func TestWatcherUnderSystemd(t *testing.T) {
	t.Parallel()
	const dir, alloc = "/srv/cni 100%", "0a0a0a0a-0000-4000-8000-000000000001"
	lan := rig.NewLAN(t)
	host, laptop := lan.SystemdHost("host"), lan.Client("laptop")
	host.CNIPath = []string{dir, rig.ReferenceDir(t)}
	pid := func() string { return strings.TrimSpace(host.Sh("systemctl show --value -p MainPID %s", watcherUnit)) }

	t.Log("a folder that others can write to gets no unit")
	host.Sh("mkdir -p %q; chown 1000 /srv", dir)
	if out := host.Gangway("install", "--dir", dir); out.ExitCode != 0 || !strings.Contains(out.Stdout, "other than root can write to /srv") {
		t.Errorf("install: %v", out)
	}
	wantUnit(t, host, "not-found inactive")
	host.Diagnose().Want("note", "watcher", "can write to /srv")
	host.Sh("chown 0 /srv")
	host.Run("sh", "-ec", `umask 077; cd "$1"; "$0" install --dir .`, rig.Gangway(t), dir)
	wantUnit(t, host, "enabled active")
	host.Diagnose().WantNone()
	host.Sh("systemd-analyze security --threshold=64 %s", watcherUnit)

	t.Log("the hardened watcher restores rules in both firewalls, a sysctl, and a lease in any dataDir")
	conflist := rig.Conflist("mynet", `"ipam": {"dataDir": "/root/leases", "ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`)
	host.DropForward()
	docker := host.Docker()
	// Under systemd, gangway asks the socket only while a dockerd runs.
	host.Sh("cp /usr/bin/sleep /run/dockerd; systemd-run /run/dockerd infinity")
	web := docker.StartPause("web", alloc)
	web.MustAdd(conflist, rig.Publish(8080, 80))
	docker.StartTask(alloc)
	web.Serve(80)
	bridge := strings.TrimSpace(host.Sh("ls /sys/class/net | grep ^gw-"))
	sysctl := "/proc/sys/net/ipv4/conf/" + bridge + "/forwarding"
	host.Sh("rm /root/leases/mynet/%s; echo 0 >%s; systemctl restart nftables", web.IPv4, sysctl)
	host.DropForward()
	awaitSuccess(t, host, fmt.Sprintf("test -s /root/leases/mynet/%s; grep -v 0 %s; iptables -S | grep GANGWAY", web.IPv4, sysctl))
	laptop.ReachesAll(host.Port(8080), "web")

	t.Log("it writes the managers' files, and tells networkd over D-Bus")
	host.Sh("systemctl stop %[1]s; rm -r /run/NetworkManager /run/systemd/network; systemctl start systemd-networkd", watcherUnit)
	host.WriteFile("/etc/systemd/network/99-all.network", "[Match]\nName=gw-*\n[Network]\nKeepConfiguration=yes\n")
	host.Sh("networkctl reload")
	linkState := fmt.Sprintf("/run/systemd/netif/links/$(cat /sys/class/net/%s/ifindex)", bridge)
	awaitSuccess(t, host, "grep 99-all "+linkState)
	host.Mend(host.Diagnose().Want("note", "watcher", "systemctl enable --now"))
	awaitSuccess(t, host, "grep ADMIN_STATE=unmanaged "+linkState+"; ls /run/NetworkManager/conf.d/*gangway*")

	t.Log("it sees Docker's new mount, asks its socket, enters the namespace, and runs an IPAM plugin")
	const other = "0b0b0b0b-0000-4000-8000-000000000002"
	delegating := rig.Conflist("static", `"ipam": {"type": "static", "addresses": [{"address": "172.23.0.2/24", "gateway": "172.23.0.1"}], "routes": [{"dst": "0.0.0.0/0"}]}`)
	db := docker.StartPause("db", other)
	db.MustAdd(delegating, rig.Publish(5432, 80))
	docker.StartTask(other)
	docker.StopAll()
	web.Destroy()
	db.Destroy()
	web, db = docker.StartPause("web", alloc), docker.StartPause("db", other)
	docker.StartTask(alloc)
	docker.StartTask(other)
	web.Serve(80)
	db.Serve(80)
	for _, c := range []*rig.Container{web, db} {
		awaitSuccess(t, host, "nsenter --net="+c.NetNS+" ip route | grep default")
	}
	laptop.ReachesAll(host.Port(8080), "web")
	laptop.Reaches(rig.TCP(host.IPv4, 5432), "db")

	t.Log("an upgrade restarts it, and a refused uninstall leaves it running")
	before := pid()
	host.MustGangway("install", "--dir", dir)
	if pid() == before {
		t.Error("the watcher is still the old program")
	}
	if out := host.Gangway("uninstall"); out.ExitCode != 1 {
		t.Errorf("uninstall with containers attached: %v", out)
	}
	wantUnit(t, host, "enabled active")
	web.MustDel(conflist)
	db.MustDel(delegating)

	t.Log("at boot it is ready before a runtime starts")
	host.WriteFile("/etc/systemd/system/nomad.service",
		"[Service]\nType=oneshot\nExecStart=systemctl is-active "+watcherUnit+"\n[Install]\nWantedBy=multi-user.target\n")
	host.Sh("systemctl enable nomad")
	host.Reboot() // fails if any unit does
	wantUnit(t, host, "enabled active")

	t.Log("an upgrade leaves it disabled, and uninstall takes it away")
	host.Sh("systemctl disable --now %s", watcherUnit)
	host.MustGangway("install", "--dir", dir)
	wantUnit(t, host, "disabled inactive")
	host.Mend(host.Diagnose().Want("note", "watcher"))
	host.MustGangway("uninstall", "--dir", dir)
	wantUnit(t, host, "not-found inactive")
	host.Sh("test ! -e /run/gangway; test ! -e /var/lib/gangway")

	t.Log("--no-watcher lasts through an upgrade")
	host.MustGangway("install", "--no-watcher")
	wantUnit(t, host, "not-found inactive")
	host.MustGangway("install")
	wantUnit(t, host, "disabled inactive")
	host.MustGangway("uninstall")

	t.Log("a mask and the operator's own unit stay, and the unit that 0.2.0 had copied is replaced")
	const path = "/etc/systemd/system/" + watcherUnit
	host.Sh("systemctl mask %s", watcherUnit)
	host.MustGangway("install")
	wantUnit(t, host, "masked inactive")
	host.MustGangway("uninstall")
	host.Sh("systemctl unmask %s", watcherUnit)
	old := host.ReadFile(rig.Path(t, "test", "testdata", "gangway-repair-0.2.0.service"))
	host.WriteFile(path, old+"# mine\n")
	host.MustGangway("install")
	host.Sh("grep mine %s", path)
	host.WriteFile(path, old)
	host.Sh("systemctl daemon-reload; systemctl enable --now %s", watcherUnit)
	host.MustGangway("install")
	wantUnit(t, host, "enabled active")
	host.Sh("grep NoNewPrivileges %s", path)
	host.MustGangway("uninstall")
	wantUnit(t, host, "not-found inactive")
}
