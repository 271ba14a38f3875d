package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// competing returns the main table's routes that overlap a subnet. A table may be too
// long to read, so it takes the first of each kind, and the route to each container.
func (e *exam) competing(subnet netip.Prefix, live []*store.Record) []link.Route {
	var routes []link.Route
	for _, kind := range []uint8{unix.RTN_UNICAST, unix.RTN_BLACKHOLE, unix.RTN_UNREACHABLE, unix.RTN_PROHIBIT} {
		first, err := e.host.Links().SomeRoutes(subnet.Addr().Is6(), kind, 0)
		e.failed(err)
		routes = append(routes, first...)
	}
	for _, r := range live {
		if held, ok := r.Addr(subnet.Addr().Is6()); ok {
			routes = appendNew(routes, e.match(towards(held.Prefix.Addr())))
		}
	}
	// No container has the subnet's first address, which flannel puts on its own link.
	unused := ipconv.Single(subnet.Addr())
	return slices.DeleteFunc(routes, func(r link.Route) bool {
		return r.Table != unix.RT_TABLE_MAIN || !r.Dst.Overlaps(subnet) || r.Dst == unused
	})
}

// overlaps finds the host's routes that lead part of n's subnets elsewhere, or
// that those subnets hide part of.
func (e *exam) overlaps(n *kernel.Network, live []*store.Record) []Finding {
	if !n.Link.Gateway || n.LAN() {
		return nil
	}
	bridge := traceLink(e.byName[n.HostLink()])
	move := remedyFor(n.Network, "give the network another subnet", otherNomadSubnet)
	var found []Finding
	for _, subnet := range append(n.Prefixes(false), n.Prefixes(true)...) {
		for _, r := range e.competing(subnet, live) {
			wider := r.Dst.Bits() < subnet.Bits()
			// A VPN's two halves of the address space stand in for a default route.
			if r.Index == bridge.Index && r.Index != 0 || r.Dst.Bits() <= 1 || wider && (r.Discards || isCluster(n, r.Dst)) {
				continue
			}
			route, words := "to "+r.Dst.String(), []string{"ip", "route", "del", r.Dst.String(), "metric", strconv.Itoa(r.Metric)}
			if by := e.byIndex[r.Index]; by != nil && !r.Discards {
				route, words = route+" by "+by.Attrs().Name, append(words, "dev", by.Attrs().Name)
			}
			f := Finding{
				Check: "overlap", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("subnet %s of network %s overlaps the host's route %s", subnet, n.Name, route),
				Effect: fmt.Sprintf("containers and other machines in %s compete for one route, and one side loses its traffic", r.Dst),
				Remedy: move + ", or delete the route if nothing uses it any more", Commands: []string{shell(words...)},
			}
			if wider {
				f.Severity, f.Effect = Note, fmt.Sprintf("any machine in %s beyond that route is out of reach", subnet)
				f.Remedy, f.Commands = "if there is one, "+move, nil
			}
			found = append(found, f)
		}
	}
	return found
}

func isCluster(n *kernel.Network, dst netip.Prefix) bool {
	return slices.ContainsFunc(n.Firewall.ClusterCIDRs, func(c netip.Prefix) bool { return c.Bits() <= dst.Bits() && c.Overlaps(dst) })
}

// detours finds the packets to containers that policy routing takes away from their bridge:
// all of them, or else the host's own to published ports. Its caller has found the main table right.
func (e *exam) detours(n *kernel.Network, live []*store.Record) []Finding {
	bridge := traceLink(e.byName[n.HostLink()])
	if !n.Link.Gateway || n.LAN() || bridge.Index == 0 {
		return nil
	}
	var found []Finding
	for _, r := range live {
		for _, held := range r.Addresses {
			addr := held.Prefix.Addr()
			f := Finding{
				Check: "overlap", Severity: Fault, Network: n.Name,
				Message:  fmt.Sprintf("a routing rule keeps the host from reaching %s of %s by bridge %s", addr, r, n.HostLink()),
				Effect:   "neither replies nor published ports reach the container",
				Remedy:   "exempt the subnet from the rules that `ip rule` lists, and save that with them",
				Commands: []string{shell("ip", familyFlag(addr), "rule", "add", "to", held.Prefix.Masked().String(), "lookup", "main", "priority", "1")},
			}
			if e.lookup(towards(addr)).Index != bridge.Index {
				found = append(found, f)
				continue
			}
			for _, x := range e.externalAt(anyAddress(addr)) {
				own := x.prefix.Addr()
				fromOwn := fromTo(e.lookup(towards(own)).Source, addr)
				if publishesOn(r, own, anyAddress(own), netip.Addr{}) && e.lookup(fromOwn).Index != bridge.Index {
					f.Check, f.Effect = routeCheck, "the host cannot reach its own published ports at that address"
					f.Message = fmt.Sprintf("a routing rule for packets from %s sends those to %s away from bridge %s", own, held.Prefix.Masked(), n.HostLink())
					found = append(found, f)
				}
			}
		}
	}
	return fold(found)
}
