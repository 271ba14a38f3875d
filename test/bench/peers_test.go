//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// A peer is one way to attach a container.
type peer struct {
	// name groups the back ends of one program, of which the faster counts.
	name, backend string
	// chain holds the plugin entries of a CNI peer, and is nil for netavark.
	chain []string
	// dropIn runs chain on gangway's copies.
	dropIn bool
	// release runs chain on an earlier release of gangway.
	release string
}

const (
	gangway   = "gangway"
	reference = "reference"
	netavark  = "netavark"
)

func referenceChain(backend string) []string {
	return []string{
		`{"type":"bridge","isDefaultGateway":true,"ipMasq":true,"ipMasqBackend":"` + backend + `","ipam":{"type":"host-local","subnet":"172.22.0.0/16"}}`,
		`{"type":"firewall"}`,
		`{"type":"portmap","backend":"` + backend + `","capabilities":{"portMappings":true}}`,
	}
}

// nomadBridge is what Nomad runs for mode = "bridge".
var nomadBridge = []string{
	`{"type":"loopback"}`,
	`{"type":"bridge","bridge":"nomad","ipMasq":true,"isGateway":true,"forceAddress":true,"hairpinMode":false,
	  "ipam":{"type":"host-local","ranges":[[{"subnet":"172.26.64.0/20"}]],"routes":[{"dst":"0.0.0.0/0"}],"dataDir":"/var/run/cni"}}`,
	`{"type":"firewall","backend":"iptables","iptablesAdminChainName":"NOMAD-ADMIN"}`,
	`{"type":"portmap","capabilities":{"portMappings":true},"snat":true}`,
}

var (
	ours  = peer{name: gangway, chain: []string{`{"type":"gangway","capabilities":{"portMappings":true},"ipam":{"subnet":"172.22.0.0/16"}}`}}
	peers = []peer{
		ours,
		{name: reference, backend: "iptables", chain: referenceChain("iptables")},
		{name: reference, backend: "nftables", chain: referenceChain("nftables")},
		{name: netavark, backend: "iptables"},
		{name: netavark, backend: "nftables"},
	}
)

// withoutIptables returns peers, less the iptables back ends of those named. They
// start processes for each port, and take minutes where nftables takes a moment.
func withoutIptables(names ...string) []peer {
	return slices.DeleteFunc(slices.Clone(peers), func(p peer) bool { return p.backend == "iptables" && slices.Contains(names, p.name) })
}

// A station is a host on which one peer works, and a client on its LAN.
type station struct {
	peer
	t      *testing.T
	host   *rig.Host
	client *rig.Node
	env    []string
	made   int
}

func newStation(t *testing.T, p peer) *station {
	t.Helper()
	disk := rig.Path(t, ".tools")
	state, err := os.MkdirTemp(disk, "state-")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(state) })
	lan := rig.NewLAN(t)
	s := &station{peer: p, t: t, host: lan.Host("host", rig.StateIn(state)), client: lan.Client("client")}
	if p.dropIn {
		dir := filepath.Join(state, "bin")
		must(t, os.Mkdir(dir, 0o755))
		for _, name := range []string{"loopback", "bridge", "host-local", "firewall", "portmap"} {
			must(t, os.Link(rig.Gangway(t), filepath.Join(dir, name)))
		}
		s.host.CNIPath = []string{dir}
	}
	if p.release != "" {
		s.host.CNIPath = []string{filepath.Dir(rig.Released(t, p.release))}
	}
	return s
}

// A box is a container, and what its peer needs to be told again at DEL.
type box struct {
	*rig.Container
	addr   netip.Addr
	ports  []rig.Port
	args   string
	result json.RawMessage
}

// box makes a container that is to publish count ports in each protocol. They
// are ports that the station has not used.
func (s *station) box(count int, protocols ...string) *box {
	s.made++
	b := &box{Container: s.host.Container(fmt.Sprintf("%064x", s.made)), addr: netip.AddrFrom4([4]byte{172, 22, byte(1 + s.made/250), byte(1 + s.made%250)})}
	first := 2000 + s.made
	if count > 1 {
		first = 10000
	}
	for port := first; port < first+count; port++ {
		for _, protocol := range protocols {
			b.ports = append(b.ports, rig.Port{HostPort: port, ContainerPort: 80, Protocol: protocol})
		}
	}
	return b
}

