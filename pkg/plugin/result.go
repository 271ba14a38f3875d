package plugin

import (
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	cniversion "github.com/containernetworking/cni/pkg/version"
	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// result lists the bridge, the host veth, the container's interface and any
// gateway's link on a VLAN, in that order, and then what earlier plugins made.
func (r *request) result(parsed *config.Request, made attach.Outcome) *types100.Result {
	result := &types100.Result{CNIVersion: types100.ImplementedSpecVersion, DNS: made.DNS}
	if !r.Role.Parts().Has(config.PartAddress) {
		return parsed.Prev
	}
	var inner *int
	if pair := made.Pair; pair != nil {
		withMTU, _ := cniversion.GreaterThanOrEqualTo(parsed.CNIVersion, "1.1.0")
		for _, l := range []netlink.Link{pair.Bridge, pair.Outer, pair.Inner, pair.VLAN} {
			if l == nil {
				continue
			}
			i := &types100.Interface{Name: l.Attrs().Name, Mac: l.Attrs().HardwareAddr.String()}
			if withMTU && r.Role == config.RoleGangway { // the reference bridge reports none
				i.Mtu = l.Attrs().MTU
			}
			result.Interfaces = append(result.Interfaces, i)
		}
		inner = new(2)
		result.Interfaces[*inner].Sandbox = r.Netns
	}
	for _, a := range made.Addresses {
		result.IPs = append(result.IPs, &types100.IPConfig{Interface: inner, Address: *ipconv.IPNet(a.Prefix), Gateway: a.Gateway.AsSlice()})
	}
	for _, route := range made.Routes {
		result.Routes = append(result.Routes, &types.Route{
			Dst: *ipconv.IPNet(route.Dst), GW: route.Via.AsSlice(),
			MTU: route.MTU, AdvMSS: route.AdvMSS, Priority: route.Priority, Table: route.Table, Scope: route.Scope,
		})
	}
	if !parsed.DNS.IsEmpty() {
		result.DNS = parsed.DNS
	}
	if parsed.Prev != nil && r.Role == config.RoleGangway {
		follow(result, parsed.Prev)
	}
	return result
}

// follow appends an earlier plugin's result. Loopback's part is left out, since
// runtimes take the first address that they find in the container for its own.
func follow(result, earlier *types100.Result) {
	renumbered := map[int]int{}
	for i, iface := range earlier.Interfaces {
		if iface != nil && iface.Name != "lo" {
			renumbered[i] = len(result.Interfaces)
			result.Interfaces = append(result.Interfaces, iface)
		}
	}
	for _, ip := range earlier.IPs {
		if ip == nil || ip.Address.IP.IsLoopback() {
			continue
		}
		ip = ip.Copy()
		if ip.Interface != nil {
			index, kept := renumbered[*ip.Interface]
			if ip.Interface = nil; kept {
				ip.Interface = &index
			}
		}
		result.IPs = append(result.IPs, ip)
	}
	result.Routes = append(result.Routes, slices.DeleteFunc(slices.Clone(earlier.Routes), func(r *types.Route) bool { return r == nil })...)

	dns := &result.DNS
	dns.Nameservers, dns.Search = union(dns.Nameservers, earlier.DNS.Nameservers), union(dns.Search, earlier.DNS.Search)
	dns.Options = union(dns.Options, earlier.DNS.Options)
	if dns.Domain == "" {
		dns.Domain = earlier.DNS.Domain
	}
}

func union(first, second []string) []string {
	return append(slices.Clone(first), slices.DeleteFunc(slices.Clone(second), func(s string) bool { return slices.Contains(first, s) })...)
}
