package files

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unicode"

	"github.com/tidwall/gjson"
	"go4.org/netipx"

	"github.com/gangway-cni/gangway/pkg/internal/config"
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
	var p parser
	if faults := p.files(sources); len(faults) > 0 {
		return nil, faults[0]
	}
	return p.set, nil
}

// Inspect returns every fault and warning. If networks is not nil, a selector
// that fits none of those names draws a warning.
func Inspect(sources []Source, networks []string) []Fault {
	p := parser{warns: true, networks: networks}
	return p.files(sources)
}

type parser struct {
	config.Walker
	path string
	// warns says that warnings are wanted.
	warns    bool
	networks []string
	set      *Set
	// named holds the file of each policy's name.
	named   map[string]string
	entries int
}

func (p *parser) files(sources []Source) (faults []Fault) {
	p.set, p.named = &Set{groups: map[string]Selector{}}, map[string]string{}
	for _, source := range sources {
		p.Walker, p.path = config.Walker{Limit: maxFaults}, source.Path
		if p.Root = p.decode(source.Data); p.Root.Exists() {
			p.file()
		}
		faults = append(faults, p.placed(source)...)
	}
	return faults
}

func (p *parser) file() {
	var policies gjson.Result
	if p.object(p.Root, field{"policies", &policies}) && !policies.Exists() {
		p.at(p.Root.Index, `policies is missing; write {"policies": [...]}`)
	}
	p.Each(policies, p.policy)
}

func (p *parser) policy(v gjson.Result) {
	var name, description, audit, selector gjson.Result
	var rules [2]gjson.Result
	clean := p.object(v, field{"name", &name}, field{"description", &description}, field{"audit", &audit}, field{"select", &selector},
		field{"ingress", &rules[policy.Ingress]}, field{"egress", &rules[policy.Egress]})
	p.Text(description)
	out := Policy{Policy: policy.Policy{Name: p.word(name)}, File: p.path}
	if file, taken := p.named[out.Name]; taken && IsVariable(p.path) && !IsVariable(file) {
		out.Name += " (cluster)" // the Variable's author cannot know every client's files
	}
	if file, taken := p.named[out.Name]; taken && out.Name != "" {
		p.Invalid(name, "is also the name of a policy in %s; rename one", file)
	}
	if strings.ContainsFunc(out.Name, unicode.IsControl) {
		p.Invalid(name, "has a control character; remove it")
	}
	p.named[out.Name] = p.path
	if selector.Exists() {
		var s selectorFields
		p.object(selector, field{"network", &s.network}, field{"namespace", &s.namespace}, field{"job", &s.job}, field{"group", &s.group})
		out.Select = p.selector(s)
	}
	for _, d := range policy.Directions {
		out.Limits[d] = rules[d].Exists()
		p.Each(rules[d], func(v gjson.Result) { out.Rules[d] = append(out.Rules[d], p.rule(v, d)) })
	}
	switch {
	case len(p.set.Policies) >= maxPolicies:
		p.Stopped = true
		p.Invalid(v, "is one policy too many; a host may have %d", maxPolicies)
	case !clean: // a key that seems to be missing is probably the misspelt one
	case !name.Exists():
		p.Invalid(v, `has no name; add "name"`)
	case !selector.Exists():
		p.Invalid(v, `has no select; add it, or "select": {} for every workload`)
	case out.Limits == [2]bool{}:
		p.warn(v, `limits nothing; add "ingress" or "egress", where [] allows nothing`)
	}
	if audit.Exists() && !audit.IsBool() {
		p.Invalid(audit, "can only be true or false, without quotes")
	}
	if audit.Type == gjson.True {
		out.Limits, out.Audits = [2]bool{}, out.Limits
	}
	p.set.Policies = append(p.set.Policies, out)
}

type selectorFields struct{ network, namespace, job, group gjson.Result }

func (p *parser) selector(f selectorFields) Selector {
	s := Selector{Network: p.word(f.network), Namespace: p.word(f.namespace), Job: p.word(f.job), Group: p.word(f.group)}
	if f.job.Exists() && !f.namespace.Exists() {
		p.Invalid(f.job, `needs a namespace, since authors name their own jobs; add "namespace", which may be "*"`)
	}
	if f.group.Exists() && !f.job.Exists() {
		p.Invalid(f.group, `needs a job, since each job names its own groups; add "job", which may be "*"`)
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
	if strings.Contains(s.Group, ";") {
		p.warn(f.group, "can never match: Nomad passes on no group's name with a ; in it; rename the group")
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
	if p.entries > maxEntries && !p.Stopped {
		p.Stopped = true
		p.Invalid(v, "is one too many; a host may have %d rules, peers and ports in all", maxEntries)
	}
}

func (p *parser) rule(v gjson.Result, d policy.Direction) (rule policy.Rule) {
	var peers, ports, description gjson.Result
	p.count(v)
	p.object(v, field{[...]string{"from", "to"}[d], &peers}, field{"ports", &ports}, field{"description", &description})
	p.Text(description)
	// In NetworkPolicy an empty list means everything, which is seldom what is meant.
	p.Each(peers, func(v gjson.Result) { rule.Peers = append(rule.Peers, p.peer(v)) })
	if isEmptyList(peers) {
		p.Invalid(peers, "is empty; remove the key to allow anyone, or the rule to allow nobody")
	}
	p.Each(ports, func(v gjson.Result) { rule.Ports = append(rule.Ports, p.ports(v)...) })
	if isEmptyList(ports) {
		p.Invalid(ports, "is empty; remove the key to allow every protocol, or the rule to allow none")
	}
	return rule
}

func isEmptyList(v gjson.Result) bool { return v.IsArray() && !v.Get("0").Exists() }

func (p *parser) peer(v gjson.Result) (peer policy.Peer) {
	var s selectorFields
	var same, cidr, except, host, outside gjson.Result
	clean := p.object(v, field{"network", &s.network}, field{"namespace", &s.namespace}, field{"job", &s.job}, field{"group", &s.group},
		field{"sameNamespace", &same}, field{"cidr", &cidr}, field{"except", &except}, field{"host", &host}, field{"outside", &outside})
	kinds := 0
	if s.network.Exists() || s.namespace.Exists() || s.job.Exists() || s.group.Exists() {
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
			p.Invalid(*flag.value, "can only be true, without quotes; remove the peer to leave it out")
		}
	}
	switch {
	case cidr.Exists():
		kinds++
		peer = p.block(cidr, except)
	case except.Exists() && clean:
		p.Invalid(except, `needs a cidr; add "cidr"`)
	default:
		p.count(v)
	}
	if kinds > 1 {
		p.Invalid(v, "is several peers in one; give a selector, sameNamespace, cidr, host and outside a { } each")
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
	p.Each(except, func(v gjson.Result) {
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
	if _, err := netip.ParsePrefix(v.Str); err != nil {
		p.Invalid(v, "is not a subnet; write an address and a prefix length, such as 192.0.2.0/24, or 192.0.2.7/32 for one host")
		return netip.Prefix{}
	}
	return p.Subnet(v)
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
		p.Invalid(v, `is not a port; write one from 1 to 65535, as in "53", "443/tcp" or "8000-8100/udp"`)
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
	p.Invalid(v, "has an unknown protocol; use tcp, udp or sctp")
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
