package config

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"unicode"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// The MTUs that a veth takes, and the least that IPv6 does.
const (
	minMTU     = 68
	minMTUIPv6 = 1280
	maxMTU     = 65535
)

// referenceMTU is what the reference bridge gives with no mtu.
const referenceMTU = 1500

func (p *parser) link(top fields) Link {
	p.Text(top["ipMasqBackend"])
	promisc, defaultGateway := p.flag(top["promiscMode"], false), p.flag(top["isDefaultGateway"], false)
	link := Link{
		Gateway:       p.flag(top["isGateway"], p.strict()) || defaultGateway,
		Masquerade:    p.flag(top["ipMasq"], p.strict()),
		Hairpin:       p.flag(top["hairpinMode"], p.strict() && !promisc),
		Promisc:       promisc,
		PortIsolation: p.flag(top["portIsolation"], false),
		ForceAddress:  p.flag(top["forceAddress"], false),
		Deliberate: !p.strict() ||
			(top.has("isGateway") || defaultGateway) && top.has("ipMasq") && !blank(top["ingressPolicy"]),
	}
	if link.Hairpin && link.Promisc {
		p.Invalid(top["hairpinMode"], "cannot be used with promiscMode, as in the reference bridge plugin; remove one of the two")
	}
	return link
}

func (p *parser) iface(in input, req *Request) Interface {
	iface := Interface{
		MTU:          p.mtu(in.top["mtu"], req.IPAM.Ranges),
		MAC:          p.mac(in),
		IPSpoofCheck: p.flag(in.top["ipspoofchk"], false),
		VLANs:        p.vlans(in.top),
		DAD:          p.flag(in.top["enabledad"], false),
		HearRouters:  !p.strict(),
		LeaveDown:    p.flag(in.top["disableContainerInterface"], false),
	}
	if iface.MTU == 0 && !p.strict() {
		iface.MTU, iface.BridgeMTUFirst = referenceMTU, true
	}
	iface.SpoofCheck = p.flag(in.top["macspoofchk"], false) || iface.IPSpoofCheck
	if p.strict() {
		iface.Bandwidth = p.bandwidth(in.runtime["bandwidth"])
	}
	if iface.LeaveDown && (len(req.IPAM.Ranges) > 0 || req.IPAM.Delegate != nil) {
		p.Invalid(in.top["disableContainerInterface"], `leaves no link for addresses; remove it, or write "ipam": {}`)
	}
	switch v := in.top["isDefaultGateway"]; {
	case v.Type == gjson.True:
		iface.DefaultRoute = DefaultRouteAlways
	case !v.Exists() && p.strict() && req.Network.Link.Gateway && !Member(in.top["ipam"], "routes").Exists():
		iface.DefaultRoute = DefaultRouteIfNone
	}
	return iface
}

func (p *parser) mtu(v gjson.Result, sets []RangeSet) int {
	if !v.Exists() || v.Type == gjson.Number && v.Num == 0 {
		return 0
	}
	mtu := p.number(v, minMTU, maxMTU)
	if mtu != 0 && mtu < minMTUIPv6 && slices.ContainsFunc(sets, func(s RangeSet) bool { return s[0].Start.Is6() }) {
		p.Invalid(v, "is too small for IPv6; use %d or more", minMTUIPv6)
	}
	return mtu
}

// mac takes the capability, or else args.cni, or else CNI_ARGS.
func (p *parser) mac(in input) net.HardwareAddr {
	from := setting{key: "MAC", text: in.env.mac}
	for _, v := range []gjson.Result{in.args["mac"], in.runtime["mac"]} {
		if text := p.Text(v); text != "" {
			from = setting{value: v, text: text}
		}
	}
	if from.text == "" {
		return nil
	}
	mac, err := net.ParseMAC(from.text)
	switch {
	case err != nil || len(mac) != 6:
		p.refuse(from, "is not a MAC address; write six bytes, such as 02:00:00:00:00:01")
	case mac[0]&1 != 0 || [6]byte(mac) == [6]byte{}:
		p.refuse(from, "is multicast or zero; use a unicast address, such as 02:00:00:00:00:01")
	default:
		return mac
	}
	return nil
}

func (p *parser) dns(in input) types.DNS {
	f := p.object(in.top["dns"], "nameservers", "domain", "search", "options")
	dns := types.DNS{
		Nameservers: p.nameservers(f["nameservers"]),
		Domain:      p.resolverText(f["domain"]),
		Search:      p.resolverList(f["search"]),
		Options:     p.resolverList(f["options"]),
	}
	if !p.strict() {
		return dns
	}
	// Runtimes spell the capability's keys their own way; some use the result's.
	f = p.object(in.runtime["dns"], "servers", "searches", "options", "nameservers", "search", "domain")
	sent := types.DNS{
		Nameservers: append(p.nameservers(f["servers"]), p.nameservers(f["nameservers"])...),
		Domain:      p.resolverText(f["domain"]),
		Search:      append(p.resolverList(f["searches"]), p.resolverList(f["search"])...),
		Options:     p.resolverList(f["options"]),
	}
	if sent.IsEmpty() {
		return dns
	}
	return sent
}

func (p *parser) nameservers(list gjson.Result) (servers []string) {
	p.Each(list, func(v gjson.Result) {
		if _, err := netip.ParseAddr(v.Str); err != nil && p.strict() && v.Type == gjson.String {
			p.Invalid(v, notAnAddress)
			return
		}
		servers = append(servers, p.resolverText(v))
	})
	return servers
}

func (p *parser) resolverList(list gjson.Result) (texts []string) {
	p.Each(list, func(v gjson.Result) { texts = append(texts, p.resolverText(v)) })
	return texts
}

// resolverText reads a value that a runtime will write into resolv.conf.
func (p *parser) resolverText(v gjson.Result) string {
	s := p.Text(v)
	if p.strict() && strings.ContainsFunc(s, unicode.IsControl) {
		p.Invalid(v, "holds a control character; remove it")
	}
	return s
}
