package test

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestAddressesGoRoundTheRanges(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {"type": "host-local", "ranges": [[
		{"subnet": "172.22.0.0/24", "rangeStart": "172.22.0.10", "rangeEnd": "172.22.0.12", "gateway": "172.22.0.11"},
		{"subnet": "172.22.1.0/30"}]]}`)
	a := s.attach("a", conflist)
	wantAddrs(t, a, "172.22.0.10")
	wantText(t, a.Snapshot().String(), "via 172.22.0.11")
	a.MustDel(conflist)

	// A freed address waits for its turn, and a gateway is passed over.
	for i, want := range []string{"172.22.0.12", "172.22.1.2", "172.22.0.10"} {
		c := s.attach(fmt.Sprint("c", i), conflist)
		wantAddrs(t, c, want)
		s.wantEgress(c)
	}
}

func TestLeasesAreSharedWithHostLocal(t *testing.T) {
	s := newSite(t)
	hostLocal := func(command, id string) string {
		t.Helper()
		call := s.host.Container(command+id).Call(command, mynet)
		call.Plugin, call.ContainerID = "host-local", id
		out, err := s.host.Invoke(call)
		if err != nil {
			t.Fatalf("host-local %s: %v", command, err)
		}
		return out
	}
	wantText(t, hostLocal("ADD", "theirs"), "172.22.0.2/24")
	web := s.attach("web", mynet)
	wantAddrs(t, web, "172.22.0.3", "fd00:22::3")
	for file, want := range map[string]string{
		"172.22.0.3": "web\r\neth0", "fd00:22::3": "web\r\neth0",
		"last_reserved_ip.0": "172.22.0.3", "last_reserved_ip.1": "fd00:22::3",
	} {
		if got := s.host.ReadFile(mynetLeases + file); got != want {
			t.Errorf("%s holds %q, want %q", file, got, want)
		}
	}
	s.wantRefused(s.host.Container("thief"), mynet, sending(rig.Arg("IP", "172.22.0.2")), "172.22.0.2", "theirs")
	wantText(t, hostLocal("ADD", "more"), "172.22.0.4/24")

	hostLocal("DEL", "theirs")
	hostLocal("DEL", "more")
	web.MustCheck(mynet)
	web.MustDel(mynet)
	if got := strings.Fields(s.host.Run("ls", "-A", mynetLeases)); fmt.Sprint(got) != "[last_reserved_ip.0 last_reserved_ip.1 lock]" {
		t.Errorf("the lease folder holds %v", got)
	}
}

func TestAddWaitsForHostLocalsLock(t *testing.T) {
	s := newSite(t)
	s.attach("first", mynet)
	var lock *os.File
	s.host.MustDo(func() (err error) {
		if lock, err = os.Open(mynetLeases + "lock"); err != nil {
			return err
		}
		return unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	})
	defer lock.Close()

	add := s.host.StartCall(s.host.Container("web").Call("ADD", mynet))
	time.Sleep(300 * time.Millisecond)
	wantNoText(t, s.host.Run("ls", mynetLeases), "172.22.0.3")
	lock.Close()
	wantText(t, add.Wait().Stdout, "172.22.0.3/24")
}

func TestDataDir(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "dataDir": "/run/my leases"}`)
	web := s.attach("web", conflist)
	s.host.Run("test", "-f", "/run/my leases/mynet/172.22.0.2")
	s.host.Run("test", "!", "-e", mynetLeases)
	web.MustDel(conflist)
	s.host.Run("test", "!", "-e", "/run/my leases/mynet/172.22.0.2")
}

func TestFixedAddresses(t *testing.T) {
	s := newSite(t)
	fromEnv := s.attach("env", mynet, rig.Arg("IP", "172.22.0.50"), rig.Arg("NOTE", "a=b"))
	wantAddrs(t, fromEnv, "172.22.0.50", "fd00:22::2")

	withArgs := mynetWith(`"args": {"cni": {"ips": ["172.22.0.60", "fd00:22::60"]}}`, ipamDual)
	wantAddrs(t, s.attach("args", withArgs, rig.Arg("IP", "172.22.0.61")), "172.22.0.60", "fd00:22::60")

	fromCapability := s.attach("capability", mynet, rig.Capability("ips", []string{"172.22.0.70/24", "fd00:22::70/64"}))
	wantAddrs(t, fromCapability, "172.22.0.70", "fd00:22::70")
	fromEnv.ReachesAll(fromCapability.Port(80), "capability")

	late := s.host.Container("late")
	s.wantRefused(late, mynet, sending(rig.Capability("ips", []string{"172.22.0.80", "fd00:22::70"})), "fd00:22::70", "capability")
	s.wantRefused(late, mynet, sending(rig.Arg("IP", "172.22.9.9")), "172.22.9.9")
	s.wantRefused(late, mynet, sending(rig.Arg("IP", "172.22.0.1")), "172.22.0.1", "gateway")
}

