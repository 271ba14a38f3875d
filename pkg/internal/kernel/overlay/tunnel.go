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

// nextHop is only a key to the neighbour entry that holds the node's MAC. The node's
// address would not do, since a dead node may still claim it.
func (r Route) nextHop() netip.Addr {
	if r.Subnet.Addr().Is4() {
		return r.Subnet.Addr()
	}
	linkLocal := [16]byte{0xfe, 0x80}
	copy(linkLocal[10:], macOf(r.Way().Node))
	return netip.AddrFrom16(linkLocal)
}

// syncTunnel returns the device's index, or 0 if there is none, and the neighbours
// that it no longer needs. A node that sends nothing through the tunnel has it too,
// since a peer with another prefix length may not see that they share a link.
func (h *host) syncTunnel(p *Plan) (index int, stale []netlink.Neigh, err error) {
	c := p.config
	if c.Mode == Never || len(p.Routes) == 0 {
		return 0, nil, h.removeTunnel()
	}
	neighbours, forwarding := map[entry]bool{}, map[entry]bool{}
	for _, r := range p.Routes {
		if r.Tunnel {
			mac := string(macOf(r.Way().Node))
			neighbours[entry{r.nextHop(), mac}], forwarding[entry{r.Via, mac}] = true, true
		}
	}
	device, err := h.ensureDevice(&netlink.Vxlan{
		LinkAttrs: netlink.LinkAttrs{Name: Device, MTU: p.MTU, HardwareAddr: macOf(c.Self.Key()), TxQLen: -1},
		VxlanId:   VNI, Port: int(c.Port), SrcAddr: p.Uplink.Addr(c.tunnelsOver6()).AsSlice(), UDPCSum: true,
	})
	if err != nil && len(forwarding) == 0 {
		return 0, nil, nil // plain routes work without the module or the port
	} else if err != nil {
		return 0, nil, fmt.Errorf("set up the tunnel %s on UDP port %d: %w", Device, c.Port, err)
	}
	index = device.Attrs().Index
	addressErr := h.syncAddresses(device, p.Uplink.gateways)
	moved, forwardingErr := h.setEntries(netlink.Neigh{LinkIndex: index, Family: unix.AF_BRIDGE, Flags: netlink.NTF_SELF}, forwarding)
	stale, err = h.setEntries(netlink.Neigh{LinkIndex: index}, neighbours)
	return index, append(stale, moved...), errors.Join(addressErr, forwardingErr, err)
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
			single := ipconv.IPNet(ipconv.Single(gateway))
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

// key returns the half of e that a table of the family is indexed by.
func (e entry) key(family int) entry {
	if family == unix.AF_BRIDGE {
		return entry{mac: e.mac}
	}
	return entry{addr: e.addr}
}

// setEntries puts want into the table that kind is from. It returns the permanent
// entries that are neither wanted nor replaced.
func (h *host) setEntries(kind netlink.Neigh, want map[entry]bool) (stale []netlink.Neigh, err error) {
	have, err := nlquery.Whole(func() ([]netlink.Neigh, error) { return h.nl.NeighList(kind.LinkIndex, kind.Family) })
	if err != nil {
		return nil, fmt.Errorf("list the neighbours of %s: %w", Device, err)
	}
	neighbour := func(e entry) *netlink.Neigh {
		n := kind
		n.State, n.IP, n.HardwareAddr = netlink.NUD_PERMANENT, e.addr.AsSlice(), net.HardwareAddr(e.mac)
		return &n
	}
	keys := map[entry]bool{}
	for e := range want {
		keys[e.key(kind.Family)] = true
	}
	for _, n := range have {
		if n.State&netlink.NUD_PERMANENT == 0 {
			continue
		}
		e := entry{ipconv.Addr(n.IP), string(n.HardwareAddr)}
		delete(want, e)
		if !keys[e.key(kind.Family)] {
			stale = append(stale, *neighbour(e))
		}
	}
	var errs []error
	for e := range want {
		if err := h.nl.NeighSet(neighbour(e)); err != nil {
			errs = append(errs, fmt.Errorf("set the entry of %s on %s: %w", e.addr, Device, err))
		}
	}
	return stale, errors.Join(errs...)
}

func (h *host) deleteEntries(entries []netlink.Neigh) error {
	var errs []error
	for _, n := range entries {
		if err := h.nl.NeighDel(&n); err != nil {
			errs = append(errs, fmt.Errorf("delete the entry of %s on %s: %w", n.IP, Device, err))
		}
	}
	return errors.Join(errs...)
}