// run does one verb, and returns the time that its processes took.
func (s *station) run(verb string, b *box) time.Duration {
	if s.chain == nil {
		return s.runNetavark(verb, b)
	}
	chain := slices.Clone(s.chain)
	if verb == "DEL" {
		slices.Reverse(chain)
	}
	var total time.Duration
	for _, entry := range chain {
		out := s.host.StartCall(s.call(verb, entry, b)).Wait()
		if err := out.CNIError(); err != nil {
			s.t.Errorf("%s %s: %s: %v", s.name, s.backend, verb, err)
		}
		if total += out.Elapsed; verb == "ADD" {
			b.result = json.RawMessage(out.Stdout)
		}
	}
	return total
}

func (s *station) call(verb, entry string, b *box) rig.Call {
	conf := map[string]any{}
	must(s.t, json.Unmarshal([]byte(entry), &conf))
	maps.Copy(conf, map[string]any{"cniVersion": "1.0.0", "name": "bench"})
	if len(b.result) > 0 {
		conf["prevResult"] = b.result
	}
	if conf["capabilities"] != nil {
		conf["runtimeConfig"] = map[string]any{"portMappings": b.ports}
	}
	return rig.Call{
		Plugin: conf["type"].(string), Command: verb, ContainerID: b.ID, NetNS: b.NetNS, IfName: "eth0",
		Args: b.args, Env: s.env, Stdin: encode(s.t, conf),
	}
}

// runNetavark is handed its address, since podman allocates for it.
func (s *station) runNetavark(verb string, b *box) time.Duration {
	var ports []map[string]any
	for _, p := range b.ports {
		ports = append(ports, map[string]any{"host_ip": "", "host_port": p.HostPort, "container_port": p.ContainerPort, "range": 1, "protocol": p.Protocol})
	}
	cmd := exec.Command("netavark", "--config", "/run/netavark", map[string]string{"ADD": "setup", "DEL": "teardown"}[verb], b.NetNS)
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "NETAVARK_FW=" + s.backend}, s.env...)
	cmd.Stdin = strings.NewReader(encode(s.t, map[string]any{
		"container_id": b.ID, "container_name": b.Name, "port_mappings": ports,
		"networks": map[string]any{"bench": map[string]any{"interface_name": "eth0", "static_ips": []netip.Addr{b.addr}}},
		"network_info": map[string]any{"bench": map[string]any{
			"name": "bench", "id": strings.Repeat("b", 64), "driver": "bridge", "network_interface": "podman1",
			"dns_enabled": false, "internal": false, "ipv6_enabled": false,
			"subnets": []map[string]string{{"subnet": "172.22.0.0/16", "gateway": "172.22.0.1"}},
		}},
	}))
	out := s.host.Start(cmd).Wait()
	if out.ExitCode != 0 {
		s.t.Errorf("netavark %s: %s: %v", s.backend, verb, out)
	}
	return out.Elapsed
}

// confirm sends a packet from the LAN through b's last ports.
func (s *station) confirm(b *box) {
	defer b.Serve(80).Close()
	for _, p := range b.ports[max(len(b.ports)-2, 0):] {
		target := rig.TCP(s.host.IPv4, p.HostPort)
		if p.Protocol == "udp" {
			target = rig.UDP(s.host.IPv4, p.HostPort)
		}
		s.client.Reaches(target, b.Name)
	}
}

// confirmGone sends a packet to b's last TCP port, which must now be the host's own.
func (s *station) confirmGone(b *box) {
	for _, p := range slices.Backward(b.ports) {
		if p.Protocol == "tcp" {
			target := rig.TCP(s.host.IPv4, p.HostPort)
			defer s.host.ServeOn(target).Close()
			s.host.Reaches(target, s.host.Name) // firewalld would keep the LAN out
			return
		}
	}
}

// timed is run on a host that has had a moment to finish the kernel's
// background work. An ADD or a DEL is then confirmed.
func (s *station) timed(verb string, b *box) time.Duration {
	time.Sleep(30 * time.Millisecond)
	took := s.run(verb, b)
	switch verb {
	case "ADD":
		s.confirm(b)
	case "DEL":
		s.confirmGone(b)
	}
	return took
}

// ready returns a station for each peer, with its network set up by a
// container that stays, and by one that has come and gone.
func ready(t *testing.T, prepare func(*station), all ...peer) []*station {
	var stations []*station
	for _, p := range all {
		s := newStation(t, p)
		if prepare != nil {
			prepare(s)
		}
		s.timed("ADD", s.box(1, "tcp"))
		passing := s.box(1, "tcp")
		s.timed("ADD", passing)
		s.timed("DEL", passing)
		stations = append(stations, s)
	}
	return stations
}

func encode(t *testing.T, value any) string {
	text, err := json.Marshal(value)
	must(t, err)
	return string(text)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
