package test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

// packets is a count for each family.
type packets struct{ IPv4, IPv6 int }

var (
	watches     atomic.Int32
	packetCount = regexp.MustCompile(`counter packets (\d+)`)
)

// watch counts the packets that arrive at n and fit an nft match.
func watch(n *rig.Node, match string) func() packets { return watchAt(n, "prerouting", match) }

func watchAt(n *rig.Node, hook, match string) func() packets {
	table := fmt.Sprint("watch", watches.Add(1))
	n.Run("nft", fmt.Sprintf(`table inet %s { chain watch { type filter hook %s priority -350;
		%[3]s meta nfproto ipv4 counter; %[3]s meta nfproto ipv6 counter; }; }`, table, hook, match))
	return func() (count packets) {
		found := packetCount.FindAllStringSubmatch(n.Run("nft", "list", "table", "inet", table), 2)
		count.IPv4, _ = strconv.Atoi(found[0][1])
		count.IPv6, _ = strconv.Atoi(found[1][1])
		return count
	}
}

func wantPackets(t *testing.T, what string, count func() packets, want packets) {
	t.Helper()
	rig.Eventually(t, 10*time.Second, func() error {
		if got := count(); got != want {
			return fmt.Errorf("%s: counted %+v, want %+v", what, got, want)
		}
		return nil
	})
}

// sendStrayReset sends to port 4444 of each of to's addresses a TCP reset of no
// connection, as a late one is. Conntrack calls it invalid.
func sendStrayReset(from, to *rig.Node) {
	segment := make([]byte, 20)
	binary.BigEndian.PutUint16(segment, 4444)
	binary.BigEndian.PutUint16(segment[2:], 4444)
	segment[12], segment[13] = 5<<4, 0x04
	for _, addr := range to.Addrs() {
		from.MustDo(func() error {
			conn, err := net.Dial(map[bool]string{true: "ip4:6", false: "ip6:6"}[addr.Is4()], addr.String())
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Write(segment)
			return err
		})
	}
}

func TestInvalidPacketsDoNotLeakOut(t *testing.T) {
	s := newOpenSite(t)
	web := s.attach("web", mynet)
	s.client.Serve(80)
	arrived := watch(s.client, "tcp dport 4444")
	probe := func() {
		web.ReachesAll(s.client.Port(80), "client")
		sendStrayReset(web.Node, s.client)
		web.ReachesAll(s.client.Port(80), "client") // by now it would have come
	}
	probe()
	wantPackets(t, "with the rule", arrived, packets{})
	s.host.Run("nft", "flush chain inet gangway forward")
	probe()
	wantPackets(t, "without the rule", arrived, packets{1, 1})
}

func TestUntrackedAndInvalidPacketsStayOut(t *testing.T) {
	s := newOpenSite(t)
	web, open := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("open", numbered(24, `"ingressPolicy": "open"`))
	atWeb, atOpen := watch(web.Node, "tcp dport 4444"), watch(open.Node, "tcp dport 4444")
	s.wantPublished(web, 8080)
	for _, c := range []*rig.Container{web, open} {
		routeVia(s.client, s.host.Node, c.Addrs()...)
		sendStrayReset(s.client, c.Node)
	}
	wantPackets(t, "at the open container", atOpen, packets{1, 1})
	s.wantPublished(web, 8080)
	wantPackets(t, "at the closed container", atWeb, packets{})

	// As a busy web server's host does.
	s.host.Run("nft", `table inet raw { chain prerouting { type filter hook prerouting priority -300;
		meta l4proto { tcp, udp } th dport 80 notrack; meta l4proto { tcp, udp } th sport 80 notrack; }; }`)
	wantReach(s.client, open, true)
	wantReach(s.client, web, false)
}

// loopbackVia makes n send what is for 127.0.0.1 to router.
func loopbackVia(n, router *rig.Node) {
	n.SetSysctl("ipv4/conf/all/route_localnet", "1")
	n.Sh("ip addr del 127.0.0.1/8 dev lo; ip route add 127.0.0.0/8 via %s", router.IPv4)
}

