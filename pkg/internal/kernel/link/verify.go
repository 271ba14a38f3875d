package link

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// VerifyPort checks the host's end of r's veth. One that is unfinished is left
// to its ADD: brought up with no alias, it would pass for finished.
func (h *Host) VerifyPort(r *kernel.Attachment, n *kernel.Network) ([]drift.Fault, error) {
	veth, err := h.Link(r.Name)
	if veth == nil || Unfinished(veth) {
		return nil, err
	}
	bridge, err := h.Link(n.Bridge)
	if bridge == nil {
		return nil, err // the bridge has its own fault
	}
	details, err := h.details(veth.Attrs().Index)
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", r.Name, err)
	}
	port := details.Get(nl.IFLA_INFO_SLAVE_DATA)
	hairpin, isolated := port.Get(nl.IFLA_BRPORT_MODE).Number() != 0, port.Get(nl.IFLA_BRPORT_ISOLATED).Number() != 0

	var unlock nlquery.Attrs
	if Own(bridge) && port.Get(unix.IFLA_BRPORT_LOCKED).Number() != 0 {
		unlock = unlock.Put(unix.IFLA_BRPORT_LOCKED, 0)
	}

	inVLANs, err := h.inVLANs(veth, bridge, r.VLANs)
	if err != nil {
		return nil, err
	}
	limits, err := h.verifyBandwidth(r, veth)
	if err != nil {
		return nil, err
	}

	fault := drift.Fault{Piece: drift.Link, Network: n.Name, Mend: func() error {
		// A port that joins a bridge is in its default VLAN until it is told its own.
		if !inVLANs {
			if err := h.nl.LinkSetDown(veth); err != nil {
				return err
			}
		}
		group := nlquery.Attrs{}.PutNative(unix.IFLA_GROUP, kernel.VethGroup)
		if err := h.plug(veth, bridge, n, r.VLANs, group, unlock.Put(nl.IFLA_BRPORT_MODE, portFlag(n.Link.Hairpin))); err != nil {
			return err
		}
		return h.holdMAC(r, veth)
	}}
	switch {
	case veth.Attrs().MasterIndex != bridge.Attrs().Index:
		fault.Text = "is not on bridge " + n.Bridge
	case veth.Attrs().Flags&net.FlagUp == 0:
		fault.Text = "is down"
	case !inVLANs:
		fault.Text = fmt.Sprintf("is not kept to its VLANs on bridge %s", n.Bridge)
	case unlock != nil:
		fault.Text = "is a locked port"
	case isolated != n.Isolated():
		fault.Text = fmt.Sprintf("has port isolation %s", onOff(isolated))
	case hairpin != n.Link.Hairpin:
		fault.Text, fault.Minor = fmt.Sprintf("has hairpin mode %s", onOff(hairpin)), hairpin
	case veth.Attrs().Group != kernel.VethGroup:
		fault.Text, fault.Minor = fmt.Sprintf("is not in device group %d", kernel.VethGroup), true
	default:
		loose, err := h.verifyMAC(r, veth)
		return append(limits, loose...), err
	}
	fault.Text = fmt.Sprintf("link %s of %s %s", r.Name, r, fault.Text)
	fault.Done = fmt.Sprintf("set up link %s of %s on bridge %s", r.Name, r, n.Bridge)
	return append(limits, fault), nil
}

func onOff(on bool) string {
	if on {
		return "on"
	}
	return "off"
}

// replaced reports whether the container sends want's traffic some other way, given
// the destinations of its routes. A VPN sidecar sets a default route of its own, or one
// for each half. A route that names another gateway than the network's must stay as it is.
func replaced(r *kernel.Attachment, want config.Route, destinations []netip.Prefix) bool {
	if want.Dst.Bits() == 0 {
		return slices.ContainsFunc(destinations, func(dst netip.Prefix) bool { return dst.Bits() <= 1 && dst.Overlaps(want.Dst) })
	}
	own, _ := r.Addr(want.Dst.Addr().Is6())
	return (!want.Via.IsValid() || want.Via == own.Gateway) && slices.Contains(destinations, want.Dst)
}

// RecoverPort fills in what a host veth's peer, VLANs and queues say of its lost record.
func (h *Host) RecoverPort(r *kernel.Attachment, veth netlink.Link) error {
	r.MAC = h.PeerMAC(veth).String()
	ifb, err := h.Link(IFBName(r.Name))
	if err != nil {
		return err
	}
	if r.Bandwidth.Ingress, err = h.limitOf(veth); err != nil {
		return err
	}
	if r.Bandwidth.Egress, err = h.limitOf(ifb); err != nil {
		return err
	}
	if bridge, _ := h.nl.LinkByIndex(veth.Attrs().MasterIndex); bridge != nil {
		r.VLANs, err = h.vlansOf(veth, bridge)
	}
	return err
}

// VerifyInside checks the container's end of r's veth, and the routes given.
// It leaves the MAC and MTU alone, which a later plugin may have changed.
// What is inside is the workload's, so none of these faults has a mend.
func (h *Host) VerifyInside(r *kernel.Attachment, s *Sandbox, routes []config.Route) ([]drift.Fault, error) {
	var faults []drift.Fault
	fault := func(piece drift.Piece, format string, args ...any) {
		faults = append(faults, drift.Fault{Piece: piece, Network: r.Network.Name, Text: fmt.Sprintf(format, args...)})
	}
	outer, err := h.Link(r.Name)
	if err != nil {
		return nil, err
	}
	inner, err := s.Link(r.IfName)
	switch {
	case err != nil:
		return nil, err
	case inner == nil:
		fault(drift.Link, "the container has no link %s", r.IfName)
	case outer == nil || inner.Attrs().ParentIndex != outer.Attrs().Index:
		fault(drift.Link, "link %s in the container is not the peer of %s", r.IfName, r.Name)
	case Unfinished(outer):
		fault(drift.Link, "the ADD of %s was cut short", r)
	case inner.Attrs().Flags&net.FlagUp == 0 && !r.LeaveDown:
		fault(drift.Link, "link %s in the container is down", r.IfName)
	}
	if len(faults) > 0 {
		return faults, nil
	}

	addresses, err := s.Addresses(inner.Attrs().Index)
	if err != nil {
		return nil, err
	}
	have, err := s.routes(inner.Attrs().Index)
	if err != nil {
		return nil, err
	}
	for _, want := range r.Addresses {
		if !slices.ContainsFunc(addresses, func(a Address) bool { return a.Prefix == want.Prefix }) {
			fault(drift.Address, "%s in the container lacks its address %s", r.IfName, want.Prefix)
		}
	}
	destinations, err := s.destinations()
	if err != nil {
		return nil, err
	}
	for _, want := range routes {
		if !slices.Contains(have, route{want.Dst, nextHop(want)}) && !replaced(r, want, destinations) {
			fault(drift.Route, "the container lacks its route to %s by %s", want.Dst, want.Via)
		}
	}
	return faults, nil
}
