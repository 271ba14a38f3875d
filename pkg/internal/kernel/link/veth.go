package link

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// readyLimit bounds each wait for a link or an address to come into service.
const readyLimit = 10 * time.Second

// IPV4_DEVCONF_ARP_IGNORE and IPV4_DEVCONF_ARP_NOTIFY, from linux/ip.h.
const (
	arpIgnore = 19
	arpNotify = 22
)

// Pair is a container's veth while its ADD runs.
type Pair struct {
	// Bridge, Outer and Inner are the links of the result.
	Bridge, Outer, Inner netlink.Link

	host    *Host
	sandbox *Sandbox
	record  *state.Record
	// wakesBridge says that the bridge had no carrier before this port.
	wakesBridge bool
	// muted says that the bridge drops what the container sends, until Settle.
	muted bool
}

// NewMAC returns the MAC for a container's interface.
func NewMAC(i config.Interface) net.HardwareAddr {
	if i.MAC != nil {
		return i.MAC
	}
	return randomMAC()
}

// randomMAC stands in for the kernel's choice, which udev would rewrite.
func randomMAC() net.HardwareAddr {
	bits := rand.Uint64()
	return net.HardwareAddr{byte(bits)&0xfc | 0x02, byte(bits >> 8), byte(bits >> 16), byte(bits >> 24), byte(bits >> 32), byte(bits >> 40)}
}

// Attach makes r's veth, puts it on n's bridge, and sets up the container's end.
// If it fails, deleting the link called r.Name undoes it.
func (h *Host) Attach(r *state.Record, n *state.Network, s *Sandbox, settings config.Interface) (*Pair, error) {
	bridge, err := h.Link(n.Bridge)
	if bridge == nil {
		return nil, errors.Join(err, fmt.Errorf("bridge %s has vanished; try again", n.Bridge))
	}
	p := &Pair{Bridge: bridge, host: h, sandbox: s, record: r, wakesBridge: bridge.Attrs().OperState != netlink.OperUp}

	outer := netlink.NewLinkAttrs()
	outer.Name, outer.MTU, outer.HardwareAddr = r.Name, settings.MTU, randomMAC()
	// A bridge with no MAC of its own borrows its lowest port's, so be the highest.
	outer.HardwareAddr[0] = 0xfe
	// By default a veth gets a queue for every CPU, and then drops all but one.
	outer.NumTxQueues, outer.NumRxQueues = 1, 1
	if outer.MTU == 0 && n.LAN {
		outer.MTU = bridge.Attrs().MTU // a smaller port would shrink the LAN's
	} else if outer.MTU == 0 {
		outer.MTU = h.UplinkMTU()
	}
	if err := h.spareIPv6(r, bridge, outer.MTU); err != nil {
		return nil, err
	}
	mac, _ := net.ParseMAC(r.MAC)
	p.Outer = &netlink.Veth{LinkAttrs: outer, PeerName: r.IfName, PeerHardwareAddr: mac, PeerNamespace: netlink.NsFd(s.fd), PeerTxQLen: -1}
	if err := h.nl.LinkAdd(p.Outer); err != nil {
		return nil, fmt.Errorf("create veth %s with %s in the container: %w", r.Name, r.IfName, err)
	}
	// A bridge port needs no IPv6 of its own, and would take the container's advertisements.
	if err := ipv6(r.Name, "disable_ipv6").set("1"); err != nil {
		return nil, err
	}
	// A link that comes up reports its multicast groups, and the bridge floods that
	// to every port while the kernel holds its network lock. On gangway's own bridge
	// nobody listens, unless the container looks for routers or duplicates.
	var mute nlquery.Attrs
	if p.muted = Own(bridge) && ignoresRouters(r, n, settings) && !settings.DAD; p.muted {
		mute = mute.Put(unix.IFLA_BRPORT_LOCKED, 1) // Linux before 5.18 ignores it
	}
	if err := h.plug(p.Outer, bridge, n, alias(aliasPending, r), mute); err != nil {
		return nil, err
	}
	return p, p.configure(n, settings)
}

// spareIPv6 refuses an MTU that is too small for r's IPv6, or for the bridge's.
// A bridge takes its smallest port's MTU, and below 1280 loses its IPv6 addresses.
func (h *Host) spareIPv6(r *state.Record, bridge netlink.Link, mtu int) error {
	if mtu >= 1280 {
		return nil
	}
	if _, ipv6 := r.Addr(true); ipv6 {
		return cnierr.New(types.ErrInvalidNetworkConfig, "mtu %d is below the 1280 that IPv6 needs; set mtu, or remove the IPv6 range", mtu)
	}
	have, err := h.Addresses(bridge.Attrs().Index)
	if slices.ContainsFunc(routable(have), netip.Addr.Is6) {
		return cnierr.New(types.ErrInvalidNetworkConfig,
			"mtu %d is below the 1280 that IPv6 on bridge %s needs; raise mtu, or pick another bridge", mtu, bridge.Attrs().Name)
	}
	return err
}

