package test

import (
	"errors"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// These folders are the host's own, unlike /opt and /etc.
const (
	installBin  = "/var/lib/plugins"
	installConf = "/var/lib/conflists"
)

func installArgs(flags ...string) []string {
	return append([]string{"install", "--dir", installBin, "--conf-dir", installConf}, flags...)
}

// installedFiles lists, with checksums, the files that install may touch.
func installedFiles(host *rig.Host) string {
	return host.Sh("find /var/lib -path /var/lib/cni -prune -o -type f -exec cksum {} + | sort -k 3")
}

func referenceBridgeConflist(keys string) string {
	return rig.Chain("1.0.0", "old", `{"type": "bridge", "isGateway": true, `+keys+`}`)
}

func TestInstallAttachUninstall(t *testing.T) {
	t.Parallel()
	lan := rig.NewLAN(t)
	host, laptop := lan.Host("host"), lan.Client("laptop")
	host.CNIPath = []string{installBin}
	host.DropForward()
	before := host.Snapshot()

	host.MustGangway(installArgs("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))...)
	conflist := host.ReadFile(installConf + "/nomad.conflist")
	web := host.Container("web")
	web.Serve(80)
	web.MustAdd(conflist, rig.Publish(8080, 80), rig.Arg("NOMAD_JOB_ID", "two\nlines"))
	laptop.ReachesAll(rig.Targets(8080, host.IPv4), "web")

	files := installedFiles(host)
	if out := host.Gangway("uninstall"); out.ExitCode != 1 || !strings.Contains(out.Stderr, `attached, such as job two\nlines`) || installedFiles(host) != files {
		t.Errorf("uninstall with a container attached: %v", out)
	}
	laptop.ReachesAll(rig.Targets(8080, host.IPv4), "web")

	web.MustDel(conflist)
	host.Run(installBin+"/gangway", "uninstall")
	if left := installedFiles(host); left != "" {
		t.Errorf("uninstall left:\n%s", left)
	}
	// The admin chain is the operator's, and is never deleted.
	host.Run("iptables", "-X", "NOMAD-ADMIN")
	host.Unchanged(before)
	host.MustGangway("uninstall")
}

// A package must be removable from an image, whose build has no right to the network.
func TestUninstallWithNoRightToTheNetwork(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	uninstall := func() rig.Output {
		return host.Try("setpriv", "--bounding-set=-net_admin", "--inh-caps=-all", rig.Gangway(t), "uninstall")
	}
	host.MustGangway(installArgs("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))...)
	if out := uninstall(); out.ExitCode != 0 || installedFiles(host) != "" {
		t.Errorf("where gangway has never run: %v\n%s", out, installedFiles(host))
	}

	host.MustGangway(installArgs("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))...)
	host.Container("web").MustAdd(rig.Example(t, "nomad.conflist"))
	files := installedFiles(host)
	if out := uninstall(); out.ExitCode != 1 || !strings.Contains(out.Stderr, "CAP_NET_ADMIN") || installedFiles(host) != files {
		t.Errorf("with a container attached: %v", out)
	}
}

func TestInstallRefusals(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	host.WriteFile("/run/subnet.conflist", rig.Conflist("net", `"ipam": {"subnet": "10.1.0.0/33"}`))
	host.WriteFile("/run/comma.conflist", `{"name": "net",}`)
	host.WriteFile("/run/nothing.conflist", `{"cniVersion": "1.0.0", "name": "net", "plugins": []}`)
	host.WriteFile("/run/good.txt", rig.Example(t, "nomad.conflist"))
	host.WriteFile(installConf+"/vlan.conflist", referenceBridgeConflist(`"vlan": 4095`))
	before := installedFiles(host)
	for _, tc := range []struct {
		args []string
		exit int
		says []string
	}{
		{installArgs("--conflist", "/run/subnet.conflist"), 1, []string{"subnet.conflist", "10.1.0.0/33"}},
		{installArgs("--conflist", "/run/comma.conflist"), 1, []string{"comma.conflist"}},
		{installArgs("--conflist", "/run/nothing.conflist"), 1, []string{"nothing.conflist", "plugins"}},
		{installArgs("--conflist", "/run/good.txt"), 1, []string{".conflist"}},
		{installArgs("--conflist", "/run/absent.conflist"), 1, []string{"absent.conflist"}},
		{installArgs("--drop-in"), 1, []string{installConf + "/vlan.conflist", "plugins[0].vlan"}},
		{[]string{"install", "--dir", installBin, "--conflist", "/run/good.txt"}, 2, []string{"--conf-dir"}},
		{[]string{"install", "--dir", ""}, 2, []string{"--dir"}},
		{installArgs("--conflist", ""), 2, []string{"--conflist"}},
		{[]string{"uninstall", "--dir", ""}, 2, []string{"--dir"}},
	} {
		out := host.Gangway(tc.args...)
		for _, text := range tc.says {
			if out.ExitCode != tc.exit || !strings.Contains(out.Stderr, text) {
				t.Errorf("%q: want exit %d and %q, got %v", tc.args, tc.exit, text, out)
			}
		}
		if now := installedFiles(host); now != before {
			t.Fatalf("%q changed files:\n%s", tc.args, now)
		}
	}
	// The VLAN is no obstacle while the reference plugins keep their names.
	host.MustGangway(installArgs()...)
}

func TestDropInThenUninstallReturnsTheReference(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	host.Run("cp", "-R", rig.ReferenceDir(t), installBin)
	host.WriteFile(installConf+"/old.conflist", referenceBridgeConflist(`"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`))
	before := installedFiles(host)

	host.MustGangway(installArgs("--drop-in")...)
	host.MustGangway(installArgs("--drop-in")...)
	for _, name := range []string{"bridge", "host-local", "firewall", "portmap", "loopback"} {
		host.Run("cmp", rig.Gangway(t), installBin+"/"+name)
		host.Run("cmp", rig.ReferenceDir(t)+"/"+name, "/var/lib/gangway/originals"+installBin+"/"+name)
	}
	host.MustGangway("uninstall")
	if now := installedFiles(host); now != before {
		t.Errorf("before:\n%s\nafter uninstall:\n%s", before, now)
	}
}

func TestLeasesSeenAtInstallAreFreedByTheNextReboot(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	const oneAddress = `"ipam": {"type": "host-local", "subnet": "10.1.0.0/30"}`
	old := referenceBridgeConflist(oneAddress)
	host.WriteFile(installConf+"/old.conflist", old)
	host.Container("first").MustAdd(old)
	host.MustGangway(installArgs()...)

	host.Reboot()
	host.Container("second").MustAdd(rig.Conflist("old", oneAddress))
}

func TestInstallTellsAnEmptyNetworkFromAHostInANamespace(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	old := referenceBridgeConflist(`"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`)
	host.WriteFile(installConf+"/old.conflist", old)
	host.Container("first").MustAdd(old)
	installAfter := func(script string) string {
		return host.Run("unshare", append([]string{"--net", "sh", "-c", script + `; exec "$0" "$@" 2>&1`, rig.Gangway(t)}, installArgs()...)...)
	}
	const warning = "not the host's network namespace"
	wantText(t, installAfter("true"), warning)
	wantNoText(t, installAfter("ip link add br0 up type bridge"), warning)
}

func TestWithoutSystemdInstallAndDoctorSayWhatToRun(t *testing.T) {
	t.Parallel()
	const command = installBin + "/gangway repair --watch"
	host := rig.NewHost(t, "host")
	wantText(t, host.Gangway(installArgs()...).Stderr, command)
	host.Diagnose().Want("note", "watcher", command)

	watcher := host.Start(exec.Command(installBin+"/gangway", "repair", "--watch"))
	rig.Eventually(t, kernelPatience, func() error {
		if said := host.MustGangway("status"); !strings.Contains(said, "the watcher runs\n") {
			return errors.New(said)
		}
		return nil
	})
	host.Diagnose().WantNone()
	watcher.Kill()
	host.Diagnose().Want("note", "watcher", command)

	wantNoText(t, host.Gangway(installArgs("--no-watcher")...).Stderr, "no watcher")
	host.MustGangway(installArgs()...)
	host.Diagnose().WantNone()

	host.MustGangway("uninstall", "--dir", installBin)
	if left := installedFiles(host); left != "" {
		t.Errorf("uninstall left:\n%s", left)
	}
}

func TestTheCallersUmaskChangesNoMode(t *testing.T) {
	t.Parallel()
	modes := func(umask string) rig.Snapshot {
		host := rig.NewHost(t, "host")
		wrapper := []string{"sh", "-c", "umask " + umask + `; exec "$@"`, "sh"}
		install := installArgs("--conflist", rig.Path(t, "conflist-examples", "nomad.conflist"))
		host.Run("env", slices.Concat(wrapper, []string{rig.Gangway(t)}, install)...)
		call := host.Container("web").Call("ADD", mynet, rig.Publish(8080, 80))
		call.Wrapper = wrapper
		if _, err := host.Invoke(call); err != nil {
			t.Fatal(err)
		}
		host.Sh("test $(stat -c %%a /run/systemd/network) = 755")
		// Names hold the number of the host's namespace.
		return strings.Split(host.Sh(`find /run /var/lib -mindepth 1 -printf '%%p %%m\n' | sed 's/-[0-9]*\././' | sort`), "\n")
	}
	if diff := modes("022").Diff(modes("077")); diff != "" {
		t.Errorf("under umask 077:\n%s", diff)
	}
}

func TestDropInTakesTheDistributionsFolderAndDoctorSeesItUndone(t *testing.T) {
	t.Parallel()
	const packaged = "/usr/lib/cni"
	host := rig.NewHost(t, "host")
	host.Sh(`mkdir -p /run/upper /run/work /run/conf
		mount -t overlay overlay -o lowerdir=/usr/lib,upperdir=/run/upper,workdir=/run/work /usr/lib
		mkdir -p %[1]s; mount -t tmpfs tmpfs %[1]s; mount -t tmpfs tmpfs /opt`, packaged)
	installReference := func() {
		host.Sh("cd %q; cp --remove-destination bridge portmap loopback %s", rig.ReferenceDir(t), packaged)
	}
	installReference()
	install := []string{"install", "--no-watcher", "--conf-dir", "/run/conf"}
	isGangway := func(paths ...string) {
		t.Helper()
		for _, path := range paths {
			host.Run("cmp", rig.Gangway(t), path)
		}
	}

	host.MustGangway(append(install, "--drop-in", "--dir", "/opt/cni/bin")...)
	host.Diagnose().Want("note", "drop-in", packaged)
	host.MustGangway(append(install, "--drop-in")...)
	isGangway("/opt/cni/bin/bridge", packaged+"/bridge", packaged+"/gangway")
	host.Diagnose().WantNone()

	installReference()
	host.Mend(host.Diagnose().Want("fault", "drop-in", packaged+"/bridge", packaged+"/portmap"))
	isGangway(packaged+"/bridge", packaged+"/portmap")
	host.Diagnose().WantNone()

	host.MustGangway("uninstall")
	host.Sh("cmp %q/bridge %[2]s/bridge; test ! -e %[2]s/gangway", rig.ReferenceDir(t), packaged)
}