func TestLoopbackIsTheHostsAlone(t *testing.T) {
	eachBridgeNetfilter(t, newOpenSite, func(s *site) {
		web := s.attach("web", mynet, tcpOn("127.0.0.1", 8080), rig.Publish(8081, 80))
		neighbour, other := s.attach("neighbour", mynet), s.attach("other", othernet)
		private, service := rig.TCP(rig.Localhost4, 8080), rig.Targets(2379, rig.Localhost4)
		s.host.ServeOn(service...)
		s.host.Reaches(private, "web")
		s.host.ReachesAll(service, "host")

		loopbackVia(s.client, s.host.Node)
		loopbackVia(neighbour.Node, gatewayOf(neighbour))
		loopbackVia(other.Node, gatewayOf(other))
		s.client.Blocked(service...)
		// kube-proxy does this, which leaves gangway's rules as the only guard.
		s.host.SetSysctl("ipv4/conf/all/route_localnet", "1")
		s.client.ReachesAll(service, "host")
		for _, n := range []*rig.Node{s.client, neighbour.Node, other.Node} {
			n.ReachesAll(s.host.Port(8081), "web")
			n.Blocked(append(s.host.Port(8080), private, rig.TCP(rig.Localhost4, 8081), rig.TCP(gatewayOf(web).IPv4, 8080))...)
		}
		neighbour.Blocked(service...)
		other.Blocked(service...)

		s.host.SetSysctl("ipv4/conf/all/route_localnet", "0")
		s.host.Run("nft", "flush chain inet gangway guard")
		neighbour.ReachesAll(service, "host")
		other.Blocked(service...) // its bridge has no port on loopback
	})
}

func TestContainerCannotPoseAsLoopback(t *testing.T) {
	s := newOpenSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	web.SetSysctl("ipv4/conf/all/route_localnet", "1")
	s.host.Serve(53)
	arrived := watchAt(s.host.Node, "input", "udp sport 5353")
	probe := func() {
		conn := web.DialFrom(netip.MustParseAddrPort("127.0.0.2:5353"), rig.UDP(mynetGateways[0], 53))
		defer conn.Close()
		fmt.Fprintln(conn, "hello")
		web.Reaches(rig.UDP(mynetGateways[0], 53), "host")
	}
	s.host.SetSysctl("ipv4/conf/all/accept_local", "1")
	s.host.Run("nft", "flush chain inet gangway sources") // it would drop these too
	probe()
	wantPackets(t, "with the guard", arrived, packets{})
	s.host.Run("nft", "flush chain inet gangway guard")
	probe()
	wantPackets(t, "without the guard", arrived, packets{IPv4: 1})
}

func TestRouteLocalnetOnlyWhereNeeded(t *testing.T) {
	s := newSite(t)
	wantOn := func(want string) {
		t.Helper()
		if got := strings.Fields(s.host.Sh(`cd /proc/sys/net/ipv4/conf; grep -l 1 */route_localnet | cut -d/ -f1`)); strings.Join(got, " ") != want {
			t.Errorf("route_localnet is on for %q, want %q", got, want)
		}
	}
	s.attach("quiet", mynet)
	s.attach("bound", mynet, tcpOn(s.host.IPv4.String(), 8080), tcpOn("::", 8081))
	s.attach("plain", numbered(24, `"snat": false`), rig.Publish(8082, 80))
	wantOn("")
	web := s.attach("web", mynet, rig.Publish(8083, 80))
	wantOn(mynetBridge)
	web.MustDel(mynet)
	s.host.MustGangway("repair")
	wantOn("")
}

func TestRouteLocalnetWaitsForItsGuard(t *testing.T) {
	s := newSite(t)
	// With no back end, the only rules in the trace are those of gangway's table.
	call := s.host.Container("web").Call("ADD", mynetWith(ipamDual, `"backend": "none"`), rig.Publish(8080, 80))
	call.Wrapper = []string{"strace", "-f", "-s", "1000", "-e", "trace=openat,sendmsg,sendto", "-o", "/run/trace"}
	if _, err := s.host.Invoke(call); err != nil {
		t.Fatal(err)
	}
	trace := s.host.ReadFile("/run/trace")
	if guard, on := strings.LastIndex(trace, "NFT_MSG_NEWRULE"), strings.Index(trace, `route_localnet", O_WRONLY`); guard < 0 || on < guard {
		t.Errorf("the rules are written at %v of the trace, and route_localnet at %v", guard, on)
	}
}

// advertise sends a router advertisement, with a default route and prefix, on a link.
func advertise(from *rig.Node, link string, prefix netip.Prefix) error {
	message := []byte{134, 0, 0, 0, 64, 0, 0x07, 0x08, 15: 0}
	message = append(message, 3, 4, 64, 0xc0, 0, 0, 0x07, 0x08, 0, 0, 0x07, 0x08, 0, 0, 0, 0)
	message = append(message, prefix.Addr().AsSlice()...)
	return from.Do(func() error {
		by, err := net.InterfaceByName(link)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return errors.Join(
			unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, 255),
			unix.Sendto(fd, message, 0, &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16(), ZoneId: uint32(by.Index)}))
	})
}

