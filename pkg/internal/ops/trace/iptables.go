package trace

import (
	"cmp"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// The tables and built-in chains of iptables.
var (
	priorities = map[string]int32{"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}
	builtins   = map[string]Hook{"PREROUTING": Prerouting, "INPUT": Input, "FORWARD": Forward, "OUTPUT": Output, "POSTROUTING": Postrouting}
)

// listing is a table as iptables -S prints it.
type listing struct {
	table    Table
	policies map[string]string
	chains   map[string][]rule
}

func (t *Tracer) addLegacy(reader ruleset.Reader) {
	for _, f := range iptables.Flavours() {
		if !f.Legacy {
			continue
		}
		for _, name := range iptables.LegacyTables(f.IPv6) {
			l, err := list(iptables.Open(reader, f, name))
			if err != nil {
				t.Unread = append(t.Unread, err)
				continue
			}
			t.bases = append(t.bases, l.bases()...)
		}
	}
}

func list(t *iptables.Table) (*listing, error) {
	listed, err := t.List()
	if err != nil {
		return nil, err
	}
	return newListing(Table{ruleset.Table{Family: t.Family(), Name: t.Name}, listed.Program, t.Legacy, false}, listed), nil
}

func newListing(table Table, listed *iptables.Listing) *listing {
	l := &listing{table, listed.Policies, map[string][]rule{}}
	for chain, rules := range listed.Chains {
		for i, r := range rules {
			_, toChain := listed.Chains[r.Target]
			l.chains[chain] = append(l.chains[chain], compile(Place{Chain: chain, Number: i + 1, Words: r.Words, Comment: r.Value("--comment")}, r, toChain))
		}
	}
	return l
}

// bases returns the built-in chains, on the hooks where legacy iptables has them.
func (l *listing) bases() []base {
	var bases []base
	for chain, hook := range builtins {
		if policy, name := l.policies[chain], l.table.Name; policy != "" {
			bases = append(bases, base{l.table, chain, hook, priorities[name], name == "nat", policy == "DROP", l.rules})
		}
	}
	return bases
}

func (l *listing) rules(chain string) []rule { return l.chains[chain] }

func compile(place Place, r iptables.Rule, toChain bool) rule {
	target := r.Target
	act := action{targetVerb(target), r.Value("--to-destination", "--to-source", "--to-ports")}
	if target == "MASQUERADE" {
		act.target = "" // its option names ports alone
	}
	switch {
	case toChain && r.Goto:
		act = action{goTo, target}
	case toChain:
		act = action{jump, target}
	case target == "CT" && r.Value("--zone", "--zone-orig", "--zone-reply") != "":
		act.verb = unknown
	}
	return rule{place, func(p *Packet) (truth, action) {
		matched, module := yes, ""
		for _, o := range r.Matches {
			if o.Name == "-m" {
				module = o.Value
			}
			matched = min(matched, matches(module, o, p).negatedIf(o.Negated))
			if matched == no {
				return no, act
			}
		}
		if target == "NOTRACK" || target == "CT" && slices.Contains(place.Words, "--notrack") {
			return matched, p.untrack()
		}
		if target == "MARK" || target == "CONNMARK" {
			setMark(p, r, matched)
		}
		return matched, act
	}}
}

// setMark does what a MARK or a CONNMARK does.
func setMark(p *Packet, r iptables.Rule, matched truth) {
	mask := func(option string) uint32 {
		value, _ := maskedMark(cmp.Or(r.Value(option), allBits))
		return value
	}
	set := func(m *mark, from mark, cleared uint32) {
		unknown := from.unsure || m.unsure && cleared != math.MaxUint32
		*m = mark{m.value&^cleared ^ from.value, unknown || matched != yes}
	}
	value, cleared := maskedMark(r.Value("--set-xmark"))
	switch {
	case r.Target == "MARK":
		set(&p.mark, mark{value: value}, cleared)
	case slices.Contains(r.Words, "--restore-mark"):
		set(&p.mark, mark{p.flow.mark.value & mask("--ctmask"), p.flow.mark.unsure}, mask("--nfmask"))
	case slices.Contains(r.Words, "--save-mark"):
		set(&p.flow.mark, mark{p.mark.value & mask("--nfmask"), p.mark.unsure}, mask("--ctmask"))
	default:
		set(&p.flow.mark, mark{value: value}, cleared)
	}
}

// targetVerb says what a target that is no chain does.
func targetVerb(target string) verb {
	switch target {
	case "ACCEPT":
		return accept
	case "", "LOG", "NFLOG", "ULOG", "TRACE", "AUDIT", "TEE", "SET", "RATEEST", "IDLETIMER", "LED", "MARK", "CONNMARK", "SECMARK", "CONNSECMARK",
		"CT", "NOTRACK", "FLOWOFFLOAD", "TCPMSS", "TCPOPTSTRIP", "CHECKSUM", "CLASSIFY", "DSCP", "TOS", "ECN", "TTL", "HL":
		return carryOn
	case "SNAT", "MASQUERADE":
		return snat
	case "DROP", "REJECT":
		return drop
	case "DNAT", "REDIRECT", "NETMAP":
		return dnat
	case "RETURN":
		return leave
	default:
		return unknown
	}
}

func matches(module string, o iptables.Option, p *Packet) truth {
	value := o.Value
	origin, aim := p.original()
	src, dst := cmp.Or(p.shownSrc, p.Src), cmp.Or(p.shownDst, p.Dst)
	if p.flow.missed && (module == "conntrack" || module == "state" || module == "connmark") {
		return unsure
	}
	switch o.Name {
	case "-m": // the module's own options decide, if it has any
		return max(unsure, truthOf(value != "socket"))
	case "--comment", "--limit", "--limit-burst", "--nfacct-name":
		return yes
	case "--validmark", "--loose", "--accept-local": // rpfilter's, which the packet passes
		return yes
	case "--invert", "-f", "--rt-type":
		return no
	case "--physdev-is-bridged", "--physdev-is-out":
		return truthOf(p.Bridged)
	case "--pkt-type":
		return truthOf(value == "unicast" && !p.multicast() || value == "multicast" && p.multicast())
	case "--tcp-flags":
		return flagsMatch(value, p)
	case "-i":
		return linkMatches(value, p.In.Name)
	case "-o":
		return linkMatches(value, p.Out.Name)
	case "-p":
		return truthOf(value == p.Protocol.String() || value == strconv.Itoa(int(p.Protocol)) || p.Discovery != 0 && (value == "ipv6-icmp" || value == "icmpv6"))
	case "--icmpv6-type":
		return truthOf(strings.TrimSuffix(value, "/0") == strconv.Itoa(int(p.Discovery)))
	case "--hl-eq":
		if p.Discovery != 0 {
			return truthOf(value == strconv.Itoa(int(p.hops())))
		}
	case "-s":
		return within(value, src.Addr())
	case "-d":
		return within(value, dst.Addr())
	case "--ctorigsrc":
		return within(value, origin.Addr())
	case "--ctorigdst":
		return within(value, aim.Addr())
	case "--sport", "--sports":
		return amongPorts(value, src.Port())
	case "--dport", "--dports":
		return amongPorts(value, dst.Port())
	case "--ctorigdstport":
		return amongPorts(value, aim.Port())
	case "--ctdir":
		return truthOf(p.Reply == (value == "REPLY"))
	case "--ctstate", "--state":
		return truthOf(slices.ContainsFunc(strings.Split(value, ","), func(state string) bool {
			if p.beforeTracking {
				return state == "INVALID"
			}
			if p.Discovery != 0 {
				return state == "UNTRACKED"
			}
			return state == "NEW" && !p.Established || state == "ESTABLISHED" && p.Established || state == "DNAT" && p.Published.IsValid() ||
				state == "SNAT" && p.Masquerade.IsValid()
		}))
	case "--src-type":
		return typeMatches(value, p.FromHost)
	case "--dst-type":
		if p.multicast() {
			return truthOf(strings.Contains(value, "MULTICAST"))
		}
		return typeMatches(value, p.ToHost)
	case "--mark":
		have := p.mark
		if module == "connmark" {
			have = p.flow.mark
		}
		if want, mask := maskedMark(value); !have.unsure {
			return truthOf(have.value&mask == want)
		}
	}
	return unsure
}

// flagsMatch judges a pair of lists, as in "FIN,SYN,RST,ACK SYN".
func flagsMatch(lists string, p *Packet) truth {
	examined, wanted, paired := strings.Cut(lists, " ")
	if !paired {
		return unsure
	}
	set := "SYN"
	if p.Established {
		set = "ACK"
	}
	if !strings.Contains(examined, set) {
		set = "NONE"
	}
	return truthOf(wanted == set)
}

func linkMatches(pattern, name string) truth {
	prefix, wild := strings.CutSuffix(pattern, "+")
	return truthOf(pattern == name || wild && strings.HasPrefix(name, prefix))
}

func within(text string, addr netip.Addr) truth {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		return truthOf(prefix.Contains(addr))
	}
	if single, err := netip.ParseAddr(text); err == nil {
		return truthOf(single == addr)
	}
	return unsure
}

func amongPorts(list string, port uint16) truth {
	for item := range strings.SplitSeq(list, ",") {
		ends := strings.Split(item, ":")
		low, lowErr := strconv.Atoi(ends[0])
		high, highErr := strconv.Atoi(ends[len(ends)-1])
		if lowErr != nil || highErr != nil {
			return unsure
		}
		if low <= int(port) && int(port) <= high {
			return yes
		}
	}
	return no
}

func typeMatches(types string, local bool) truth {
	if local {
		return truthOf(strings.Contains(types, "LOCAL"))
	}
	return truthOf(strings.Contains(types, "UNICAST"))
}

const allBits = "0xffffffff"

func maskedMark(text string) (value, mask uint32) {
	before, after, _ := strings.Cut(text, "/")
	v, _ := strconv.ParseUint(before, 0, 32)
	m, _ := strconv.ParseUint(cmp.Or(after, allBits), 0, 32)
	return uint32(v), uint32(m)
}
