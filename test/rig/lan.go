package rig

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Uplink names the interface by which a node is on the LAN.
const Uplink = "eth0"

// The rig uses only addresses that are reserved for documentation.
var (
	LAN4 = netip.MustParsePrefix("192.0.2.0/24")
	LAN6 = netip.MustParsePrefix("2001:db8:1::/64")

	internet4 = netip.MustParsePrefix("198.51.100.0/24")
	internet6 = netip.MustParsePrefix("2001:db8:2::/64")

	// Localhost4 and Localhost6 are the loopback addresses.
	Localhost4 = netip.MustParseAddr("127.0.0.1")
	Localhost6 = netip.IPv6Loopback()
)

// A LAN is a dual-stack switch with a router to one peer beyond it. Hosts and
// clients get addresses from .10 and ::a up, and a default route.
type LAN struct {
	// Router is .1 and ::1, on its bridge "lan". It has no route to any
	// container, so only masqueraded traffic gets an answer from Internet.
	Router *Node
	// Internet is the peer beyond the router.
	Internet *Node

	seats atomic.Int32
}

// NewLAN makes a LAN with nobody on it.
func NewLAN(t testing.TB) *LAN {
	t.Helper()
	router := NewHost(t, "router").Node
	router.IPv4, router.IPv6 = nth(LAN4, 1), nth(LAN6, 1)
	router.SetSysctl("ipv6/conf/default/accept_dad", "0")
	router.SetSysctl("ipv4/ip_forward", "1")
	router.SetSysctl("ipv6/conf/all/forwarding", "1")
	router.MustDo(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.HardwareAddr = "lan", net.HardwareAddr{2, 0, 0, 0, 0, 1}
		return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)})
	})
	router.bringUp("lan", router.IPv4, router.IPv6)

	l := &LAN{Router: router, Internet: router.newPeer("internet")}
	l.cable(l.Internet, "wan", internet4, internet6, 2)
	router.bringUp("wan", nth(internet4, 1), nth(internet6, 1))
	l.awaitLink(l.Internet, "wan")
	return l
}

// Host makes a host on the LAN.
func (l *LAN) Host(name string, options ...HostOption) *Host {
	l.Router.t.Helper()
	h := NewHost(l.Router.t, name, options...)
	h.lan, h.seat = l, l.nextSeat()
	l.plug(h.Node, h.seat)
	return h
}

// Client makes a bare node on the LAN, to send from and to serve on.
func (l *LAN) Client(name string) *Node {
	l.Router.t.Helper()
	n := l.Router.newPeer(name)
	l.plug(n, l.nextSeat())
	return n
}

func (l *LAN) nextSeat() int { return 9 + int(l.seats.Add(1)) }

func (l *LAN) plug(n *Node, seat int) {
	n.t.Helper()
	port := fmt.Sprint("port", seat)
	l.cable(n, port, LAN4, LAN6, seat)
	l.Router.MustDo(func() error { return netlink.LinkSetMaster(linkNamed(port), linkNamed("lan")) })
	l.Router.bringUp(port)
	l.awaitLink(n, port)
}

// cable joins n to the router's new interface port, and configures n's end.
func (l *LAN) cable(n *Node, port string, net4, net6 netip.Prefix, seat int) {
	n.t.Helper()
	n.IPv4, n.IPv6 = nth(net4, seat), nth(net6, seat)
	n.MustDo(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name = Uplink
		// Neighbours' caches stay right across a reboot.
		attrs.HardwareAddr = net.HardwareAddr{2, 0, 0, 0, 0, byte(seat)}
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerNamespace = port, netlink.NsFd(l.Router.net.Fd())
		return netlink.LinkAdd(veth)
	})
	// Only here: on the links that a plugin makes, DAD is the plugin's business.
	n.SetSysctl("ipv6/conf/"+Uplink+"/accept_dad", "0")
	n.bringUp(Uplink, n.IPv4, n.IPv6)
	for _, router := range []netip.Addr{nth(net4, 1), nth(net6, 1)} {
		n.MustDo(func() error { return netlink.RouteAdd(&netlink.Route{Gw: router.AsSlice()}) })
	}
}

// bringUp sets a link up, and gives it addresses in a /24 or a /64, with no DAD.
// Every test makes a LAN, so this starts no ip process.
func (n *Node) bringUp(name string, addrs ...netip.Addr) {
	n.t.Helper()
	n.MustDo(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		err = netlink.LinkSetUp(link)
		for _, addr := range addrs {
			a := netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}
			if addr.Is6() {
				a.Mask, a.Flags = net.CIDRMask(64, 128), unix.IFA_F_NODAD
			}
			err = errors.Join(err, netlink.AddrAdd(link, &a))
		}
		return err
	})
}

// linkNamed returns a link whose index netlink looks up when it is used.
func linkNamed(name string) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: name}}
}

// awaitLink waits for the kernel to act on the carrier, which it may put off
// for a second, until n and the router hear each other in both families.
func (l *LAN) awaitLink(n *Node, port string) {
	n.t.Helper()
	isUp := func(n *Node, name string) error {
		return n.Do(func() error {
			link, err := netlink.LinkByName(name)
			if err != nil {
				return err
			}
			if state := link.Attrs().OperState; state != netlink.OperUp {
				return fmt.Errorf("%s: %s is %v", n.Name, name, state)
			}
			return nil
		})
	}
	Eventually(n.t, patience, func() error { return isUp(n, Uplink) })
	Eventually(n.t, patience, func() error { return isUp(l.Router, port) })
	if n != l.Internet {
		Eventually(n.t, patience, func() error { return isUp(l.Router, "lan") })
	}
	// New IPv6 addresses become local in the background too, even without DAD.
	server := n.Serve(9)
	defer server.Close()
	for _, addr := range n.Addrs() {
		Eventually(n.t, patience, func() error {
			_, err := l.Router.Ask(UDP(addr, 9), 100*time.Millisecond)
			return err
		})
	}
}

func (n *Node) newPeer(name string) *Node {
	n.t.Helper()
	peer := n.newNamespace(name, "/run/netns/"+name)
	peer.resetNetwork()
	return peer
}

// resetNetwork brings lo up, and undoes the IPv4 settings that a new namespace
// inherits from the real machine.
func (n *Node) resetNetwork() {
	n.t.Helper()
	n.SetSysctl("ipv4/ip_forward", "0")
	for _, key := range []string{"all/rp_filter", "default/rp_filter", "all/route_localnet", "default/route_localnet"} {
		n.SetSysctl("ipv4/conf/"+key, "0")
	}
	n.bringUp("lo")
}

func nth(prefix netip.Prefix, n int) netip.Addr {
	addr := prefix.Addr()
	for range n {
		addr = addr.Next()
	}
	return addr
}
