package link

import (
	"bytes"
	"fmt"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// MACUser is where on a bridge a MAC is in use.
type MACUser struct {
	// Link is a port, or the bridge itself.
	Link string
	// Learned says that the bridge has only heard the MAC from beyond that port.
	Learned bool
}

// FindMAC returns who on a bridge has mac, or nil.
func (h *Host) FindMAC(name string, mac net.HardwareAddr) (*MACUser, error) {
	bridge, err := h.Link(name)
	if err != nil {
		return nil, err
	}
	if bridge == nil && bytes.Equal(h.bridgeMAC(name), mac) || bridge != nil && bytes.Equal(bridge.Attrs().HardwareAddr, mac) {
		return &MACUser{Link: name}, nil
	} else if bridge == nil {
		return nil, nil
	}
	// The bridge forgets a container that has been quiet, so each one is asked.
	ports, err := h.Ports(bridge)
	if err != nil {
		return nil, err
	}
	for _, port := range ports {
		if bytes.Equal(port.Attrs().HardwareAddr, mac) || port.Type() == "veth" && bytes.Equal(h.PeerMAC(port), mac) {
			return &MACUser{Link: port.Attrs().Name}, nil
		}
	}
	entries, err := nlquery.Whole(func() ([]netlink.Neigh, error) { return h.nl.NeighList(0, unix.AF_BRIDGE) })
	if err != nil {
		return nil, fmt.Errorf("list the MACs on bridge %s: %w", name, err)
	}
	for _, e := range entries {
		if e.MasterIndex != bridge.Attrs().Index || !bytes.Equal(e.HardwareAddr, mac) {
			continue
		}
		if port := h.Name(e.LinkIndex); port != "" { // or else it is being removed
			return &MACUser{Link: port, Learned: true}, nil
		}
	}
	return nil, nil
}

// PeerMAC returns the MAC of a veth's other end, or nil if its namespace is going.
func (h *Host) PeerMAC(veth netlink.Link) net.HardwareAddr {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(veth.Attrs().ParentIndex)
	request := nlquery.Attrs(header.Serialize())
	if id := veth.Attrs().NetNsID; id >= 0 {
		request = request.PutNative(unix.IFLA_TARGET_NETNSID, uint32(id))
	}
	reply, _ := h.raw.Get(unix.RTM_GETLINK, request)
	return net.HardwareAddr(nlquery.Attrs(reply[min(unix.SizeofIfInfomsg, len(reply)):]).Get(unix.IFLA_ADDRESS))
}
