package link

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// bridgeMAC returns the MAC of a bridge that gangway makes. It is set as the
// bridge is created, so it marks the bridge as gangway's whenever a kill comes.
// A bridge made again has the same one, which containers still have cached.
func (h *Host) bridgeMAC(name string) net.HardwareAddr {
	sum := sha256.Sum256(fmt.Append(nil, h.Origin, name))
	return net.HardwareAddr{sum[0]&0xf0 | 0x0a, 'g', 'w', sum[1], sum[2], sum[3]}
}

// Own reports whether gangway made a bridge.
func Own(bridge netlink.Link) bool {
	mac := bridge.Attrs().HardwareAddr
	return bridge.Type() == "bridge" && len(mac) == 6 && mac[0]&0x0f == 0x0a && mac[1] == 'g' && mac[2] == 'w'
}

// Ports returns the links on a bridge.
func (h *Host) Ports(bridge netlink.Link) ([]netlink.Link, error) {
	index := bridge.Attrs().Index
	replies, err := h.raw.Dump(unix.RTM_GETLINK, nlquery.Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).PutNative(unix.IFLA_MASTER, uint32(index)))
	if err != nil {
		return nil, fmt.Errorf("list the ports of %s: %w", bridge.Attrs().Name, err)
	}
	var ports []netlink.Link
	for _, reply := range replies {
		port, err := netlink.LinkDeserialize(nil, reply)
		if err != nil {
			return nil, fmt.Errorf("read a port of %s: %w", bridge.Attrs().Name, err)
		}
		ports = append(ports, port)
	}
	return ports, nil
}

// VerifyBridge checks n's bridge and its gateway addresses.
func (h *Host) VerifyBridge(n *kernel.Network) ([]drift.Fault, error) {
	bridge, err := h.Link(n.Bridge)
	fault := func(piece drift.Piece, text string, mend func() error) drift.Fault {
		return drift.Fault{Piece: piece, Network: n.Name, Text: "bridge " + n.Bridge + " " + text, Done: "set up bridge " + n.Bridge, Mend: mend}
	}
	switch {
	case err != nil:
		return nil, err
	case bridge == nil && n.LAN():
		return []drift.Fault{fault(drift.Link, "is missing, and is not gangway's to make; restore it with the host's network manager", nil)}, nil
	case bridge == nil:
		return []drift.Fault{fault(drift.Link, "is missing", func() error { return h.createBridge(n) })}, nil
	case bridge.Type() != "bridge":
		return []drift.Fault{fault(drift.Link, "is now a link of type "+bridge.Type()+"; rename or delete that link", nil)}, nil
	}

	faults, err := h.verifyGuards(n, bridge)
	if err != nil {
		return nil, err
	}
	if n.Link.Promisc && bridge.Attrs().RawFlags&unix.IFF_PROMISC == 0 {
		faults = append(faults, fault(drift.Link, "is not promiscuous", func() error { return h.nl.SetPromiscOn(bridge) }))
	}
	if n.Link.GatewayVLAN == 0 {
		more, err := h.verifyGateway(n, bridge)
		return append(faults, more...), err
	}

	if !isUp(bridge) {
		faults = append(faults, fault(drift.Link, "is down", func() error { return h.nl.LinkSetUp(bridge) }))
	}
	if Own(bridge) {
		// br_netfilter routes a VLAN's translated packets as if they came from the bridge,
		// where any reverse path filter refuses them. gangway's rules check their sources.
		faults = append(faults, verifyOptional(n.Name, true, setting{ipv4(n.Bridge, "rp_filter"), "0"})...)
	}
	vlan, more, err := h.verifyVLAN(n, bridge)
	faults = append(faults, more...)
	if vlan == nil || err != nil {
		return faults, err
	}
	guards, guardErr := h.verifyGuards(n, vlan)
	more, err = h.verifyGateway(n, vlan)
	return slices.Concat(faults, guards, more), errors.Join(guardErr, err)
}