func routes6(n *rig.Node) string { return n.Run("ip", "-6", "route") }

// wantLearned advertises prefix until each of the listeners has a route to it.
func wantLearned(t *testing.T, from *rig.Node, link, prefix string, listeners ...*rig.Node) {
	t.Helper()
	rig.Eventually(t, 10*time.Second, func() error {
		err := advertise(from, link, netip.MustParsePrefix(prefix))
		for _, n := range listeners {
			if !strings.Contains(routes6(n), prefix) {
				return errors.Join(err, fmt.Errorf("%s has not learned %s", n.Name, prefix))
			}
		}
		return nil
	})
}

func TestContainersAdvertisementsAreIgnored(t *testing.T) {
	t.Parallel()
	for name, ipam := range map[string]string{"IPv4": ipamV4, "dual stack": ipamDual} {
		t.Run(name, func(t *testing.T) {
			s := newOpenSite(t)
			conflist := mynetWith(ipam)
			router, web, witness := s.attach("router", conflist), s.attach("web", conflist), s.attach("witness", conflist)
			witness.SetSysctl("ipv6/conf/eth0/accept_ra", "1")
			wantLearned(t, router.Node, "eth0", "2001:db8:bad::/64", witness.Node)
			wantNoText(t, routes6(s.host.Node)+routes6(web.Node), "2001:db8:bad:", "proto ra")

			s.host.SetSysctl("ipv6/conf/"+mynetBridge+"/accept_ra", "2")
			web.SetSysctl("ipv6/conf/eth0/accept_ra", "1")
			wantLearned(t, router.Node, "eth0", "2001:db8:bad::/64", s.host.Node, web.Node)
		})
	}
}

func TestHostKeepsItsAdvertisedDefaultRoute(t *testing.T) {
	s := newSite(t)
	for _, n := range []*rig.Node{s.host.Node, s.client} {
		n.Run("ip", "-6", "route", "del", "default")
	}
	wantLearned(t, s.lan.Router, "lan", "2001:db8:4::/64", s.host.Node, s.client)
	s.client.SetSysctl("ipv6/conf/all/forwarding", "1")
	wantNoText(t, routes6(s.client), "default")

	web := s.attach("web", mynet)
	wantText(t, routes6(s.host.Node), "default via fe80:")
	web.ReachesAll(s.internet.Port(443), "internet")
	wantLearned(t, s.lan.Router, "lan", "2001:db8:5::/64", s.host.Node)
}

func TestMacSpoofCheck(t *testing.T) {
	t.Parallel()
	for _, checked := range []bool{false, true} {
		t.Run(fmt.Sprint(checked), func(t *testing.T) {
			s := newSite(t)
			conflist := mynetWith(ipamDual, fmt.Sprintf(`"macspoofchk": %t`, checked))
			const mac = "02:00:00:00:22:02"
			web, db := s.attach("web", conflist, rig.Capability("mac", mac)), s.attach("db", conflist)
			s.wantEgress(web)
			wantReach(web.Node, db, true)

			arrived := watch(db.Node, "ether saddr 02:00:00:00:22:99")
			web.Run("ip", "link", "set", "eth0", "address", "02:00:00:00:22:99")
			wantReach(web.Node, db, !checked)
			if got := arrived(); checked != (got == packets{}) {
				t.Errorf("%+v arrived from the new MAC", got)
			}
			if checked {
				web.Blocked(s.internet.Port(443)...)
				s.wantEgress(db)
				web.Run("ip", "link", "set", "eth0", "address", mac)
			}
			s.wantEgress(web)
		})
	}
}

func TestSourceRewritingIsPerNetwork(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	hidden := s.attach("hidden", numbered(24, `"masqAll": true`), rig.Publish(8081, 80))
	plain := s.attach("plain", numbered(25, `"masqAll": true, "snat": false`), rig.Publish(8082, 80))
	s.wantPublished(web, 8080)
	s.wantPublished(plain, 8082)
	for _, target := range s.host.Port(8081) {
		wantSeenAs(t, s.client.Reaches(target, "hidden"), gatewayOf(hidden))
	}
	for _, target := range s.host.Port(8080) {
		wantSeenAs(t, hidden.Reaches(target, "web"), hidden.Node)
	}
	s.host.ReachesAll(rig.Targets(8080, rig.Localhost4), "web")
	s.host.Blocked(rig.Targets(8082, rig.Localhost4)...)
}
