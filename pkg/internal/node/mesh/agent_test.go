package mesh

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
	"github.com/gangway-cni/gangway/test/rig"
)

const patience = time.Minute

// logged is what all the tests' agents have logged.
var logged lockedText

type lockedText struct {
	sync.Mutex
	text []byte
}

func (l *lockedText) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	l.text = append(l.text, p...)
	return len(p), nil
}

// lines returns those that have all of words.
func (l *lockedText) lines(words ...string) []string {
	l.Lock()
	defer l.Unlock()
	return slices.DeleteFunc(strings.Split(string(l.text), "\n"), func(line string) bool {
		return slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) })
	})
}

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	os.Exit(m.Run())
}

// An agent runs a Mesh on a host that has one pod, FORWARD at DROP and a strict reverse path filter.
type agent struct {
	Node
	t       *testing.T
	host    *rig.Host
	pod     *rig.Container
	options Options

	mu      sync.Mutex
	mesh    *Mesh
	network Network
	stop    func()
}

func newAgent(t *testing.T, host *rig.Host, number int) *agent {
	host.DropForward()
	host.SetSysctl("ipv4/conf/all/rp_filter", "1")
	a := &agent{t: t, host: host, options: Options{Tunnel: overlay.Auto, TunnelPort: 4789}, stop: func() {}}
	a.Node = Node{Name: host.Name, Addrs: host.Addrs(), Subnets: subnets(number)}
	t.Cleanup(func() { a.stop() })
	return a
}

func subnets(number int) []netip.Prefix {
	return prefixes(fmt.Sprintf("10.244.%[1]d.0/24 fd00:244:0:%[1]d::/64", number))
}

func addrs(text string) (all []netip.Addr) {
	for word := range strings.FieldsSeq(text) {
		all = append(all, netip.MustParseAddr(word))
	}
	return all
}

// start runs each agent anew, in a cluster of them all and of nodes that have no machine.
func start(agents []*agent, absent ...Node) {
	for _, a := range agents {
		c := Cluster{Self: a.Node, Peers: slices.Clone(absent), Bridges: []string{"gw-k"}, MasqueradeMark: 0x4000, AddressSetting: "--node-address"}
		for _, other := range agents {
			if other != a {
				c.Peers = append(c.Peers, other.Node)
			}
		}
		a.setUp(c)
	}
	for _, a := range agents {
		a.probe()
	}
}

func (a *agent) setUp(c Cluster) {
	a.t.Helper()
	a.stop()
	a.mesh = New(a.options)
	a.mesh.Set(c)
	a.host.MustDo(a.sync)
	keys, _ := json.Marshal(a.network)
	var ranges []string
	for _, subnet := range a.Subnets {
		ranges = append(ranges, fmt.Sprintf(`[{"subnet": %q}]`, subnet))
	}
	conflist := rig.Conflist("k", fmt.Sprintf(`%s, "ipam": {"ranges": [%s]}`, keys[1:len(keys)-1], strings.Join(ranges, ",")))
	if a.pod == nil {
		a.pod = a.host.Container("pod-" + a.Name)
		a.pod.Serve(80)
	} else {
		a.pod.MustDel(conflist)
	}
	a.pod.MustAdd(conflist)
	a.host.MustDo(a.sync) // now that the bridge has the gateways
}

func (a *agent) sync() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	reader, err := ruleset.Open()
	if err != nil {
		return err
	}
	defer reader.Close()
	conn := nft.New(reader)
	defer conn.Close()
	if err := a.mesh.SyncGuard(conn); err != nil {
		return err
	}
	if _, err := a.mesh.SyncRoutes(conn); err != nil {
		return err
	}
	a.network, err = a.mesh.Network()
	return err
}

func (a *agent) probe() {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() {
		ended <- a.host.Do(func() (err error) {
			a.mesh.Probe(ctx, func() { err = a.sync() })
			return err
		})
	}()
	a.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			a.t.Errorf("%s: %v", a.Name, err)
		}
	})
}

// await waits until the probes have found so many subnets answering and lost, with each loss of that cause.
func (a *agent) await(answering, lost int, cause overlay.Cause) {
	a.t.Helper()
	rig.Eventually(a.t, patience, func() error {
		return a.host.Do(func() error {
			peers, _, err := overlay.Probed()
			if err != nil {
				return err
			}
			if peers.Answering != answering || peers.Lost != lost || slices.ContainsFunc(peers.Losses, func(l overlay.Loss) bool { return l.Cause != cause }) {
				return fmt.Errorf("%s has %+v, want %d answering and %d lost to %q", a.Name, peers, answering, lost, cause)
			}
			return nil
		})
	})
}

func (a *agent) awaitMetric(sample string) {
	a.t.Helper()
	rig.Eventually(a.t, patience, func() error {
		var page metrics.Page
		if a.mesh.Collect(&page); !strings.Contains(page.String(), sample+"\n") {
			return fmt.Errorf("%s lacks %s in\n%s", a.Name, sample, &page)
		}
		return nil
	})
}

func (a *agent) wantMTU(want int) {
	a.t.Helper()
	if link := a.pod.Run("ip", "link", "show", "eth0"); !strings.Contains(link, fmt.Sprint("mtu ", want, " ")) {
		a.t.Errorf("%s has %s, want MTU %d", a.pod.Name, link, want)
	}
}

// meet checks that all pods reach each other under their own addresses, and with full packets.
func meet(agents ...*agent) {
	for _, from := range agents {
		from.t.Helper()
		for _, to := range agents {
			for _, target := range to.pod.Port(80) {
				if seen := from.pod.Reaches(target, to.pod.Name); !slices.Contains(from.pod.Addrs(), seen) {
					from.t.Errorf("%s sees %s as %s", to.pod.Name, from.pod.Name, seen)
				}
			}
			for _, addr := range to.pod.Addrs() {
				conn, question := from.pod.Dial(rig.TCP(addr, 80)), make([]byte, 20000)
				_ = conn.SetDeadline(time.Now().Add(patience))
				_, _ = fmt.Fprintln(conn, strings.Repeat("x", len(question)))
				if _, err := io.ReadFull(conn, question); err != nil {
					from.t.Errorf("%s to %s, with a long question: %v", from.pod.Name, addr, err)
				}
			}
		}
	}
}

// vpn joins two hosts as WireGuard does, by links that carry only their own addresses.
func vpn(a, b *agent, mtu int) {
	var ends [2]*os.File
	for i, each := range []*agent{a, b} {
		each.Addrs = addrs(fmt.Sprintf("100.64.0.%[1]d fd7a::%[1]d", i+1))
		each.host.MustDo(func() error {
			link := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "wg0"}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1}
			err := netlink.LinkAdd(link)
			if err == nil {
				ends[i] = link.Fds[0]
				each.t.Cleanup(func() { ends[i].Close() })
			}
			return err
		})
		each.host.Sh("ip link set wg0 mtu %d up; ip addr add %s/24 dev wg0; ip addr add %s/64 dev wg0 nodad", mtu, each.Addrs[0], each.Addrs[1])
	}
	relay := func(from, to *os.File, allowed []netip.Addr) {
		packet := make([]byte, mtu)
		for {
			n, err := from.Read(packet)
			if err != nil {
				return
			}
			destination := netip.AddrFrom4([4]byte(packet[16:]))
			if packet[0]>>4 == 6 {
				destination = netip.AddrFrom16([16]byte(packet[24:]))
			}
			if slices.Contains(allowed, destination) {
				_, _ = to.Write(packet[:n])
			}
		}
	}
	go relay(ends[0], ends[1], b.Addrs)
	go relay(ends[1], ends[0], a.Addrs)
}
