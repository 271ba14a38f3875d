package config

import (
	"cmp"
	"math"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// DefaultDataDir is where host-local keeps leases unless told otherwise.
const DefaultDataDir = "/var/lib/cni/networks"

var ipamKeys = []string{"type", "subnet", "rangeStart", "rangeEnd", "gateway", "ranges", "routes", "dataDir", "resolvConf"}

// source is where a network's addresses come from.
type source int

const (
	sourceNone source = iota
	sourceRanges
	sourceDelegate
)

func (p *parser) source(top fields) source {
	ipam := top["ipam"]
	kind := p.Text(Member(ipam, "type"))
	switch {
	case p.role == RoleHostLocal || kind == string(RoleHostLocal):
		return sourceRanges
	case kind != "":
		return sourceDelegate
	case !p.strict():
		return sourceNone
	case p.offline && declaresRanges(top) || len(Elements(Member(top["runtimeConfig"], "ipRanges"))) > 0:
		return sourceRanges
	}
	// Only an ipam that says nothing at all means layer 2.
	found := sourceNone
	ipam.ForEach(func(_, v gjson.Result) bool {
		if v.Type != gjson.Null && !blank(v) {
			found = sourceRanges
		}
		return found == sourceNone
	})
	return found
}

func declaresRanges(top fields) bool {
	return Member(top["capabilities"], "ipRanges").Type == gjson.True
}

func (p *parser) ipam(in input, req *Request) IPAM {
	v := in.top["ipam"]
	if !v.Exists() && p.role != RoleBridge {
		p.missing(in.entry, "ipam", `add "ipam": {"subnet": "172.22.0.0/16"}, or "ipam": {} for layer 2 only`)
	}
	if !p.Is(v, v.IsObject(), `an object, such as {"subnet": "172.22.0.0/16"}`) {
		return IPAM{}
	}
	source := p.source(in.top)
	if source != sourceNone {
		p.routeTypes(Member(v, "routes"))
	}
	switch source {
	case sourceDelegate:
		return IPAM{Delegate: p.delegate(in.entry, v)}
	case sourceNone:
		if p.strict() {
			p.fixed(in, nil)
		}
		return IPAM{}
	default:
		return p.hostLocal(in, req)
	}
}

func (p *parser) delegate(entry, ipam gjson.Result) *Delegate {
	v := Member(ipam, "type")
	kind := p.name(v, maxFileName, "_", ".-+")
	if role := Role(kind); role.Parts() != 0 || role == RoleLoopback {
		p.Invalid(v, `is not an IPAM plugin; write "host-local" or the name of one`)
		return nil
	}
	if kind == "" {
		return nil
	}
	return &Delegate{Type: kind, Config: []byte(strings.TrimSpace(entry.Raw))}
}

func (p *parser) leaseDir(dataDir gjson.Result, network string) string {
	dir := p.path(dataDir)
	if network == "" || dir == "" && !blank(dataDir) {
		return ""
	}
	return filepath.Join(cmp.Or(dir, DefaultDataDir), network)
}

func (p *parser) hostLocal(in input, req *Request) IPAM {
	v := in.top["ipam"]
	f := p.object(v, ipamKeys...)
	ipam := IPAM{LeaseDir: p.leaseDir(f["dataDir"], req.Network.Name), ResolvConf: p.path(f["resolvConf"])}
	p.Each(f["routes"], func(route gjson.Result) { ipam.Routes = append(ipam.Routes, p.route(route)) })

	before := p.Failures
	ipam.Ranges = p.rangeSets(in.runtime["ipRanges"], v, f)
	switch {
	case p.Failures > before:
	case len(ipam.Ranges) > 0:
		p.fitsVersion(in.top["cniVersion"], req.CNIVersion, ipam.Ranges)
		ipam.Fixed = p.fixed(in, ipam.Ranges)
	case !declaresRanges(in.top):
		p.missing(v, "subnet", `add one, such as "subnet": "172.22.0.0/16", or ranges`)
	case !p.offline:
		p.missing(v, "subnet", "the runtime sent no ipRanges either, so add a subnet or ranges")
	}
	return ipam
}

// fitsVersion refuses more addresses than the result's format can hold.
func (p *parser) fitsVersion(v gjson.Result, version string, sets []RangeSet) {
	if version != "0.1.0" && version != "0.2.0" {
		return
	}
	if len(sets) > 2 || len(sets) == 2 && sets[0][0].Start.Is4() == sets[1][0].Start.Is4() {
		p.Report(types.ErrIncompatibleCNIVersion, v.Index, func() string {
			return "cniVersion " + quote(version) + " has room for one address of each family, and ipam gives more; use 0.3.0 or later"
		})
	}
}

// routeTypes refuses a route that is meant to lead nowhere. A result has no way
// to say that, so it would become a route through the gateway, whoever hands it out.
func (p *parser) routeTypes(routes gjson.Result) {
	for _, route := range Elements(routes) {
		if v := Member(route, "type"); !blank(v) && !strings.EqualFold(v.Str, "unicast") {
			p.Fail(types.ErrUnsupportedField, v, "is not supported, and would become a route through the gateway; remove the route, and drop that traffic by a policy or in the admin chain")
		}
	}
}

func (p *parser) route(v gjson.Result) Route {
	f := p.object(v, "dst", "gw", "mtu", "advmss", "priority", "table", "scope", "type")
	if f != nil && !f.has("dst") {
		p.missing(v, "dst", `say where the route leads, such as "dst": "0.0.0.0/0"`)
	}
	route := Route{
		Via:      p.addr(f["gw"]),
		MTU:      p.number(f["mtu"], 0, maxMTU),
		AdvMSS:   p.number(f["advmss"], 0, maxMTU),
		Priority: p.number(f["priority"], 0, maxUint32),
	}
	if p.strict() {
		route.Dst = p.Subnet(f["dst"])
	} else {
		route.Dst = p.CIDR(f["dst"]).Masked()
	}
	if f.has("table") {
		route.Table = new(p.number(f["table"], 0, maxUint32))
	}
	if f.has("scope") {
		route.Scope = new(p.number(f["scope"], 0, math.MaxUint8))
	}
	if route.Via.IsValid() && route.Dst.IsValid() && route.Via.Is4() != route.Dst.Addr().Is4() {
		p.Invalid(f["gw"], "is not of the family of %s; use a gateway that is, or remove it", route.Dst)
	}
	return route
}

// maxUint32 is as much of a uint32 as an int holds.
const maxUint32 = min(math.MaxUint32, math.MaxInt)

// fixed returns the addresses that the capability, args.cni and CNI_ARGS ask for.
func (p *parser) fixed(in input, sets []RangeSet) (addrs []netip.Addr) {
	var asked []setting
	ask := func(v gjson.Result) { asked = append(asked, setting{value: v, text: p.Text(v)}) }
	p.Each(in.args["ips"], ask)
	// host-local reads CNI_ARGS even where args.cni has addresses.
	if in.env.ip != "" && (len(asked) == 0 || !p.strict()) {
		for text := range strings.SplitSeq(in.env.ip, ",") {
			asked = append(asked, setting{key: "IP", text: strings.TrimSpace(text)})
		}
	}
	p.Each(in.runtime["ips"], ask)
	if len(asked) == 0 {
		return nil
	}

	all, taken := slices.Concat(sets...), map[int]netip.Addr{}
	for _, s := range asked {
		addr, ok := parseAddr(s.text)
		if prefix, err := netip.ParsePrefix(s.text); err == nil {
			addr, ok = prefix.Addr().Unmap(), true
		}
		set, r := IPAM{Ranges: sets}.SetOf(addr)
		switch {
		case !ok:
			p.refuse(s, notAnAddress)
		case len(sets) == 0:
			p.refuse(s, "is asked of a network with no addresses; remove it, or give ipam a subnet")
		case !r.Contains(addr) && !p.strict():
			near := firstOfFamily(sets, addr)
			p.refuse(s, "is in none of the network's ranges; pick an address in one, such as %s-%s", near.Start, near.End)
		case set < 0:
			p.refuse(s, "is no host's address in any of the network's subnets; pick one in %s", firstOfFamily(sets, addr).Subnet)
		case slices.ContainsFunc(all, func(r Range) bool { return r.Gateway == addr }):
			p.refuse(s, "is the gateway's address; pick another")
		case taken[set] == addr:
		case taken[set].IsValid():
			p.refuse(s, "and %s are of one range set, which gives one address; ask for one of them", taken[set])
		default:
			taken[set] = addr
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// firstOfFamily returns the first range of addr's family, or else the first of all.
func firstOfFamily(sets []RangeSet, addr netip.Addr) Range {
	at := slices.IndexFunc(sets, func(set RangeSet) bool { return set[0].Start.Is4() == addr.Is4() })
	return sets[max(at, 0)][0]
}
