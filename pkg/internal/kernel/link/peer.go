package link

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// Peer is a host link whose other end is in another namespace, whoever made it.
type Peer struct {
	netlink.Link
	// Addresses are those of the other end, less link-local ones. There are none
	// where the namespace is going, or keeps its addresses outside the kernel as
	// gVisor does, and before Linux 4.20.
	Addresses []netip.Addr
}

// Holds reports whether the other end has addr.
func (p Peer) Holds(addr netip.Addr) bool { return slices.Contains(p.Addresses, addr) }

// OfOtherPlugin reports whether another plugin made the link.
func (p Peer) OfOtherPlugin() bool { return !kernel.IsName(p.Attrs().Name) }

// Peers returns the host's links to containers. It needs no path to any of them.
func (h *Host) Peers() ([]Peer, error) {
	links, err := h.Links()
	var peers []Peer
	for _, l := range links {
		if l.Type() != "veth" && l.Type() != "netkit" {
			continue
		}
		p := Peer{Link: l}
		if p.OfOtherPlugin() {
			p.Addresses = h.peerAddresses(l)
		} else {
			for _, a := range Owner(l).Addresses {
				p.Addresses = append(p.Addresses, a.Prefix.Addr())
			}
		}
		peers = append(peers, p)
	}
	return peers, err
}

func (h *Host) peerAddresses(l netlink.Link) []netip.Addr {
	if l.Attrs().NetNsID < 0 {
		return nil
	}
	far, _ := h.addressesIn(l.Attrs().ParentIndex, nlquery.Attrs{}.PutNative(unix.IFA_TARGET_NETNSID, uint32(l.Attrs().NetNsID)))
	return routable(far)
}

func routable(all []Address) []netip.Addr {
	var addresses []netip.Addr
	for _, a := range all {
		if addr := a.Prefix.Addr(); !addr.IsLinkLocalUnicast() {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// PeerOf returns the host's end of the container's veth called name, or nil.
func (h *Host) PeerOf(s *Sandbox, name string) (*Peer, error) {
	inner, err := s.Link(name)
	if inner == nil || inner.Type() != "veth" {
		return nil, err
	}
	// An index means something only in its own namespace, which the two ends name by IDs.
	outer, _ := h.nl.LinkByIndex(inner.Attrs().ParentIndex)
	if outer == nil || outer.Type() != "veth" || outer.Attrs().ParentIndex != inner.Attrs().Index {
		return nil, nil
	}
	if !h.leadsTo(outer, s.fd) {
		return nil, nil
	}
	have, err := s.Addresses(inner.Attrs().Index)
	return &Peer{outer, routable(have)}, err
}

// LeadsTo reports whether the other end of l is in the namespace at path.
func (h *Host) LeadsTo(l netlink.Link, path string) bool {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return h.leadsTo(l, fd)
}

func (h *Host) leadsTo(l netlink.Link, netns int) bool {
	const header = 4
	reply, _ := h.raw.Get(unix.RTM_GETNSID, make(nlquery.Attrs, header).PutNative(unix.NETNSA_FD, uint32(netns)))
	id := nlquery.Attrs(reply[min(header, len(reply)):]).Get(unix.NETNSA_NSID)
	return len(id) == 4 && l.Attrs().NetNsID >= 0 && binary.NativeEndian.Uint32(id) == uint32(l.Attrs().NetNsID)
}
