package nomad

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// maxAddrs bounds how many of its addresses a client announces.
const maxAddrs = 32

const addressSetting = "Nomad's network_interface, or the agent's --address"

// machine is what the agent finds of its own host.
type machine struct {
	// claim has the fields that describe the machine.
	claim store.Claim
	// networks has the host's addresses with their prefix lengths, and where it routes
	// the ranges' addresses. They are by link, less the cluster's own.
	networks    map[string][]netip.Prefix
	allocations []store.Allocation
	// others are the cluster's clients but this one.
	others []*client
}

// survey reads the host.
func survey(h *attach.Host, o Options) (m machine, err error) {
	if err := m.readAddresses(h.Links(), o.Address); err != nil {
		return m, err
	}
	if err := m.readRoutes(h.Links(), o); err != nil {
		return m, err
	}
	view, err := h.Peek()
	for _, a := range view.Attachments {
		// One that waits for Docker comes back at its address. If it is busy, that is its DEL.
		held := a.Life == attach.Alive || a.Life == attach.Waiting && !a.Busy
		if held && a.Network.Bridge == model.ClusterBridge {
			m.allocations = append(m.allocations, store.Allocation{
				ID: cmp.Or(a.ContainerID, a.Name), Network: a.Network.Name, Workload: a.Workload, Addrs: kernel.Addrs(a.Addresses), Ports: a.Ports,
			})
		}
	}
	return m, err
}

// readAddresses puts preferred first, if the host has it.
func (m *machine) readAddresses(links *link.Host, preferred netip.Addr) error {
	all, err := links.Addresses(0)
	if err != nil {
		return err
	}
	m.networks = map[string][]netip.Prefix{}
	var announced []link.Address
	macs := map[int]string{}
	for _, a := range slices.DeleteFunc(all, func(a link.Address) bool { return !isUsable(a.Prefix.Addr()) }) {
		name := links.Name(a.Index)
		l, err := links.Link(name)
		if l == nil || name == model.ClusterBridge || name == overlay.Device {
			continue // one that has just gone raises another event
		}
		m.networks[name], macs[a.Index] = append(m.networks[name], a.Prefix), l.Attrs().HardwareAddr.String()
		if err == nil && (a.Prefix.Addr() == preferred || leadsOut(links, l)) {
			announced = append(announced, a)
		}
	}
	if announced == nil {
		return errors.New("this client has no address that the others could reach; give its uplink one")
	}
	first := choose(announced, preferred, defaultSource(links))
	rank := func(a link.Address) int {
		return slices.Index([]bool{a == first, a.Index == first.Index, true}, true)
	}
	slices.SortStableFunc(announced, func(a, b link.Address) int { return rank(a) - rank(b) })
	m.claim = store.Claim{Origin: links.Origin, MAC: macs[first.Index]}
	for _, a := range announced[:min(len(announced), maxAddrs)] {
		if addr := a.Prefix.Addr(); !slices.Contains(m.claim.Addrs, addr) {
			m.claim.Addrs = append(m.claim.Addrs, addr)
		}
	}
	return nil
}

// readRoutes finds the networks that are only routed, as a VPN's are. A route that is wider
// than a range is taken for a summary, like the default route.
func (m *machine) readRoutes(links *link.Host, o Options) error {
	routes, err := links.RoutesWithin(o.Ranges, overlay.Protocol)
	for _, r := range routes {
		toClients := slices.Contains(o.Ranges, r.Dst) || r.Dst == subnetAt(r.Dst.Addr())
		if toClients && o.Mesh.Tunnel == overlay.Never { // which leaves those routes to the operator
			continue
		}
		if name := links.Name(r.Index); name != model.ClusterBridge && name != overlay.Device {
			m.networks[name] = append(m.networks[name], r.Dst)
		}
	}
	return err
}

// leadsOut is false for a bridge of containers, whose address every client may have.
func leadsOut(links *link.Host, l netlink.Link) bool {
	if l.Type() != "bridge" {
		return true
	}
	uplink, _ := links.Uplink(l) // if it cannot be read, it is going
	return uplink != nil
}

// defaultSource returns the address that the host sends from by its IPv4 default route, or the zero value.
func defaultSource(links *link.Host) netip.Addr {
	reserved := netip.AddrFrom4([4]byte{240, 0, 0, 1}) // which has no other route. Nothing is sent
	route, _ := links.Lookup(link.Query{Dst: netip.AddrPortFrom(reserved, 0)})
	return route.Source
}

// choose returns the first of wishes that is among all, or else the first of all.
func choose(all []link.Address, wishes ...netip.Addr) link.Address {
	for _, wish := range wishes {
		if at := slices.IndexFunc(all, func(a link.Address) bool { return a.Prefix.Addr() == wish }); at >= 0 {
			return all[at]
		}
	}
	return all[0]
}

// clash fails if a route to one of ranges would cut the machine off from a network of its own, or from another client.
func (m machine) clash(ranges Ranges) error {
	for name, prefixes := range m.networks {
		for _, prefix := range prefixes {
			if at := slices.IndexFunc(ranges, prefix.Overlaps); at >= 0 {
				return fmt.Errorf("the range %s overlaps %s, which this client has on %s; give the job other cidrs", ranges[at], prefix.Masked(), name)
			}
		}
	}
	for _, other := range m.others {
		for _, r := range ranges {
			if len(other.Addrs) > 0 && r.Contains(other.Addrs[0]) {
				return fmt.Errorf("the range %s holds %s, the address of client %s; give the job other cidrs", r, other.Addrs[0], other.Name)
			}
		}
	}
	return nil
}
