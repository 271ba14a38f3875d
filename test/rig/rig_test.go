package rig_test

import (
	"context"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

// The rig is tested with the reference plugins, so that a fault in gangway
// cannot hide one here.
var reference = rig.Chain("1.1.0", "ref",
	`{"type": "bridge", "isDefaultGateway": true, "ipMasq": true,
	  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.9.0.0/24"}], [{"subnet": "fd00:9::/64"}]]}}`,
	`{"type": "portmap", "capabilities": {"portMappings": true}}`)

func referenceHost(t *testing.T) (*rig.LAN, *rig.Host) {
	t.Parallel()
	lan := rig.NewLAN(t)
	host := lan.Host("host")
	host.CNIPath = []string{rig.ReferenceDir(t)}
	return lan, host
}

func TestPacketsCrossTheLAN(t *testing.T) {
	lan, host := referenceHost(t)
	client := lan.Client("client")
	lan.Internet.Serve(443)
	for _, target := range lan.Internet.Port(443) {
		client.ReachesAtOnce(target, "internet")
	}

	web := host.Container("web")
	web.Serve(80)
	web.MustAdd(reference, rig.Publish(8080, 80))
	for _, target := range host.Port(8080) {
		if seen := client.Reaches(target, "web"); !slices.Contains(client.Addrs(), seen) {
			t.Errorf("web saw %v, want the client", seen)
		}
	}
	web.ReachesAll(lan.Internet.Port(443), "internet")
	if err := host.Status(reference); err != nil {
		t.Error(err)
	}

	host.DropForward()
	client.Blocked(host.Port(8080)...)
}

func TestDestroyedContainerLosesItsLink(t *testing.T) {
	_, host := referenceHost(t)
	before := host.Snapshot()
	web := host.Container("web")
	web.Serve(80)
	web.MustAdd(reference)
	if _, err := host.Dial(rig.TCP(web.IPv4, 80)).Ask(10 * time.Second); err != nil {
		t.Fatal(err)
	}
	if before.Diff(host.Snapshot()) == "" || len(host.Snapshot().Matching("link veth")) != 1 {
		t.Fatalf("the snapshot misses the attachment:\n%v", host.Snapshot())
	}
	web.Destroy()
	rig.Eventually(t, 20*time.Second, func() error {
		if left := host.Node.Snapshot().Matching("link veth"); len(left) > 0 {
			return fmt.Errorf("still there: %v", left)
		}
		return nil
	})
	web.MustDel(reference)
}

func TestRebootKeepsOnlyState(t *testing.T) {
	lan, host := referenceHost(t)
	const bootID = "/proc/sys/kernel/random/boot_id"
	fresh, firstBoot := host.Snapshot(), host.ReadFile(bootID)
	web := host.Container("web")
	web.MustAdd(reference)
	host.WriteFile("/run/mark", "")
	daemon := host.Start(exec.Command("sleep", "600"))

	host.Reboot()

	if code := daemon.Wait().ExitCode; code != -1 {
		t.Errorf("the daemon exited with %d, want it killed", code)
	}
	if host.ReadFile(bootID) == firstBoot {
		t.Error("the boot ID is the same")
	}
	host.Run("test", "!", "-e", "/run/mark")
	if leases := host.Snapshot().Matching("file /var/lib/cni/networks/ref/"); len(leases) != 2 {
		t.Errorf("leases: %v, want two", leases)
	}
	web.MustDel(reference)
	if diff := fresh.Matching("link ", "addr ", "route ", "file ").Diff(host.Snapshot().Matching("link ", "addr ", "route ", "file ")); diff != "" {
		t.Error(diff)
	}
	host.Serve(22)
	lan.Internet.ReachesAll(host.Port(22), "host")
}

func TestCallReturnsTheCNIError(t *testing.T) {
	_, host := referenceHost(t)
	call := host.Container("web").Call("ADD", reference)
	if out, err := host.Invoke(call); err != nil || !strings.Contains(out, "10.9.0.2/24") {
		t.Errorf("ADD: %s, %v", out, err)
	}
	call.IfName = ""
	if _, err := host.Invoke(call); rig.Code(err) != types.ErrInvalidEnvironmentVariables {
		t.Errorf("ADD with no interface name: code %d, %v", rig.Code(err), err)
	}
}

func TestSyslogIsTheHostsOwn(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	messages := host.Syslog()
	host.MustDo(func() error {
		conn, err := net.Dial("unixgram", "/dev/log")
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Write([]byte("hello"))
		return err
	})
	rig.Eventually(t, 10*time.Second, func() error {
		if got := messages(); !slices.Equal(got, []string{"hello"}) {
			return fmt.Errorf("syslog has %q", got)
		}
		return nil
	})
}

// Tests share one process, and each process that one of them starts holds a copy
// of the others' files for a moment.
func TestClosedServerFreesItsPort(t *testing.T) {
	host := rig.NewHost(t, "host")
	var forks sync.WaitGroup
	defer forks.Wait()
	busy, rest := context.WithCancel(t.Context())
	defer rest()
	for range 4 {
		forks.Go(func() {
			for busy.Err() == nil {
				_ = exec.Command("true").Run()
			}
		})
	}
	for range 150 {
		host.Serve(80).Close()
	}
}