func TestRangesFromTheRuntime(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(`"ipam": {}`), rig.Capability("ipRanges", [][]map[string]string{{{"subnet": "172.22.5.0/24"}}}))
	wantAddrs(t, web, "172.22.5.2")
	s.wantEgress(web)
}

func TestDelegatedIPAM(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(`"ipam": {"type": "static",
		"addresses": [{"address": "fd00:22::7/64", "gateway": "fd00:22::1"}, {"address": "172.22.0.7/24", "gateway": "172.22.0.1"}],
		"dns": {"nameservers": ["192.0.2.53"]}}`)
	web := s.host.Container("web")
	web.Serve(80)
	result := web.MustAdd(conflist, rig.Publish(8080, 80))
	wantAddrs(t, web, "172.22.0.7", "fd00:22::7")
	wantText(t, result.IPs[0].Address.String(), "172.22.0.7/24")
	wantText(t, fmt.Sprint(result.DNS.Nameservers), "192.0.2.53")
	s.wantEgress(web)
	s.wantPublished(web, 8080)
	web.MustCheck(conflist)
	web.MustDel(conflist)
	wantNoText(t, s.host.Snapshot().String(), "172.22.0.7", "vethg")

	s.wantRefused(web, mynetWith(`"ipam": {"type": "static", "addresses": [{"address": "nonsense"}]}`), nil, "nonsense")
	s.wantRefused(web, mynetWith(`"ipam": {"type": "absent"}`), nil, "absent")
}

func TestDelegatedAddressesAreGivenBack(t *testing.T) {
	s := newSite(t)
	// Under another name, host-local is a delegate whose leases can be seen.
	s.host.Sh("mkdir /run/cni; ln -s '%s' '%s' /run/cni; mv /run/cni/host-local /run/cni/lessor", rig.Gangway(t), rig.ReferenceDir(t)+"/host-local")
	s.host.CNIPath = []string{"/run/cni"}
	conflist := mynetWith(`"ipam": {"type": "lessor", "subnet": "172.22.0.0/24"}`)

	web := s.attach("web", conflist, tcpOn("", 8080))
	wantText(t, s.host.ReadFile(mynetLeases+"172.22.0.2"), "web")
	s.wantRefused(s.host.Container("late"), conflist, sending(tcpOn("", 8080)), "8080")
	web.MustDel(conflist)
	wantNoText(t, s.host.Snapshot().String(), mynetLeases)
}

func TestDNS(t *testing.T) {
	s := newSite(t)
	s.host.WriteFile("/run/resolv.conf", "# comment\nnameserver 192.0.2.54\nsearch a.test b.test\noptions ndots:2\n")
	const key = `"dns": {"nameservers": ["192.0.2.53"], "domain": "c.test"}`
	for name, tc := range map[string]struct {
		conflist string
		options  []rig.Option
		want     types.DNS
	}{
		"none": {mynetWith(ipamV4), nil, types.DNS{}},
		"key":  {mynetWith(key, ipamV4), nil, types.DNS{Nameservers: []string{"192.0.2.53"}, Domain: "c.test"}},
		"file": {
			mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "resolvConf": "/run/resolv.conf"}`), nil,
			types.DNS{Nameservers: []string{"192.0.2.54"}, Search: []string{"a.test", "b.test"}, Options: []string{"ndots:2"}},
		},
		"capability": {
			mynetWith(key, ipamV4), sending(rig.Capability("dns", map[string][]string{"Servers": {"192.0.2.55"}, "Searches": {"d.test"}})),
			types.DNS{Nameservers: []string{"192.0.2.55"}, Search: []string{"d.test"}},
		},
	} {
		if got := s.host.Container(name).MustAdd(tc.conflist, tc.options...).DNS; !reflect.DeepEqual(got, tc.want) {
			t.Errorf("%s: dns is %+v, want %+v", name, got, tc.want)
		}
	}
}

// Reading them would make a host's return from a reboot quadratic.
func TestFixedAndReturningAddsReadNoOtherRecord(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamV4)
	for _, name := range []string{"first", "web", "bystander"} {
		s.attach(name, conflist)
	}
	s.host.Reboot()
	filesRead := func(name, args, wantAddress string) string {
		t.Helper()
		call := s.host.Container(name).Call("ADD", conflist)
		call.Args, call.Wrapper = args, []string{"strace", "--follow-forks", "--trace=openat", "--output=/run/trace"}
		out, err := s.host.Invoke(call)
		if err != nil {
			t.Fatal(err)
		}
		wantText(t, out, wantAddress+"/24")
		return s.host.ReadFile("/run/trace")
	}
	// The first ADD of a boot shows that the trace sees the reading.
	wantText(t, filesRead("first", "", "172.22.0.2"), attachmentName("bystander"))
	wantNoText(t, filesRead("web", "", "172.22.0.3"), attachmentName("bystander"))
	wantNoText(t, filesRead("fixed", "IP=172.22.0.53", "172.22.0.53"), attachmentName("bystander"))
}
