package files

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"github.com/tidwall/gjson"
	"go4.org/netipx"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

const (
	maxPolicies = 2000
	// maxEntries bounds the rules, peers and ports of all files together, which
	// become one nftables transaction. Subnets do not count, as they share sets.
	maxEntries = 20000
	maxWord    = 255
)

// Parse returns the policies of sources, or the first Fault.
func Parse(sources []Source) (*Set, error) {
	p := parser{}
	p.files(sources)
	if len(p.faults) > 0 {
		return nil, p.faults[0]
	}
	return p.set, nil
}

// Inspect returns every fault and warning. If networks is not nil, a selector
// that fits none of those names draws a warning.
func Inspect(sources []Source, networks []string) []Fault {
	p := parser{reader: reader{warns: true}, networks: networks}
	p.files(sources)
	return p.faults
}

type parser struct {
	reader
	networks []string
	set      *Set
	// named holds the file of each policy's name.
	named   map[string]string
	entries int
}

func (p *parser) files(sources []Source) {
	p.set, p.named = &Set{groups: map[string]Selector{}}, map[string]string{}
	var faults []Fault
	for _, source := range sources {
		p.reader = reader{path: source.Path, warns: p.warns}
		if p.open(source) {
			p.file()
		}
		slices.SortStableFunc(p.faults, func(a, b Fault) int {
			return cmp.Or(cmp.Compare(a.Line, b.Line), cmp.Compare(a.Column, b.Column))
		})
		faults = append(faults, p.faults...)
	}
	p.faults = faults
}

func (p *parser) file() {
	var policies gjson.Result
	if p.object(p.root, field{"policies", &policies}) && !policies.Exists() {
		p.at(p.root.Index, `policies is missing; write {"policies": [...]}`)
	}
	p.each(policies, p.policy)
}

func (p *parser) policy(v gjson.Result) {
	var name, description, selector gjson.Result
	var rules [2]gjson.Result
	clean := p.object(v, field{"name", &name}, field{"description", &description}, field{"select", &selector},
		field{"ingress", &rules[policy.Ingress]}, field{"egress", &rules[policy.Egress]})
	p.text(description)
	out := Policy{Policy: policy.Policy{Name: p.word(name)}, File: p.path}
	if file, taken := p.named[out.Name]; taken && out.Name != "" {
		p.invalid(name, "is also the name of a policy in %s; rename one", file)
	}
	if strings.ContainsFunc(out.Name, unicode.IsControl) {
		p.invalid(name, "has a control character; remove it")
	}
	p.named[out.Name] = p.path
	if selector.Exists() {
		var s selectorFields
		p.object(selector, field{"network", &s.network}, field{"namespace", &s.namespace}, field{"job", &s.job})
		out.Select = p.selector(s)
	}
	for _, d := range policy.Directions {
		out.Limits[d] = rules[d].Exists()
		p.each(rules[d], func(v gjson.Result) { out.Rules[d] = append(out.Rules[d], p.rule(v, d)) })
	}
	switch {
	case len(p.set.Policies) >= maxPolicies:
		p.overflowed = true
		p.invalid(v, "is one policy too many; a host may have %d", maxPolicies)
	case !clean: // a key that seems to be missing is probably the misspelt one
	case !name.Exists():
		p.invalid(v, `has no name; add "name"`)
	case !selector.Exists():
		p.invalid(v, `has no select; add it, or "select": {} for every workload`)
	case out.Limits == [2]bool{}:
		p.warn(v, `limits nothing; add "ingress" or "egress", where [] allows nothing`)
	}
	p.set.Policies = append(p.set.Policies, out)
}

type selectorFields struct{ network, namespace, job gjson.Result }

func (p *parser) selector(f selectorFields) Selector {
	s := Selector{Network: p.word(f.network), Namespace: p.word(f.namespace), Job: p.word(f.job)}
	if f.job.Exists() && !f.namespace.Exists() {
		p.invalid(f.job, `needs a namespace, since authors name their own jobs; add "namespace", which may be "*"`)
	}
	if !p.warns {
		return s
	}
	const onlyStar = "; * is the only wildcard"
	known := p.networks == nil || slices.ContainsFunc(p.networks, func(name string) bool { return Matches(s.Network, name) })
	switch {
	case !alphanumericOr(s.Network, "*_.-"):
		p.warn(f.network, `can never match: a network's name, without "cni/", has only letters, digits, _, . and -`+onlyStar)
	case !known:
		p.warn(f.network, "matches none of the networks checked, which are %s; correct it", strings.Join(p.networks, ", "))
	}
	if !alphanumericOr(s.Namespace, "*-") {
		p.warn(f.namespace, "can never match: a namespace has only letters, digits and -"+onlyStar)
	}
	if strings.ContainsFunc(s.Job, func(r rune) bool { return r == ' ' || r == ';' || unicode.IsControl(r) }) {
		p.warn(f.job, "can never match: Nomad passes on no job ID with a space or a ; in it; write the job's ID")
	}
	return s
}

func alphanumericOr(s, others string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool {
		return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune(others, r)
	})
}

func (p *parser) count(v gjson.Result) {
	p.entries++
	if p.entries > maxEntries && !p.overflowed {
		p.overflowed = true
		p.invalid(v, "is one too many; a host may have %d rules, peers and ports in all", maxEntries)
	}
}