// verifyGuards checks that containers cannot steer the host's routes through l.
// On the LAN, those settings are the operator's.
func (h *Host) verifyGuards(n *kernel.Network, l netlink.Link) ([]drift.Fault, error) {
	name, own := l.Attrs().Name, Own(l) || ownVLAN(l)
	if n.LAN() && !own {
		return nil, nil
	}
	settings := []setting{{ipv6(name, "accept_ra"), "0"}, {ipv6(name, "accept_redirects"), "0"}, {ipv4(name, "accept_redirects"), "0"}}
	if own || n.Link.Gateway && len(n.Prefixes(true)) > 0 {
		// Duplicate detection would hold up the first container's IPv6 for a second.
		settings = append(settings, setting{ipv6(name, "accept_dad"), "0"})
	}
	faults := verifyOptional(n.Name, true, settings...)
	if len(faults) == 0 || own {
		return faults, nil
	}
	// A bridge may get its uplink after its first container, as at boot.
	if uplink, err := h.Uplink(l); uplink != nil || err != nil {
		return nil, err
	}
	return faults, nil
}

// verifyGateway checks the link that holds n's gateway addresses.
func (h *Host) verifyGateway(n *kernel.Network, l netlink.Link) ([]drift.Fault, error) {
	name, noun := l.Attrs().Name, "link "
	if l.Type() == "bridge" {
		noun = "bridge "
	}
	fault := func(piece drift.Piece, text string, mend func() error) drift.Fault {
		return drift.Fault{Piece: piece, Network: n.Name, Text: noun + name + " " + text, Done: "set up " + noun + name, Mend: mend}
	}
	var faults []drift.Fault
	if n.Link.Gateway && len(n.Prefixes(true)) > 0 {
		faults = verifySettings(n.Name, false, setting{ipv6(name, "disable_ipv6"), "0"})
		if len(faults) > 0 && n.LAN() && !ownVLAN(l) {
			// The host's services would come within reach of the LAN by a way that its firewall may not know.
			return []drift.Fault{fault(drift.Sysctl, "has IPv6 turned off, and may be the LAN; set its disable_ipv6 to 0, or remove the IPv6 range", nil)}, nil
		}
	}
	if !isUp(l) {
		faults = append(faults, fault(drift.Link, "is down", func() error { return h.nl.LinkSetUp(l) }))
	}
	have, err := h.Addresses(l.Attrs().Index)
	for _, gateway := range n.Gateways() {
		if !slices.ContainsFunc(have, func(a Address) bool { return serves(a.Prefix, gateway) }) {
			lacks := fault(drift.Address, "lacks its gateway address "+gateway.String(), func() error { return h.addGateway(n, l, gateway) })
			lacks.Done = fmt.Sprintf("put the gateway address %s on %s", gateway, noun+name)
			faults = append(faults, lacks)
		}
	}
	return faults, err
}

// serves reports whether a link that has one address needs no other. IPv6
// allows an address only one prefix length, so there the widest must do.
func serves(have, want netip.Prefix) bool {
	return have == want || want.Addr().Is6() && have.Addr() == want.Addr() && have.Bits() < want.Bits()
}

func (h *Host) createBridge(n *kernel.Network) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = n.Bridge, h.bridgeMAC(n.Bridge)
	// With snooping, a container that posed as the querier could stop neighbour discovery.
	if err := h.nl.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}); err != nil {
		return fmt.Errorf("create bridge: %w", err)
	}
	return h.mendBridge(n)
}

func (h *Host) mendBridge(n *kernel.Network) error {
	faults, err := h.VerifyBridge(n)
	if err == nil {
		_, err = drift.Mend(faults)
	}
	return err
}

// PinMAC stops another program's bridge from borrowing the MAC of each
// container's veth in turn, which would leave the others with a stale gateway.
// The bridge keeps the MAC that it has.
func (h *Host) PinMAC(bridge netlink.Link) error {
	mac := bridge.Attrs().HardwareAddr
	if !slices.ContainsFunc(mac, func(b byte) bool { return b != 0 }) {
		mac = randomMAC() // the kernel zeroed it when the last port left
	}
	if err := h.nl.LinkSetHardwareAddr(bridge, mac); err != nil {
		return fmt.Errorf("pin the MAC of bridge %s: %w", bridge.Attrs().Name, err)
	}
	return nil
}