// plug puts a host veth on the bridge with n's port settings, and brings it up.
// It also sets the given attributes of the link and of the port.
func (h *Host) plug(veth, bridge netlink.Link, n *state.Network, also, port nlquery.Attrs) error {
	index := veth.Attrs().Index
	err := h.change(index, false, also.PutNative(unix.IFLA_MASTER, uint32(bridge.Attrs().Index)))
	if errors.Is(err, unix.EXFULL) {
		return cnierr.New(types.ErrTryAgainLater,
			"bridge %s has the 1,023 ports that Linux allows; stop a container, or put this one on another network", n.Bridge)
	}
	if err == nil {
		flag := map[bool]byte{true: 1}
		port = port.Put(nl.IFLA_BRPORT_MODE, flag[n.Link.Hairpin]).Put(nl.IFLA_BRPORT_ISOLATED, flag[n.Isolated()])
		err = h.change(index, true, ofPort(port))
	}
	if err != nil {
		return fmt.Errorf("put %s on bridge %s: %w", veth.Attrs().Name, n.Bridge, err)
	}
	return nil
}

func ofPort(attrs nlquery.Attrs) nlquery.Attrs {
	return nlquery.Attrs{}.Nest(unix.IFLA_LINKINFO, nlquery.Attrs{}.Nest(nl.IFLA_INFO_SLAVE_DATA, attrs))
}

// ignoresRouters holds unless the network is one that gangway does not route, and
// so may have a router to hear from.
func ignoresRouters(r *state.Record, n *state.Network, iface config.Interface) bool {
	return len(r.Addresses) > 0 && (n.Link.Gateway || !n.LAN) && !iface.HearRouters
}

func (p *Pair) configure(n *state.Network, iface config.Interface) error {
	r, s, detectDuplicates := p.record, p.sandbox, iface.DAD
	// A later plugin may change the MAC, and these two make the kernel announce that.
	arp := nlquery.Attrs{}.PutNative(arpNotify, 1)
	settings := []setting{{ipv6(r.IfName, "ndisc_notify"), "1"}}
	if detectDuplicates {
		settings = append(settings, setting{ipv6(r.IfName, "accept_dad"), "1"}, setting{ipv6(r.IfName, "enhanced_dad"), "1"})
	} else if len(r.Addresses) > 0 {
		settings = append(settings, setting{ipv6(r.IfName, "accept_dad"), "0"})
	}
	if ignoresRouters(r, n, iface) {
		settings = append(settings, setting{ipv6(r.IfName, "accept_ra"), "0"})
	}
	if _, ok := r.Addr(true); ok {
		settings = append(settings, setting{ipv6("lo", "disable_ipv6"), "0"}, setting{ipv6(r.IfName, "disable_ipv6"), "0"})
	}
	var err error
	if p.Inner, err = s.nl.LinkByName(r.IfName); err != nil {
		return fmt.Errorf("look up %s in the container: %w", r.IfName, err)
	}
	if err := s.applyIPv6(settings); err != nil {
		return err
	}
	// By default a link answers ARP for every address of the container. Neighbours
	// could then keep this one's MAC for an earlier link's address, after its DEL.
	if shares, err := p.sharesSubnet(); err != nil {
		return err
	} else if shares {
		arp = arp.PutNative(arpIgnore, 1)
	}
	conf := nlquery.Attrs{}.Nest(unix.IFLA_AF_SPEC, nlquery.Attrs{}.Nest(unix.AF_INET, nlquery.Attrs{}.Nest(unix.IFLA_INET_CONF, arp)))
	if err := s.change(p.Inner.Attrs().Index, !r.LeaveDown, conf); err != nil {
		return fmt.Errorf("set %s up in the container: %w", r.IfName, err)
	}
	for _, a := range r.Addresses {
		if err := s.addAddress(p.Inner, a.Prefix, detectDuplicates); err != nil {
			return err
		}
	}
	for _, route := range r.Routes {
		if err := s.addRoute(p.Inner, route); err != nil {
			return cnierr.New(types.ErrInvalidNetworkConfig,
				"ipam.routes: add the route to %s by %s: %w; its gw must lie in the container's subnet", route.Dst, route.Via, err)
		}
	}
	// Last, since a failed ADD cannot take it back: another plugin may want lo up.
	return s.SetLoopback(true)
}

// sharesSubnet reports whether the container already has an address in one of
// the IPv4 subnets that this link joins.
func (p *Pair) sharesSubnet() (bool, error) {
	if p.Inner.Attrs().Index == LoopbackIndex+1 {
		return false, nil // the container's first link
	}
	have, err := p.sandbox.Addresses(0)
	return slices.ContainsFunc(have, func(a Address) bool {
		return a.Index != LoopbackIndex && a.Prefix.Addr().Is4() &&
			slices.ContainsFunc(p.record.Addresses, func(own state.Address) bool { return own.Prefix.Contains(a.Prefix.Addr()) })
	}), err
}

