package config

import (
	"net/netip"
	"slices"

	"github.com/tidwall/gjson"
)

func (p *parser) egress(top fields, masquerade bool) Egress {
	egress := Egress{NonMasqueradeCIDRs: p.subnets(top["nonMasqueradeCIDRs"])}
	p.Each(top["snatAddresses"], func(v gjson.Result) {
		addr, ok := parseAddr(v.Str)
		switch {
		case !p.Is(v, v.Type == gjson.String, "an address in double quotes"):
		case !ok:
			p.Invalid(v, notAnAddress)
		case !addr.IsGlobalUnicast():
			p.Invalid(v, "cannot be the source of a routed packet; use an address of one of the host's links")
		case slices.ContainsFunc(egress.SNATAddresses, func(other netip.Addr) bool { return other.Is6() == addr.Is6() }):
			p.Invalid(v, "is a second address of its family; give at most one IPv4 and one IPv6 address")
		case !masquerade:
			p.Invalid(v, "replaces the masquerade, but ipMasq is false; remove one of the two")
		default:
			egress.SNATAddresses = append(egress.SNATAddresses, addr)
		}
	})
	return egress
}