// refuseAnswered fails if another machine on the LAN has n's gateway address.
func (h *Host) refuseAnswered(n *kernel.Network, l netlink.Link, gateway netip.Addr) error {
	bridge, err := h.Link(n.Bridge)
	if bridge == nil {
		return err
	}
	if port, err := h.otherPort(bridge); port == nil {
		return err
	}
	mac, err := whoHas(l, gateway)
	if err != nil {
		return fmt.Errorf("ask %s whether %s is in use: %w", l.Attrs().Name, gateway, err)
	} else if mac == nil {
		return nil
	}
	return cnierr.New(types.ErrInvalidNetworkConfig,
		"ipam gateway %s belongs to the machine %s on %s; set isGateway to false to send containers straight to it, or pick another gateway",
		gateway, mac, l.Attrs().Name)
}

func (h *Host) addGateway(n *kernel.Network, bridge netlink.Link, gateway netip.Prefix) error {
	if err := h.refuseAnswered(n, bridge, gateway.Addr()); err != nil {
		return err
	}
	have, err := h.Addresses(bridge.Attrs().Index)
	if err != nil {
		return err
	}
	for _, a := range have {
		if serves(a.Prefix, gateway) {
			return nil
		} else if serves(gateway, a.Prefix) {
			err = errors.Join(err, h.RemoveAddress(bridge, a.Prefix))
		}
	}
	return errors.Join(err, h.addAddress(bridge, gateway, false))
}

func (n namespace) addAddress(link netlink.Link, prefix netip.Prefix, detectDuplicates bool) error {
	addr := &netlink.Addr{IPNet: ipconv.IPNet(prefix)}
	if prefix.Addr().Is6() && !detectDuplicates {
		addr.Flags = unix.IFA_F_NODAD
	}
	if err := n.nl.AddrAdd(link, addr); err != nil {
		return fmt.Errorf("add address %s to %s: %w", prefix, link.Attrs().Name, err)
	}
	return nil
}

// RemoveAddress takes an address off a bridge, if it is there, and leaves the others.
func (h *Host) RemoveAddress(bridge netlink.Link, prefix netip.Prefix) error {
	name := bridge.Attrs().Name
	if prefix.Addr().Is4() && ipv4(name, "promote_secondaries").Get() == "0" {
		promote := func(on uint32) error {
			return h.change(bridge.Attrs().Index, false, ofIPv4(nlquery.Attrs{}.PutNative(promoteSecondaries, on)))
		}
		if err := promote(1); err != nil {
			return fmt.Errorf("keep the other addresses of %s: %w", name, err)
		}
		defer func() { _ = promote(0) }() // the bridge may be someone else's
	}
	if err := h.nl.AddrDel(bridge, &netlink.Addr{IPNet: ipconv.IPNet(prefix)}); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
		return fmt.Errorf("remove address %s from %s: %w", prefix, name, err)
	}
	return nil
}

// VerifySubnetRoutes checks the routes that come with the gateway addresses.
func (h *Host) VerifySubnetRoutes(n *kernel.Network) ([]drift.Fault, error) {
	bridge, err := h.Link(n.HostLink())
	if bridge == nil || !isUp(bridge) || n.LAN() && !ownVLAN(bridge) {
		return nil, err
	}
	addresses, err := h.Addresses(bridge.Attrs().Index)
	if err != nil {
		return nil, err
	}
	var faults []drift.Fault
	for _, gateway := range n.Gateways() {
		if gateway.IsSingleIP() || !slices.ContainsFunc(addresses, func(a Address) bool { return a.Prefix == gateway }) {
			continue
		}
		if routed, err := h.routesSubnet(bridge.Attrs().Index, gateway); err != nil {
			return nil, err
		} else if !routed {
			faults = append(faults, drift.Fault{
				Piece: drift.Route, Network: n.Name, Text: fmt.Sprintf("the host lacks its route to %s by bridge %s", gateway.Masked(), n.HostLink()),
				Done: fmt.Sprintf("added the route to %s by bridge %s", gateway.Masked(), n.HostLink()),
				Mend: func() error { // as the kernel's own, so that it goes with the address
					return errors.Join(h.RemoveAddress(bridge, gateway), h.addAddress(bridge, gateway, false))
				},
			})
		}
	}
	return faults, nil
}
