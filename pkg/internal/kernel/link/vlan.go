package link

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// membership maps each VLAN of a port to its flags.
type membership map[uint16]uint16

const (
	untagged = nl.BRIDGE_VLAN_INFO_UNTAGGED
	native   = nl.BRIDGE_VLAN_INFO_PVID | untagged
)

func filtersVLANs(bridge netlink.Link) bool {
	b, ok := bridge.(*netlink.Bridge)
	return ok && b.VlanFiltering != nil && *b.VlanFiltering
}

// defaultVLAN returns the VLAN that a bridge gives new ports, or 0 if it gives none.
func defaultVLAN(bridge netlink.Link) uint16 {
	if b, ok := bridge.(*netlink.Bridge); ok && b.VlanDefaultPVID != nil {
		return *b.VlanDefaultPVID
	}
	return config.DefaultVLAN
}

// RequireVLANs fails if a bridge does not keep VLANs apart and gangway may not
// make it. Filtering would drop the tagged frames of the ports that it has.
func (h *Host) RequireVLANs(name string) error {
	bridge, err := h.Link(name)
	if bridge == nil || filtersVLANs(bridge) || Own(bridge) {
		return err
	}
	port, err := h.otherPort(bridge)
	if port == nil {
		return err
	}
	return cnierr.New(types.ErrInvalidNetworkConfig,
		"vlan: bridge %s does not filter VLANs, and has the port %s, which is not gangway's; turn its vlan_filtering on, or pick another bridge",
		name, port.Attrs().Name)
}

func (h *Host) filterVLANs(bridge netlink.Link) error {
	if filtersVLANs(bridge) {
		return nil
	}
	name := bridge.Attrs().Name
	if err := h.RequireVLANs(name); err != nil {
		return err
	}
	info := nlquery.Attrs{}.PutText(unix.IFLA_INFO_KIND, "bridge").Nest(unix.IFLA_INFO_DATA, nlquery.Attrs{}.Put(unix.IFLA_BR_VLAN_FILTERING, 1))
	err := h.change(bridge.Attrs().Index, false, nlquery.Attrs{}.Nest(unix.IFLA_LINKINFO, info))
	if errors.Is(err, unix.EOPNOTSUPP) {
		return cnierr.New(types.ErrPluginNotAvailable,
			"vlan: this kernel's bridges have no VLANs; use a kernel with CONFIG_BRIDGE_VLAN_FILTERING, or remove vlan and vlanTrunk")
	} else if err != nil {
		return fmt.Errorf("turn on VLAN filtering on bridge %s: %w", name, err)
	}
	return nil
}

// setVLANs puts a port in the given VLANs, and no others.
func (h *Host) setVLANs(port, bridge netlink.Link, vlans config.VLANs) error {
	if err := h.filterVLANs(bridge); err != nil {
		return err
	}
	const self, master, lastVLAN = false, true, 4094
	err := h.nl.BridgeVlanDelRange(port, 1, lastVLAN, false, false, self, master)
	if id := defaultVLAN(bridge); vlans.KeepDefault && id != 0 {
		err = errors.Join(err, h.nl.BridgeVlanAdd(port, id, false, true, self, master))
	}
	for _, r := range vlans.Trunk {
		if r.First == r.Last {
			r.Last = 0 // the kernel takes no range of one
		}
		err = errors.Join(err, h.nl.BridgeVlanAddRange(port, r.First, r.Last, false, false, self, master))
	}
	if err := errors.Join(err, h.nl.BridgeVlanAdd(port, vlans.Native, true, true, self, master)); err != nil {
		return fmt.Errorf("set its VLANs: %w", err)
	}
	return nil
}

// wantedMembership is what setVLANs leaves.
func wantedMembership(bridge netlink.Link, vlans config.VLANs) membership {
	want := membership{}
	if id := defaultVLAN(bridge); vlans.KeepDefault && id != 0 {
		want[id] = untagged
	}
	for _, r := range vlans.Trunk {
		for id := r.First; id <= r.Last; id++ {
			want[id] = 0
		}
	}
	want[vlans.Native] = native
	return want
}

// membershipOf returns the VLANs of a port, or of a bridge itself.
func (h *Host) membershipOf(l netlink.Link) (membership, error) {
	const compressed = 1 << 2 // RTEXT_FILTER_BRVLAN_COMPRESSED, which lists ranges
	replies, err := h.raw.Dump(unix.RTM_GETLINK, nlquery.Attrs(nl.NewIfInfomsg(unix.AF_BRIDGE).Serialize()).PutNative(unix.IFLA_EXT_MASK, compressed))
	if err != nil {
		return nil, fmt.Errorf("list VLANs: %w", err)
	}
	have := membership{}
	for _, reply := range replies {
		if len(reply) < unix.SizeofIfInfomsg || int(nl.DeserializeIfInfomsg(reply).Index) != l.Attrs().Index {
			continue
		}
		var first uint16
		for kind, value := range nlquery.Attrs(reply[unix.SizeofIfInfomsg:]).Get(unix.IFLA_AF_SPEC).All() {
			if kind != nl.IFLA_BRIDGE_VLAN_INFO || len(value) < nl.SizeofBridgeVlanInfo {
				continue
			}
			info := nl.DeserializeBridgeVlanInfo(value)
			if info.Flags&nl.BRIDGE_VLAN_INFO_RANGE_END == 0 {
				first = info.Vid
			}
			for id := int(first); id <= int(info.Vid); id++ {
				have[uint16(id)] = info.Flags & native
			}
		}
	}
	return have, nil
}

// inVLANs reports whether a port is kept to the given VLANs.
func (h *Host) inVLANs(port, bridge netlink.Link, vlans config.VLANs) (bool, error) {
	if vlans.Native == 0 {
		return true, nil
	}
	have, err := h.membershipOf(port)
	return filtersVLANs(bridge) && maps.Equal(have, wantedMembership(bridge, vlans)), err
}

