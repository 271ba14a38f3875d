package link

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// The IPV4_DEVCONF numbers, from linux/ip.h.
const (
	arpAnnounce        = 18
	arpIgnore          = 19
	promoteSecondaries = 20
	arpNotify          = 22
)

// Pair is a container's veth while its ADD runs.
type Pair struct {
	// Bridge, Outer and Inner are the links of the result.
	Bridge, Outer, Inner netlink.Link
	// VLAN is the gateway's link, if that is on a VLAN.
	VLAN netlink.Link
	// Unset names the settings that a read-only /proc/sys kept from the links.
	Unset []string

	host    *Host
	sandbox *Sandbox
	record  *kernel.Attachment
	// wakesBridge says that the bridge had no carrier before this port.
	wakesBridge bool
	// muted says that the bridge drops what the container sends, until Settle.
	muted bool
	// hairpin says that Commit is to turn hairpin mode on.
	hairpin bool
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
func (h *Host) Attach(r *kernel.Attachment, n *kernel.Network, s *Sandbox, settings config.Interface) (*Pair, error) {
	bridge, err := h.Link(n.Bridge)
	if bridge == nil {
		return nil, errors.Join(err, fmt.Errorf("bridge %s has vanished; try again", n.Bridge))
	}
	p := &Pair{Bridge: bridge, host: h, sandbox: s, record: r, hairpin: n.Link.Hairpin, wakesBridge: bridge.Attrs().OperState != netlink.OperUp}

	outer := netlink.NewLinkAttrs()
	outer.Name, outer.Group, outer.HardwareAddr = r.Name, kernel.VethGroup, randomMAC()
	// A bridge with no MAC of its own borrows its lowest port's, so be the highest.
	outer.HardwareAddr[0] = 0xfe
	// By default a veth gets a queue for every CPU, and then drops all but one.
	outer.NumTxQueues, outer.NumRxQueues = 1, 1
	if outer.MTU, err = h.chooseMTU(n, bridge, settings); err != nil {
		return nil, err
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
	if err := ipv6(r.Name, "disable_ipv6").set("1"); errors.Is(err, unix.EROFS) {
		p.Unset = append(p.Unset, ipv6(r.Name, "disable_ipv6").String()+"=1")
	} else if err != nil {
		return nil, err
	}
	if err := h.shape(p.Outer, r.Bandwidth); err != nil {
		return nil, err
	}
	// A link that comes up reports its multicast groups, and the bridge floods that
	// to every port while the kernel holds its network lock. On gangway's own bridge
	// nobody listens, unless the container looks for routers or duplicates.
	var mute nlquery.Attrs
	if p.muted = Own(bridge) && ignoresRouters(r, n, settings) && !settings.DAD; p.muted {
		mute = mute.Put(unix.IFLA_BRPORT_LOCKED, 1) // Linux before 5.18 ignores it
	}
	if err := h.plug(p.Outer, bridge, n, r.VLANs, alias(aliasPending, r), mute); err != nil {
		return nil, err
	}
	if n.Link.GatewayVLAN != 0 {
		if p.VLAN, err = h.nl.LinkByName(n.HostLink()); err != nil {
			return nil, fmt.Errorf("look up %s: %w", n.HostLink(), err)
		}
		if err := h.followBridge(p.VLAN, n.Bridge); err != nil {
			return nil, err
		}
	}
	return p, p.configure(n, settings)
}

// Complete gives the addresses and routes of r to a link that was attached before
// an IPAM plugin had named them.
func (p *Pair) Complete(r *kernel.Attachment, n *kernel.Network, settings config.Interface) error {
	p.record = r
	if err := p.host.spareIPv6(r, p.Bridge, p.Outer.Attrs().MTU); err != nil {
		return err
	}
	if err := p.host.change(p.Outer.Attrs().Index, false, alias(aliasPending, r)); err != nil {
		return fmt.Errorf("label %s: %w", r.Name, err)
	}
	return p.configure(n, settings)
}

// addressed reports whether r has addresses, or is about to get them from an IPAM plugin.
func addressed(r *kernel.Attachment, iface config.Interface) bool {
	return len(r.Addresses) > 0 || iface.Delegated
}

// plug puts a host veth on the bridge with n's isolation, and brings it up.
// It also sets the given attributes of the link and of the port.
func (h *Host) plug(veth, bridge netlink.Link, n *kernel.Network, vlans config.VLANs, also, port nlquery.Attrs) error {
	index := veth.Attrs().Index
	err := h.change(index, false, also.PutNative(unix.IFLA_MASTER, uint32(bridge.Attrs().Index)))
	if errors.Is(err, unix.EXFULL) {
		return cnierr.New(types.ErrTryAgainLater,
			"bridge %s has the 1,023 ports that Linux allows; stop a container, or put this one on another network", n.Bridge)
	}
	if err == nil && vlans.Native != 0 {
		err = h.setVLANs(veth, bridge, vlans)
	}
	if err == nil {
		err = h.change(index, true, ofPort(port.Put(nl.IFLA_BRPORT_ISOLATED, portFlag(n.Isolated()))))
	}
	if err != nil {
		return fmt.Errorf("put %s on bridge %s: %w", veth.Attrs().Name, n.Bridge, err)
	}
	return nil
}

func portFlag(on bool) byte {
	if on {
		return 1
	}
	return 0
}

func ofPort(attrs nlquery.Attrs) nlquery.Attrs {
	return nlquery.Attrs{}.Nest(unix.IFLA_LINKINFO, nlquery.Attrs{}.Nest(nl.IFLA_INFO_SLAVE_DATA, attrs))
}

func ofIPv4(settings nlquery.Attrs) nlquery.Attrs {
	return nlquery.Attrs{}.Nest(unix.IFLA_AF_SPEC, nlquery.Attrs{}.Nest(unix.AF_INET, nlquery.Attrs{}.Nest(unix.IFLA_INET_CONF, settings)))
}

// ignoresRouters holds unless the network is one that gangway does not route, and
// so may have a router to hear from.
func ignoresRouters(r *kernel.Attachment, n *kernel.Network, iface config.Interface) bool {
	return addressed(r, iface) && (n.Link.Gateway || !n.LAN()) && !iface.HearRouters
}

func (p *Pair) configure(n *kernel.Network, iface config.Interface) error {
	r, s, detectDuplicates := p.record, p.sandbox, iface.DAD
	// A later plugin may change the MAC, and these two make the kernel announce that.
	arp := nlquery.Attrs{}.PutNative(arpNotify, 1)
	settings := []setting{{ipv6(r.IfName, "ndisc_notify"), "1"}}
	// The bridge drops a request that a link sends in the name of the container's other link.
	arp = arp.PutNative(arpAnnounce, 2)
	if detectDuplicates {
		settings = append(settings, setting{ipv6(r.IfName, "accept_dad"), "1"}, setting{ipv6(r.IfName, "enhanced_dad"), "1"})
	} else if addressed(r, iface) {
		settings = append(settings, setting{ipv6(r.IfName, "accept_dad"), "0"})
	}
	if ignoresRouters(r, n, iface) {
		settings = append(settings, setting{ipv6(r.IfName, "accept_ra"), "0"})
	}
	if _, ok := r.Addr(true); ok {
		settings = append(settings, setting{ipv6("lo", "disable_ipv6"), "0"}, setting{ipv6(r.IfName, "disable_ipv6"), "0"},
			setting{ipv6(r.IfName, "keep_addr_on_down"), "1"})
	}
	var err error
	if p.Inner, err = s.Link(r.IfName); p.Inner == nil {
		return errors.Join(err, fmt.Errorf("%s has vanished from the container; try again", r.IfName))
	}
	unset, err := s.applyIPv6(settings)
	if err != nil {
		return err
	}
	for _, each := range unset {
		p.Unset = append(p.Unset, fmt.Sprintf("%s=%s in the container", each.Sysctl, each.value))
	}
	// By default a link answers ARP for every address of the container. Neighbours
	// could then keep this one's MAC for an earlier link's address, after its DEL.
	if shares, err := p.sharesSubnet(); err != nil {
		return err
	} else if shares {
		arp = arp.PutNative(arpIgnore, 1)
	}
	if err := s.change(p.Inner.Attrs().Index, !r.LeaveDown, ofIPv4(arp)); err != nil {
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
	if len(r.Addresses) == 0 && iface.Delegated {
		return nil // until Complete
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
			slices.ContainsFunc(p.record.Addresses, func(own kernel.Address) bool { return own.Prefix.Contains(a.Prefix.Addr()) })
	}), err
}