func (p *parser) rule(v gjson.Result, d policy.Direction) (rule policy.Rule) {
	var peers, ports, description gjson.Result
	p.count(v)
	p.object(v, field{[...]string{"from", "to"}[d], &peers}, field{"ports", &ports}, field{"description", &description})
	p.text(description)
	// In NetworkPolicy an empty list means everything, which is seldom what is meant.
	count := p.each(peers, func(v gjson.Result) { rule.Peers = append(rule.Peers, p.peer(v)) })
	if count == 0 && peers.IsArray() {
		p.invalid(peers, "is empty; remove the key to allow anyone, or the rule to allow nobody")
	}
	count = p.each(ports, func(v gjson.Result) { rule.Ports = append(rule.Ports, p.ports(v)...) })
	if count == 0 && ports.IsArray() {
		p.invalid(ports, "is empty; remove the key to allow every protocol, or the rule to allow none")
	}
	return rule
}

func (p *parser) peer(v gjson.Result) (peer policy.Peer) {
	var s selectorFields
	var same, cidr, except, host, outside gjson.Result
	clean := p.object(v, field{"network", &s.network}, field{"namespace", &s.namespace}, field{"job", &s.job},
		field{"sameNamespace", &same}, field{"cidr", &cidr}, field{"except", &except}, field{"host", &host}, field{"outside", &outside})
	kinds := 0
	if s.network.Exists() || s.namespace.Exists() || s.job.Exists() {
		kinds++
	}
	for _, flag := range []struct {
		value *gjson.Result
		kind  policy.PeerKind
	}{{&same, policy.SameNamespace}, {&host, policy.Host}, {&outside, policy.Outside}} {
		if !flag.value.Exists() {
			continue
		}
		kinds++
		peer.Kind = flag.kind
		if flag.value.Type != gjson.True {
			p.invalid(*flag.value, "can only be true, without quotes; remove the peer to leave it out")
		}
	}
	switch {
	case cidr.Exists():
		kinds++
		peer = p.block(cidr, except)
	case except.Exists() && clean:
		p.invalid(except, `needs a cidr; add "cidr"`)
	default:
		p.count(v)
	}
	if kinds > 1 {
		p.invalid(v, "is several peers in one; give a selector, sameNamespace, cidr, host and outside a { } each")
	}
	if peer.Kind == policy.Group {
		selector := p.selector(s)
		peer.Group = selector.group()
		p.set.groups[peer.Group] = selector
	}
	return peer
}

// notUnicast holds the addresses of multicast, broadcast and link-local IPv6.
var notUnicast = sync.OnceValue(func() *netipx.IPSet {
	return ipconv.Set([]netip.Prefix{
		netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("255.255.255.255/32"), netip.MustParsePrefix("fe80::/10"), netip.MustParsePrefix("ff00::/8"),
	})
})

func (p *parser) block(cidr, except gjson.Result) policy.Peer {
	peer := policy.Peer{Kind: policy.Block, CIDR: p.subnet(cidr)}
	p.each(except, func(v gjson.Result) {
		hole := p.subnet(v)
		if hole.IsValid() && peer.CIDR.IsValid() && !hole.Overlaps(peer.CIDR) {
			p.warn(v, "is outside %s, and so takes nothing from it; correct or remove it", peer.CIDR)
		}
		peer.Except = append(peer.Except, hole)
	})
	if !p.warns || !peer.CIDR.IsValid() {
		return peer
	}
	switch addr := peer.CIDR.Addr(); {
	case addr.IsLoopback():
		p.warn(cidr, `can never match, since a cidr does not cover the host; write {"host": true}`)
	case addr.IsUnspecified() && peer.CIDR.IsSingleIP():
		p.warn(cidr, "can never match; for every address, write %s/0", addr)
	case notUnicast().ContainsPrefix(peer.CIDR):
		p.warn(cidr, "can never match, since a limited workload has no broadcast, multicast or link-local IPv6; remove it")
	case len(peer.Addrs().Ranges()) == 0:
		p.warn(except, "covers all of %s, so the peer can never match; correct it", peer.CIDR)
	}
	return peer
}

func (p *parser) subnet(v gjson.Result) netip.Prefix {
	prefix, err := netip.ParsePrefix(v.Str)
	switch {
	case err != nil:
		p.invalid(v, "is not a subnet; write an address and a prefix length, such as 192.0.2.0/24, or 192.0.2.7/32 for one host")
	case prefix.Addr().Is4In6():
		p.invalid(v, "is IPv4 written as IPv6; write the IPv4 subnet")
	case prefix != prefix.Masked():
		p.invalid(v, "has host bits set; write %s", prefix.Masked())
	default:
		return prefix
	}
	return netip.Prefix{}
}

func (p *parser) ports(v gjson.Result) []policy.Port {
	p.count(v)
	span, protocol, named := strings.Cut(v.String(), "/")
	low, high, ranged := strings.Cut(span, "-")
	if !ranged {
		high = low
	}
	first, last := portNumber(low), portNumber(high)
	if first == 0 || last < first {
		p.invalid(v, `is not a port; write one from 1 to 65535, as in "53", "443/tcp" or "8000-8100/udp"`)
		return nil
	}
	if !named {
		return []policy.Port{{Protocol: policy.TCP, First: first, Last: last}, {Protocol: policy.UDP, First: first, Last: last}}
	}
	for _, known := range []policy.Protocol{policy.TCP, policy.UDP, policy.SCTP} {
		if strings.EqualFold(protocol, known.String()) {
			return []policy.Port{{Protocol: known, First: first, Last: last}}
		}
	}
	p.invalid(v, "has an unknown protocol; use tcp, udp or sctp")
	return nil
}

// portNumber returns 0 for text that is no port.
func portNumber(text string) uint16 {
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil {
		return 0
	}
	return uint16(n)
}
