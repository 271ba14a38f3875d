package overlay

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

const (
	// Device is the VXLAN link. No network's default bridge can have this name.
	Device = "gw.tunnel"
	// VNI is "gw" in ASCII. It keeps the tunnel apart from others on its port.
	VNI = 0x6777
)

// macOf gives each node's tunnel a MAC that the others can work out, so that
// nodes need not write to the API server or ask each other.
func macOf(node string) net.HardwareAddr {
	sum := sha256.Sum256([]byte(node))
	sum[0] = sum[0]&^1 | 2 // unicast, and locally administered
	return sum[:6]
}

// nextHop is only a key to the neighbour entry that holds the node's MAC.
func (r Route) nextHop() netip.Addr {
	if r.Subnet.Addr().Is4() && r.Via.Is4() {
		return r.Via
	}
	linkLocal := [16]byte{0xfe, 0x80}
	copy(linkLocal[10:], macOf(r.Node))
	return netip.AddrFrom16(linkLocal)
}

// syncTunnel returns the device's index, or 0 if there is none.
func (h *host) syncTunnel(c Config, links uplinks, routes []Route, gateways []netip.Addr) (int, error) {
	neighbours, forwarding := map[entry]bool{}, map[entry]bool{}
	for _, r := range routes {
		if r.Tunnel {
			mac := string(macOf(r.Node))
			neighbours[entry{r.nextHop(), mac}], forwarding[entry{r.Via, mac}] = true, true
		}
	}
	if len(forwarding) == 0 {
		return 0, h.removeTunnel()
	}
	device, err := h.ensureDevice(&netlink.Vxlan{
		LinkAttrs: netlink.LinkAttrs{Name: Device, MTU: c.mtu(links), HardwareAddr: macOf(c.Self.Name), TxQLen: -1},
		VxlanId:   VNI, Port: int(c.Port), SrcAddr: c.underlay(links).prefix.Addr().AsSlice(), UDPCSum: true,
	})
	if err != nil {
		return 0, fmt.Errorf("set up the tunnel %s on UDP port %d: %w", Device, c.Port, err)
	}
	index := device.Attrs().Index
	return index, errors.Join(
		h.syncAddresses(device, gateways),
		h.syncEntries(netlink.Neigh{LinkIndex: index, Family: unix.AF_BRIDGE, Flags: netlink.NTF_SELF}, forwarding),
		h.syncEntries(netlink.Neigh{LinkIndex: index}, neighbours))
}

// device returns nil if there is no tunnel.
func (h *host) device() (*netlink.Vxlan, error) {
	link, err := h.nl.LinkByName(Device)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	device, _ := link.(*netlink.Vxlan)
	return device, nil
}

func (h *host) removeTunnel() error {
	device, err := h.device()
	if device != nil {
		err = h.nl.LinkDel(device)
	}
	if err != nil {
		return fmt.Errorf("delete the tunnel %s: %w", Device, err)
	}
	return nil
}

func (h *host) ensureDevice(want *netlink.Vxlan) (netlink.Link, error) {
	have, err := h.device()
	if err != nil {
		return nil, err
	}
	if have != nil && (have.VxlanId != want.VxlanId || have.Port != want.Port || !have.SrcAddr.Equal(want.SrcAddr) || !slices.Equal(have.HardwareAddr, want.HardwareAddr)) {
		if err := h.nl.LinkDel(have); err != nil {
			return nil, err
		}
		have = nil
	}
	if have == nil {
		if err := h.nl.LinkAdd(want); err != nil {
			return nil, err
		}
		have = want
	}
	if have.MTU != want.MTU {
		if err := h.nl.LinkSetMTU(have, want.MTU); err != nil {
			return nil, err
		}
	}
	if have.Flags&net.FlagUp == 0 {
		return have, h.nl.LinkSetUp(have)
	}
	return have, nil
}

// gatewaysAmong returns those gateways of subnets that the host has. One that the
// plugin has refused to put on the bridge may be the LAN's router.
func gatewaysAmong(own []netlink.Addr, subnets []netip.Prefix) []netip.Addr {
	var gateways []netip.Addr
	for _, subnet := range subnets {
		if gateway := subnet.Addr().Next(); holds(own, gateway) {
			gateways = append(gateways, gateway)
		}
	}
	return gateways
}

func holds(addrs []netlink.Addr, addr netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return ipconv.Addr(a.IP) == addr })
}

// syncAddresses gives the tunnel the pods' gateway addresses. What the node
// sends or masquerades into it then has its replies come back the same way.
func (h *host) syncAddresses(device netlink.Link, want []netip.Addr) error {
	have, err := nlquery.Whole(func() ([]netlink.Addr, error) { return h.nl.AddrList(device, netlink.FAMILY_ALL) })
	if err != nil {
		return fmt.Errorf("list the addresses of %s: %w", Device, err)
	}
	var errs []error
	// Adding comes first, as a link that loses its last IPv4 address loses its routes.
	for _, gateway := range want {
		if !holds(have, gateway) {
			single := ipconv.IPNet(netip.PrefixFrom(gateway, gateway.BitLen()))
			errs = append(errs, h.nl.AddrAdd(device, &netlink.Addr{IPNet: single, Flags: unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}))
		}
	}
	for _, a := range have {
		if a.IP.IsGlobalUnicast() && !slices.Contains(want, ipconv.Addr(a.IP)) {
			errs = append(errs, h.nl.AddrDel(device, &a))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("set the addresses of %s: %w", Device, err)
	}
	return nil
}

// entry pairs an address with a MAC, in the neighbour or the forwarding table.
type entry struct {
	addr netip.Addr
	mac  string
}

// syncEntries makes want the permanent entries of the table that kind is from.
func (h *host) syncEntries(kind netlink.Neigh, want map[entry]bool) error {
	have, err := nlquery.Whole(func() ([]netlink.Neigh, error) { return h.nl.NeighList(kind.LinkIndex, kind.Family) })
	if err != nil {
		return fmt.Errorf("list the neighbours of %s: %w", Device, err)
	}
	var errs []error
	write := func(change func(*netlink.Neigh) error, e entry) {
		n := kind
		n.State, n.IP, n.HardwareAddr = netlink.NUD_PERMANENT, e.addr.AsSlice(), net.HardwareAddr(e.mac)
		if err := change(&n); err != nil {
			errs = append(errs, fmt.Errorf("change the entry of %s on %s: %w", e.addr, Device, err))
		}
	}
	for _, n := range have {
		e := entry{ipconv.Addr(n.IP), string(n.HardwareAddr)}
		switch {
		case n.State&netlink.NUD_PERMANENT == 0:
		case want[e]:
			delete(want, e)
		default:
			write(h.nl.NeighDel, e)
		}
	}
	for e := range want {
		write(h.nl.NeighSet, e)
	}
	return errors.Join(errs...)
}
