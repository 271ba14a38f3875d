package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// What can stop a packet that the routes and the firewalls let through.

// Programs names the kinds of program that see a link's packets. on may be nil.
func (h *Host) Programs(on netlink.Link) (kinds []string, err error) {
	if on == nil {
		return nil, nil
	}
	if xdp := on.Attrs().Xdp; xdp != nil && xdp.Attached {
		kinds = append(kinds, "an XDP program")
	}
	for _, parent := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
		// The library leaves out the kinds of filter that it does not know.
		filters, err := h.raw.Dump(unix.RTM_GETTFILTER, (&nl.TcMsg{Ifindex: int32(on.Attrs().Index), Parent: parent}).Serialize())
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			return nil, fmt.Errorf("list the tc filters of %s: %w", on.Attrs().Name, err)
		}
		if len(filters) > 0 {
			return append(kinds, "tc filters"), nil
		}
	}
	return kinds, nil
}

// BlockedPort returns the state of a bridge's port that is running and does not forward, or "".
func (h *Host) BlockedPort(name string) (string, error) {
	port, err := h.Link(name)
	if port == nil || port.Attrs().Flags&net.FlagRunning == 0 {
		return "", err
	}
	details, err := h.details(port.Attrs().Index)
	if err != nil && !errors.Is(err, unix.ENODEV) {
		return "", fmt.Errorf("look up %s: %w", name, err)
	}
	if portState := details.Get(nl.IFLA_INFO_SLAVE_DATA, nl.IFLA_BRPORT_STATE); portState != nil {
		return map[uint64]string{0: "disabled", 1: "listening", 2: "learning", 4: "blocking"}[portState.Number()], nil
	}
	return "", nil
}

// Selector is the addresses that an IPsec policy covers.
type Selector struct{ From, To netip.Prefix }

// Joins reports whether s covers packets between two addresses, in either direction.
func (s Selector) Joins(a, b netip.Addr) bool {
	return s.From.Contains(a) && s.To.Contains(b) || s.From.Contains(b) && s.To.Contains(a)
}

// IPsecSelectors returns those of the policies that encrypt or block, and are not bound to a link of their own.
func IPsecSelectors() ([]Selector, error) {
	if !hasNetlink(unix.NETLINK_XFRM) {
		return nil, nil
	}
	policies, err := nlquery.Whole(func() ([]netlink.XfrmPolicy, error) { return netlink.XfrmPolicyList(netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list IPsec policies: %w", err)
	}
	var selectors []Selector
	for _, p := range policies {
		if p.Ifid == 0 && p.Src != nil && p.Dst != nil && (len(p.Tmpls) > 0 || p.Action == netlink.XFRM_POLICY_BLOCK) {
			selectors = append(selectors, Selector{ipconv.Prefix(*p.Src), ipconv.Prefix(*p.Dst)})
		}
	}
	return selectors, nil
}

// hasNetlink reports whether the kernel has a netlink protocol loaded. Opening a socket would load it.
func hasNetlink(protocol int) bool {
	table, _ := os.ReadFile("/proc/thread-self/net/netlink")
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > 1 && fields[1] == strconv.Itoa(protocol) {
			return true
		}
	}
	return false
}
