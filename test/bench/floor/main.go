//go:build bench

// Command floor does the least that an ADD can: it starts, and makes a veth on a bridge,
// the container's address and route, and a map element each for a TCP and a UDP port.
// It checks nothing and keeps nothing. The benchmark compares gangway with it.
//
//	floor NETNS VETH BRIDGE ADDRESS/BITS GATEWAY PORT
package main

import (
	"encoding/binary"
	"errors"
	"log"
	"net"
	"os"
	"strconv"

	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

func main() {
	if len(os.Args) != 7 {
		log.Fatal("usage: floor NETNS VETH BRIDGE ADDRESS/BITS GATEWAY PORT")
	}
	addr, err := netlink.ParseAddr(os.Args[4])
	must(err)
	port, err := strconv.ParseUint(os.Args[6], 10, 16)
	must(err)
	attach(os.Args[1], os.Args[2], os.Args[3], addr, net.ParseIP(os.Args[5]))
	publish(uint16(port), addr.IP.To4())
}

func attach(path, name, bridgeName string, addr *netlink.Addr, gateway net.IP) {
	container, err := netns.GetFromPath(path)
	must(err)
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	must(err)
	inside, err := netlink.NewHandleAt(container, unix.NETLINK_ROUTE)
	must(err)
	bridge, err := host.LinkByName(bridgeName)
	must(err)

	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MasterIndex, attrs.Flags, attrs.NumTxQueues, attrs.NumRxQueues = name, bridge.Attrs().Index, net.FlagUp, 1, 1
	must(host.LinkAdd(&netlink.Veth{LinkAttrs: attrs, PeerName: "eth0", PeerNamespace: netlink.NsFd(container), PeerTxQLen: -1}))
	eth0, err := inside.LinkByName("eth0")
	must(err)
	must(errors.Join(inside.LinkSetUp(eth0), inside.AddrAdd(eth0, addr), inside.RouteAdd(&netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: gateway})))
}

// publish writes to the map of a table that gangway has set up.
func publish(port uint16, target net.IP) {
	const containerPort = 80
	padded := func(port uint16) []byte { return append(binary.BigEndian.AppendUint16(nil, port), 0, 0) }
	var elements []nftables.SetElement
	for _, protocol := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
		elements = append(elements, nftables.SetElement{Key: append([]byte{protocol, 0, 0, 0}, padded(port)...), Val: append(target[:4:4], padded(containerPort)...)})
	}
	conn := &nftables.Conn{}
	must(conn.SetAddElements(&nftables.Set{Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "gangway"}, Name: "ports4"}, elements))
	must(conn.Flush())
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
