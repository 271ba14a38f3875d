package link

import (
	"encoding/binary"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// A bridge sends a MAC's frames to whichever port it last heard that MAC from. A static,
// sticky entry keeps a container's own from moving to a neighbour. It goes with the veth.

// ntfSticky is NTF_STICKY, from linux/neighbour.h.
const ntfSticky = 1 << 6

// stickyMAC returns the MAC to keep at r's port, or nil. A link that is left down
// is a VM's, which may move to another host while its container is still here.
func stickyMAC(r *kernel.Attachment) net.HardwareAddr {
	mac, err := net.ParseMAC(r.MAC)
	if err != nil || r.LeaveDown {
		return nil
	}
	return mac
}

func (h *Host) holdMAC(r *kernel.Attachment, veth netlink.Link) error {
	mac := stickyMAC(r)
	if mac == nil {
		return nil
	}
	err := h.nl.NeighSet(&netlink.Neigh{
		LinkIndex: veth.Attrs().Index, Family: unix.AF_BRIDGE, State: unix.NUD_NOARP, Flags: unix.NTF_MASTER | ntfSticky,
		HardwareAddr: mac, Vlan: int(r.VLANs.Native),
	})
	if err != nil {
		return fmt.Errorf("keep MAC %s at %s: %w", mac, r.Name, err)
	}
	return nil
}

// verifyMAC is content with an entry at another port, so that two records cannot take it in turns.
func (h *Host) verifyMAC(r *kernel.Attachment, veth netlink.Link) ([]drift.Fault, error) {
	mac := stickyMAC(r)
	if mac == nil {
		return nil, nil
	}
	header := netlink.Ndmsg{Family: unix.AF_BRIDGE, Index: uint32(veth.Attrs().Index), Flags: unix.NTF_MASTER}
	request := nlquery.Attrs(header.Serialize()).Put(unix.NDA_LLADDR, mac...)
	if vlan := r.VLANs.Native; vlan != 0 {
		request = request.Put(unix.NDA_VLAN, binary.NativeEndian.AppendUint16(nil, vlan)...)
	}
	reply, err := h.raw.Get(unix.RTM_GETNEIGH, request)
	if err != nil {
		return nil, fmt.Errorf("look up MAC %s on bridge %s: %w", mac, r.Network.Bridge, err)
	}
	const flagsAt = 10
	if len(reply) > flagsAt && reply[flagsAt]&ntfSticky != 0 {
		return nil, nil
	}
	return []drift.Fault{{
		Piece: drift.Link, Network: r.Network.Name, Minor: true, Text: fmt.Sprintf("bridge %s would let a neighbour take the MAC of %s", r.Network.Bridge, r),
		Mend: func() error { return h.holdMAC(r, veth) },
	}}, nil
}
