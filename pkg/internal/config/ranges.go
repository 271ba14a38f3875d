package config

import (
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
	"go4.org/netipx"
)

// rangeSets reads the capability's sets, ipam's own range, and ipam's sets.
// Whatever is at fault is left out, so no set is empty.
func (p *parser) rangeSets(capability, ipam gjson.Result, f fields) (sets []RangeSet) {
	origin := map[Range]gjson.Result{}
	add := func(set RangeSet, v gjson.Result, f fields) RangeSet {
		r, ok := p.addressRange(v, f)
		if !ok {
			return set
		}
		if len(set) > 0 && set[0].Start.Is4() != r.Start.Is4() {
			p.Invalid(f["subnet"], "is in one set with %s, of the other family; give each family a list of its own: [[{...}], [{...}]]", set[0].Subnet)
			return set
		}
		origin[r] = f["subnet"]
		return append(set, r)
	}
	readSet := func(list gjson.Result) {
		if !p.Is(list, list.IsArray(), `a list of lists, such as "ranges": [[{"subnet": "172.22.0.0/16"}]]`) {
			return
		}
		var set RangeSet
		ranges := Elements(list)
		for _, v := range ranges {
			set = add(set, v, p.object(v, "subnet", "rangeStart", "rangeEnd", "gateway"))
		}
		if len(ranges) == 0 {
			p.Invalid(list, "is an empty set; add a range to it, or remove it")
		} else if len(set) > 0 {
			sets = append(sets, set)
		}
	}

	p.Each(capability, readSet)
	if !f.has("subnet") {
		p.strayRangeKeys(f)
	} else if set := add(nil, ipam, f); set != nil {
		sets = append(sets, set)
	}
	p.Each(f["ranges"], readSet)

	var widest Range
	byStart := func(a, b Range) int { return a.Start.Compare(b.Start) }
	for _, r := range slices.SortedStableFunc(slices.Values(slices.Concat(sets...)), byStart) {
		if widest.Contains(r.Start) {
			p.Invalid(origin[r], "overlaps the range %s-%s; use ranges that share no address", widest.Start, widest.End)
		}
		if widest.End.Less(r.End) {
			widest = r
		}
	}
	return sets
}

// strayRangeKeys deals with keys that host-local drops for want of a subnet
// beside them. Whoever wrote one expects it to hold, so gangway refuses.
func (p *parser) strayRangeKeys(f fields) {
	var code uint
	if p.strict() {
		code = types.ErrInvalidNetworkConfig
	}
	for _, key := range []string{"rangeStart", "rangeEnd", "gateway"} {
		if !blank(f[key]) {
			p.Fail(code, f[key], "has no subnet beside it; move it next to the subnet that it belongs to")
		}
	}
}

func (p *parser) addressRange(v gjson.Result, f fields) (Range, bool) {
	if f != nil && !f.has("subnet") {
		p.missing(v, "subnet", `add one, such as "subnet": "172.22.0.0/16"`)
	}
	subnet := p.Subnet(f["subnet"])
	first := subnet.Addr()
	switch {
	case !subnet.IsValid():
	case subnet.Bits() > first.BitLen()-2:
		p.Invalid(f["subnet"], "has no room for a gateway and a container; use a /%d or larger", first.BitLen()-2)
		subnet = netip.Prefix{}
	case p.strict() && (first.IsLoopback() || first.IsMulticast() || first.IsUnspecified()):
		p.Invalid(f["subnet"], "holds addresses that no container can use; pick a private subnet, such as 172.22.0.0/16")
		subnet = netip.Prefix{}
	}
	within := func(key string, absent netip.Addr) netip.Addr {
		addr := p.addr(f[key])
		if subnet.Contains(addr) {
			return addr
		}
		if addr.IsValid() && subnet.IsValid() {
			p.Invalid(f[key], "is outside the subnet; pick an address in %s", subnet)
		}
		return absent
	}
	r := Range{
		Subnet:  subnet,
		Gateway: within("gateway", first.Next()),
		Start:   within("rangeStart", first.Next()),
		End:     within("rangeEnd", lastHost(subnet)),
	}
	if r.End.Less(r.Start) && subnet.IsValid() {
		key := "rangeStart"
		if !f.has(key) {
			key = "rangeEnd"
		}
		p.Invalid(f[key], "leaves the range %s-%s empty; make it start before it ends", r.Start, r.End)
		return r, false
	}
	return r, subnet.IsValid()
}

// lastHost returns subnet's last address, less IPv4's broadcast address.
func lastHost(subnet netip.Prefix) netip.Addr {
	last := netipx.PrefixLastIP(subnet)
	if last.Is4() {
		return last.Prev()
	}
	return last
}

func everywhere() []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
}
