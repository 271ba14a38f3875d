package link

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

// HasEither reports whether some link has a MAC, or the first of addrs. A machine
// keeps one of the two through a reboot, and one with a copy of its disk has neither.
func (h *Host) HasEither(mac string, addrs []netip.Addr) (bool, error) {
	links, err := h.Links()
	if err != nil {
		return false, err
	}
	if mac != "" && slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().HardwareAddr.String() == mac }) {
		return true, nil
	}
	own, err := h.Addresses(0)
	return slices.ContainsFunc(own, func(a Address) bool { return slices.Index(addrs, a.Prefix.Addr()) == 0 }), err
}