// Settle waits until the first packet will get through. With announce it tells
// the neighbours, whose caches may hold an address's last MAC. It needs no lock.
func (p *Pair) Settle(announce bool) error {
	r, s, h := p.record, p.sandbox, p.host
	if r.LeaveDown {
		return nil
	}
	// The kernel acts on a new carrier in the background. Asking for the link hurries it.
	if err := errors.Join(s.awaitCarrier(r.IfName), h.awaitCarrier(r.Name)); err != nil {
		return err
	}
	bridge := p.Bridge.Attrs()
	if p.wakesBridge {
		// Under STP the port will not forward for a while, and ADD cannot wait for that.
		if stp, _ := h.runsSTP(bridge.Index); !stp {
			if err := h.awaitCarrier(bridge.Name); err != nil {
				return err
			}
		}
		if fresh, err := h.Link(bridge.Name); err == nil && fresh != nil {
			p.Bridge = fresh // it may have taken the port's MTU
		}
	}
	if _, ok := r.Addr(true); ok {
		if err := p.awaitIPv6(); err != nil {
			return err
		}
	}
	if p.muted {
		if err := h.change(p.Outer.Attrs().Index, false, ofPort(nlquery.Attrs{}.Put(unix.IFLA_BRPORT_LOCKED, 0))); err != nil {
			return fmt.Errorf("open %s on bridge %s: %w", r.Name, bridge.Name, err)
		}
	}
	if !announce || len(r.Addresses) == 0 {
		return nil
	}
	// Setting the MAC, even to itself, sends a gratuitous ARP and a neighbour advertisement.
	if err := s.change(p.Inner.Attrs().Index, false, nlquery.Attrs{}.Put(unix.IFLA_ADDRESS, p.Inner.Attrs().HardwareAddr...)); err != nil {
		return fmt.Errorf("announce the container's addresses: %w", err)
	}
	return nil
}

// Commit marks the attachment as finished. It is the last act of an ADD.
func (p *Pair) Commit() error {
	if err := p.host.change(p.Outer.Attrs().Index, false, alias(aliasDone, p.record)); err != nil {
		return fmt.Errorf("label %s: %w", p.record.Name, err)
	}
	return nil
}

func (n namespace) awaitCarrier(name string) error {
	up, err := await(readyLimit, func() (bool, error) {
		link, err := n.nl.LinkByName(name)
		return err == nil && link.Attrs().RawFlags&unix.IFF_RUNNING != 0, err
	})
	if err != nil {
		return fmt.Errorf("wait for %s to come up: %w", name, err)
	} else if !up {
		return fmt.Errorf("%s did not come up in %s", name, readyLimit)
	}
	return nil
}

// details returns a link's IFLA_LINKINFO, most of which the library does not parse.
func (n namespace) details(index int) (nlquery.Attrs, error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	reply, err := n.raw.Get(unix.RTM_GETLINK, header.Serialize())
	return nlquery.Attrs(reply[min(unix.SizeofIfInfomsg, len(reply)):]).Get(unix.IFLA_LINKINFO), err
}

func (h *Host) runsSTP(bridge int) (bool, error) {
	details, err := h.details(bridge)
	return details.Get(nl.IFLA_INFO_DATA, nl.IFLA_BR_STP_STATE).Number() != 0, err
}

// awaitIPv6 waits for the container's addresses, and for the bridge's: the host
// cannot solicit a neighbour before its own link-local address is ready.
func (p *Pair) awaitIPv6() error {
	r := p.record
	var waiting string
	ready, err := await(readyLimit, func() (bool, error) {
		inner, err := p.sandbox.Addresses(p.Inner.Attrs().Index)
		if err != nil {
			return false, err
		}
		outer, err := p.host.Addresses(p.Bridge.Attrs().Index)
		if err != nil {
			return false, err
		}
		waiting = ""
		for _, a := range inner {
			if addr := a.Prefix.Addr(); r.Holds(addr) && a.flags&unix.IFA_F_DADFAILED != 0 {
				return false, fmt.Errorf("address %s is in use by another host on bridge %s; free it, or leave it out of the range", addr, r.Network.Bridge)
			} else if addr.Is6() && (a.flags&unix.IFA_F_TENTATIVE != 0 || r.Holds(addr) && !p.sandbox.isLocal(addr)) {
				waiting = addr.String()
			}
		}
		for _, a := range outer {
			addr := a.Prefix.Addr()
			isGateway := slices.ContainsFunc(r.Addresses, func(own state.Address) bool { return own.Gateway == addr })
			pending := a.flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == unix.IFA_F_TENTATIVE
			if addr.Is6() && p.Bridge.Attrs().RawFlags&unix.IFF_RUNNING != 0 &&
				(pending && addr.IsLinkLocalUnicast() || isGateway && (pending || p.Bridge.Attrs().MasterIndex == 0 && !p.host.isLocal(addr))) {
				waiting = addr.String()
			}
		}
		return waiting == "", nil
	})
	if err == nil && !ready {
		return fmt.Errorf("IPv6 address %s was not ready in %s", waiting, readyLimit)
	}
	return err
}
