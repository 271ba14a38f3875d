package test

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"
	"unsafe"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestBadConfigChangesNothing(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	for _, tc := range []struct {
		conflist string
		options  []rig.Option
		want     []string
	}{
		{mynet, sending(tcpOn("", 8080), tcpOn("", 70000)), []string{"HostPort", "70000", "65535"}},
		{mynet, sending(rig.Ports(rig.Port{HostPort: 80, ContainerPort: 80, Protocol: "icmp"})), []string{"Protocol", "icmp", "tcp, udp or sctp"}},
		{mynet, sending(tcpOn("localhost", 8080)), []string{"HostIP", "localhost", "127.0.0.1"}},
		{mynetWith(`"ipMask": true`, ipamV4), nil, []string{"ipMask", "ipMasq"}},
		{mynetWith(`"ipam": {"subnet": "172.22.0.5/16"}`), nil, []string{"subnet", "172.22.0.5/16", "172.22.0.0/16"}},
		{mynetWith(`"mtu": 1500`), nil, []string{"ipam", "subnet"}},
		{mynetWith(ipamV4), sending(tcpOn("2001:db8:1::a", 8080)), []string{"hostIP", "2001:db8:1::a", "family"}},
		{mynetWith(`"ipam": {"subnet": "192.0.2.0/25"}`), nil, []string{"192.0.2.0/25", "eth0"}},
		{mynetWith(`"ipam": {"subnet": "192.0.0.0/16"}`), nil, []string{"192.0.0.0/16", "eth0"}},
		{mynetWith(`"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "2001:db8:1::/64"}]]}`), nil, []string{"2001:db8:1::/64", "eth0"}},
		{mynetWith(`"bridge": "eth0"`, ipamV4), nil, []string{"eth0", "bridge"}},
	} {
		if code := s.wantRefused(web, tc.conflist, tc.options, tc.want...); code != types.ErrInvalidNetworkConfig {
			t.Errorf("%q: code %d, want an invalid config", tc.want, code)
		}
	}
	if code := s.wantRefused(web, mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "routes": [{"dst": "10.0.0.0/8", "type": "blackhole"}]}`), nil, "blackhole"); code != types.ErrUnsupportedField {
		t.Errorf("blackhole: code %d, want an unsupported field", code)
	}
	if got := s.host.Sysctl("ipv4/conf/default/forwarding"); got != "0" {
		t.Error("a refused ADD turned forwarding on")
	}

	// Runtimes add keys of their own.
	web.MustAdd(mynetWith(`"somethingElse": {"a": 1}`, ipamDual))
}

func TestBadCallChangesNothing(t *testing.T) {
	s := newSite(t)
	good, before := s.host.Container("web").Call("ADD", mynet), s.host.Snapshot()
	s.host.WriteFile("/run/plain", "")
	for _, tc := range []struct {
		spoil func(*rig.Call)
		code  uint
		want  string
	}{
		{func(c *rig.Call) { c.NetNS = "/proc/1/ns/net" }, types.ErrInvalidNetNS, "CNI_NETNS"},
		{func(c *rig.Call) { c.NetNS = "/run/netns/absent" }, types.ErrInvalidNetNS, "/run/netns/absent"},
		{func(c *rig.Call) { c.NetNS = "/run/plain" }, types.ErrInvalidNetNS, "/run/plain"},
		{func(c *rig.Call) { c.NetNS = "" }, types.ErrInvalidEnvironmentVariables, "CNI_NETNS"},
		{func(c *rig.Call) { c.ContainerID = "../web" }, types.ErrInvalidEnvironmentVariables, "../web"},
		{func(c *rig.Call) { c.IfName = "much-too-long-a-name" }, types.ErrInvalidEnvironmentVariables, "name"},
		{func(c *rig.Call) { c.Command = "ATTACH" }, types.ErrInvalidEnvironmentVariables, "ATTACH"},
		{func(c *rig.Call) { c.Args = "IP=nonsense" }, types.ErrInvalidEnvironmentVariables, "nonsense"},
		{func(c *rig.Call) { c.Stdin = c.Stdin[:40] }, types.ErrDecodingFailure, "JSON"},
		{func(c *rig.Call) { c.Stdin = strings.Replace(c.Stdin, "1.1.0", "9.0.0", 1) }, types.ErrIncompatibleCNIVersion, "9.0.0"},
	} {
		call := good
		tc.spoil(&call)
		_, err := s.host.Invoke(call)
		wantCNIError(t, err, tc.want)
		if rig.Code(err) != tc.code {
			t.Errorf("code %d, want %d: %v", rig.Code(err), tc.code, err)
		}
		s.host.Unchanged(before)
	}
	if _, err := s.host.Invoke(good); err != nil {
		t.Error(err)
	}
}

func TestDelInTheHostsOwnNamespaceSparesTheUplink(t *testing.T) {
	s := newSite(t)
	before := s.host.Snapshot()
	call := s.host.Container("web").Call("DEL", mynet, rig.NetNS("/proc/1/ns/net"))
	s.host.StartCall(call).Wait()
	s.host.Unchanged(before)
}

func TestLoneAddressInTheSubnetIsNoConflict(t *testing.T) {
	s := newSite(t)
	s.host.Sh(`ip link add flannel.1 up type bridge
		ip addr add 172.22.0.0/32 dev flannel.1
		ip addr add fd00:22::/128 dev flannel.1`)
	s.wantEgress(s.attach("web", mynet))
}

func TestSubnetOfAnotherNetworkIsRefused(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	s.wantRefused(s.host.Container("late"), rig.Conflist("othernet", ipamV4), nil, "172.22.0.0/24", "mynet")
	s.wantEgress(web)
}

func TestFullRange(t *testing.T) {
	s := newSite(t)
	// Only the second set runs out, so the first one's address must be given back.
	conflist := mynetWith(`"ipam": {"ranges": [[{"subnet": "fd00:22::/64"}], [{"subnet": "172.22.0.0/30"}]]}`)
	web, late := s.attach("web", conflist, rig.Publish(8080, 80)), s.host.Container("late")
	s.wantRefused(late, conflist, sending(rig.Publish(8081, 80)), "172.22.0.", "mynet")
	s.wantPublished(web, 8080)
	web.MustDel(conflist)
	late.MustAdd(conflist)
}

func TestFullBridge(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	var batch strings.Builder
	for i := range 511 {
		fmt.Fprintf(&batch, "link add a%[1]d master gw-mynet type veth peer name b%[1]d\nlink set b%[1]d master gw-mynet\n", i)
	}
	s.host.WriteFile("/run/batch", batch.String())
	s.host.Run("ip", "-batch", "/run/batch")

	late := s.host.Container("late")
	s.wantRefused(late, mynet, sending(rig.Publish(8081, 80)), mynetBridge, "1,023")
	s.wantPublished(web, 8080)
	s.host.Run("ip", "link", "set", "a0", "nomaster")
	late.MustAdd(mynet)
}

func TestTakenInterfaceNameIsLeftAlone(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	s.attach("other", othernet)
	web.ID = "another-id"
	s.wantRefused(web, othernet, nil, "eth0")
	web.MustDel(othernet)
	s.wantEgress(web)
}

// An unreachable next hop fails late, when the link is already there.
const ipamBadRoute = `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]],
	"routes": [{"dst": "10.0.0.0/8", "gw": "203.0.113.1"}]}`

func TestFailedFirstAddLeavesNothing(t *testing.T) {
	for name, tc := range map[string]struct{ conflist, want string }{
		"bad route":  {mynetWith(ipamBadRoute), "203.0.113.1"},
		"taken port": {mynet, "8080"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			// The admin chain is the operator's from the moment that it exists.
			s.host.Sh("iptables -N CNI-ADMIN; ip6tables -N CNI-ADMIN")
			if name == "taken port" {
				s.host.Serve(8080)
			}
			s.wantRefused(s.host.Container("web"), tc.conflist, sending(rig.Publish(8080, 80)), tc.want)
		})
	}
}

func TestFailedAddHarmsNoOne(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	open := []*rig.Conn{s.client.Dial(rig.TCP(s.host.IPv4, 8080)), s.client.Dial(rig.UDP(s.host.IPv6, 8080))}
	late := s.host.Container("late")
	// Nomad tries three times, and then sends DEL.
	for range 3 {
		s.wantRefused(late, mynetWith(ipamBadRoute), sending(rig.Publish(8081, 80)), "203.0.113.1")
	}
	s.wantRefused(late, mynet, sending(rig.Publish(8080, 80)), "8080")
	late.MustDel(mynet, rig.Publish(8080, 80))
	wantAnswers(t, open, "web")
	s.wantPublished(web, 8080)
	web.MustCheck(mynet)
}

func TestNoPrivilege(t *testing.T) {
	s := newSite(t)
	before := s.host.Snapshot()
	call := s.host.Container("web").Call("ADD", mynet)
	call.Wrapper = []string{"setpriv", "--bounding-set=-all", "--inh-caps=-all"}
	_, err := s.host.Invoke(call)
	wantCNIError(t, err, "root")
	s.host.Unchanged(before)
}

// A kernel without nf_tables refuses the netfilter socket. A seccomp filter
// gives the plugin the same answer.
func TestNoNftables(t *testing.T) {
	s := newSite(t)
	before := s.host.Snapshot()
	wantCNIError(t, s.invokeWithout(unix.NETLINK_NETFILTER, s.host.Container("web").Call("ADD", mynet)), "nf_tables")
	s.host.Unchanged(before)
}

func TestHostListenerIsSeenWithNoSocketDiagnostics(t *testing.T) {
	s := newSite(t)
	web := s.host.Container("web")
	web.Serve(80)
	for i, held := range s.host.Port(53) {
		held.AddrPort = netip.AddrPortFrom(held.Addr(), uint16(5300+i))
		s.host.ServeOn(held)
		call := web.Call("ADD", mynet, rig.Publish(int(held.Port()), 80))
		wantCNIError(t, s.invokeWithout(unix.NETLINK_SOCK_DIAG, call), fmt.Sprintf("%d/%s", held.Port(), held.Protocol), held.AddrPort.String())
	}
	s.host.ServeOn(rig.Targets(53, netip.MustParseAddr("127.0.0.53"))...)
	if err := s.invokeWithout(unix.NETLINK_SOCK_DIAG, web.Call("ADD", mynet, rig.Publish(53, 80))); err != nil {
		t.Fatal(err)
	}
	s.client.ReachesAll(s.host.Port(53), "web")
}

// invokeWithout makes a call as on a kernel that lacks a netlink protocol.
func (s *site) invokeWithout(protocol uint32, call rig.Call) error {
	s.t.Helper()
	cmd := s.host.Command(call)
	var out rig.Output
	s.host.MustDo(func() error {
		if err := refuseSockets(protocol); err != nil {
			return err
		}
		stdout, _ := cmd.Output()
		out = rig.Output{Stdout: string(stdout), ExitCode: cmd.ProcessState.ExitCode()}
		return nil
	})
	return out.CNIError()
}

// refuseSockets binds the calling thread and the processes that it starts.
func refuseSockets(protocol uint32) error {
	const number, firstArg, thirdArg = 0, 16, 32 // offsets in seccomp_data, little-endian
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	skipUnless := func(value uint32, count uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jf: count}
	}
	filter := []unix.SockFilter{
		load(number), skipUnless(unix.SYS_SOCKET, 5),
		load(firstArg), skipUnless(unix.AF_NETLINK, 3),
		load(thirdArg), skipUnless(protocol, 1),
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPROTONOSUPPORT)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

// spaces is 64 MiB of padding that counts how much of it was taken.
type spaces struct{ read int }

func (s *spaces) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = ' '
	}
	if s.read += len(p); s.read > 64<<20 {
		return 0, io.EOF
	}
	return len(p), nil
}

func TestOversizeRequestIsRefusedUnread(t *testing.T) {
	s := newSite(t)
	call := s.host.Container("web").Call("ADD", mynet)
	cmd, padding := s.host.Command(call), &spaces{}
	cmd.Stdin = io.MultiReader(cmd.Stdin, padding)
	wantCNIError(t, s.host.Start(cmd).Wait().CNIError(), "16 MiB")
	if padding.read > 18<<20 {
		t.Errorf("the plugin read %d MiB", padding.read>>20)
	}

	call.Stdin += strings.Repeat(" ", 16<<20-len(call.Stdin))
	if _, err := s.host.Invoke(call); err != nil {
		t.Errorf("a request of exactly 16 MiB: %v", err)
	}
}