// vlansOf reads back what setVLANs did to a port.
func (h *Host) vlansOf(port, bridge netlink.Link) (config.VLANs, error) {
	if !filtersVLANs(bridge) {
		return config.VLANs{}, nil
	}
	have, err := h.membershipOf(port)
	if err != nil || maps.Equal(have, membership{defaultVLAN(bridge): native}) {
		return config.VLANs{}, err
	}
	vlans := config.VLANs{KeepDefault: have[defaultVLAN(bridge)] == untagged}
	for id, flags := range have {
		if flags == native {
			vlans.Native = id
		}
	}
	vlans.Trunk = config.FoldVLANs(func(id uint16) bool {
		flags, member := have[id]
		return member && flags == 0
	})
	return vlans, nil
}

// A gateway's link on a VLAN is a VLAN device on the bridge. The reference makes
// a veth, which is used if it is there. But with br_netfilter a packet that
// crosses a veth to the host meets the firewall and the NAT twice.

// ownVLAN reports whether gangway made a VLAN's link.
func ownVLAN(l netlink.Link) bool { return l.Type() == "vlan" && l.Attrs().Alias == aliasDone }

// Made reports whether gangway made a bridge or a VLAN's link.
func Made(l netlink.Link) bool { return Own(l) || ownVLAN(l) }

// verifyVLAN checks that n's gateway has its link on the VLAN, and returns that if so.
func (h *Host) verifyVLAN(n *kernel.Network, bridge netlink.Link) (netlink.Link, []drift.Fault, error) {
	id, name := n.Link.GatewayVLAN, n.HostLink()
	fault := func(text string, mend func() error) []drift.Fault {
		return []drift.Fault{{Piece: drift.Link, Network: n.Name, Text: "link " + name + " " + text, Done: "set up link " + name, Mend: mend}}
	}
	found, err := h.Link(name)
	if err != nil {
		return nil, nil, err
	} else if found == nil {
		return nil, fault("is missing", func() error { return h.createVLAN(n, bridge) }), nil
	}
	vlan, isVLAN := found.(*netlink.Vlan)
	switch {
	case !isVLAN && found.Type() == "veth":
		return found, nil, nil
	case !isVLAN || vlan.VlanId != int(id) || vlan.ParentIndex != bridge.Attrs().Index:
		return nil, fault(fmt.Sprintf("is not VLAN %d of bridge %s; rename or delete that link", id, n.Bridge), nil), nil
	}
	have, err := h.membershipOf(bridge)
	if flags, member := have[id]; err == nil && (!member || flags != 0) {
		return found, fault(fmt.Sprintf("gets no frames of VLAN %d from bridge %s", id, n.Bridge), func() error { return h.joinVLAN(bridge, id) }), nil
	}
	return found, nil, err
}

// joinVLAN has a bridge pass one VLAN's frames up to the host, with their tags.
func (h *Host) joinVLAN(bridge netlink.Link, id uint16) error {
	have, err := h.membershipOf(bridge)
	if err != nil {
		return err
	}
	if have[id] != 0 && !Own(bridge) {
		return cnierr.New(types.ErrInvalidNetworkConfig,
			"vlan %d is the one that the host's own addresses on bridge %s are in; pick another, or set isGateway to false", id, bridge.Attrs().Name)
	}
	if err := h.filterVLANs(bridge); err != nil {
		return err
	}
	const self, master = true, false
	if err := h.nl.BridgeVlanAdd(bridge, id, false, false, self, master); err != nil {
		return fmt.Errorf("put bridge %s in VLAN %d: %w", bridge.Attrs().Name, id, err)
	}
	return nil
}

func (h *Host) createVLAN(n *kernel.Network, bridge netlink.Link) error {
	id := n.Link.GatewayVLAN
	if err := h.joinVLAN(bridge, id); err != nil {
		return err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.ParentIndex = n.HostLink(), bridge.Attrs().Index
	vlan := &netlink.Vlan{LinkAttrs: attrs, VlanId: int(id)}
	switch err := h.nl.LinkAdd(vlan); {
	case errors.Is(err, unix.EOPNOTSUPP):
		return cnierr.New(types.ErrPluginNotAvailable, "vlan %d: a gateway on a VLAN needs the kernel module 8021q; install it, or set isGateway to false", id)
	case errors.Is(err, unix.EEXIST):
		return cnierr.New(types.ErrInvalidNetworkConfig,
			"vlan %d: the host has a link for it on bridge %s already; rename that to %s, or set isGateway to false", id, n.Bridge, attrs.Name)
	case err != nil:
		return fmt.Errorf("create %s: %w", attrs.Name, err)
	}
	if err := h.nl.LinkSetAlias(vlan, aliasDone); err != nil {
		return fmt.Errorf("label %s: %w", attrs.Name, err)
	}
	return h.mendBridge(n)
}

// StrayVLANs returns the VLAN links that gangway made, and that neither a
// network nor an address needs.
func (h *Host) StrayVLANs(links []netlink.Link, networks []*kernel.Network) ([]string, error) {
	var names []string
	for _, l := range links {
		name := l.Attrs().Name
		if !ownVLAN(l) || slices.ContainsFunc(networks, func(n *kernel.Network) bool { return n.HostLink() == name }) {
			continue
		}
		have, err := h.Addresses(l.Attrs().Index)
		if err != nil {
			return nil, err
		}
		if len(routable(have)) == 0 {
			names = append(names, name)
		}
	}
	return names, nil
}

func isUp(l netlink.Link) bool { return l.Attrs().Flags&net.FlagUp != 0 }
