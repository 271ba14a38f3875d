package trace

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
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

func (t *Tracer) addLegacy() {
	for _, family := range []uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		for _, name := range firewall.LegacyTables(family == unix.NFPROTO_IPV6) {
			l, err := list(ruleset.Table{Family: family, Name: name}, true)
			if err != nil {
				t.Unread = append(t.Unread, err)
				continue
			}
			for chain, hook := range builtins {
				if policy := l.policies[chain]; policy != "" {
					t.bases = append(t.bases, base{l.table, chain, hook, priorities[name], name == "nat", policy == "DROP", l.rules})
				}
			}
		}
	}
}

func list(table ruleset.Table, legacy bool) (*listing, error) {
	text, program, err := firewall.Dump(table.Family == unix.NFPROTO_IPV6, legacy, table.Name)
	if err != nil {
		return nil, err
	}
	l := &listing{Table{table, program, legacy}, map[string]string{}, map[string][]rule{}}
	for line := range strings.SplitSeq(text, "\n") {
		switch words := firewall.SplitWords(line); {
		case len(words) == 3 && words[0] == "-P":
			l.policies[words[1]] = words[2]
		case len(words) == 2 && words[0] == "-N":
			l.chains[words[1]] = nil
		case len(words) >= 2 && words[0] == "-A":
			l.chains[words[1]] = append(l.chains[words[1]], l.parse(Place{Chain: words[1], Number: len(l.chains[words[1]]) + 1, Words: words[2:]}))
		}
	}
	return l, nil
}

func (l *listing) rules(chain string) []rule { return l.chains[chain] }

// option is a flag with its values.
type option struct {
	name    string
	values  []string
	negated bool
}

func (o option) value() string { return strings.Join(o.values, " ") }

func options(words []string) []option {
	var all []option
	negated := false
	for _, word := range words {
		last := len(all) - 1
		switch {
		case last >= 0 && all[last].values == nil && (all[last].name == "--comment" || strings.HasSuffix(all[last].name, "-prefix")):
			all[last].values = []string{word} // free text, which may look like a flag
		case word == "!":
			negated = true
		case strings.HasPrefix(word, "-"):
			all, negated = append(all, option{name: word, negated: negated}), false
		case last >= 0:
			all[last].values = append(all[last].values, word)
		}
	}
	return all
}

func (l *listing) parse(place Place) rule {
	all := options(place.Words)
	at := slices.IndexFunc(all, func(o option) bool { return o.name == "-j" || o.name == "-g" })
	if at < 0 {
		return rule{place, func(*Packet) (truth, action) { return no, action{} }}
	}
	matches, target := all[:at], all[at].value()
	setting := func(names ...string) string {
		if i := slices.IndexFunc(all, func(o option) bool { return slices.Contains(names, o.name) }); i >= 0 {
			return all[i].value()
		}
		return ""
	}
	place.Comment = setting("--comment")
	act := action{targetVerb(target), setting("--to-destination", "--to-ports")}
	if _, isChain := l.chains[target]; isChain {
		if act = (action{jump, target}); all[at].name == "-g" {
			act.verb = goTo
		}
	}
	return rule{place, func(p *Packet) (truth, action) {
		matched := yes
		for _, o := range matches {
			if matched = min(matched, o.matches(p).negatedIf(o.negated)); matched == no {
				return no, act
			}
		}
		switch {
		case p.needsTracking && (target == "NOTRACK" || target == "CT" && slices.Contains(place.Words, "--notrack")):
			return matched, action{verb: untrack}
		case target == "MARK" && matched == yes:
			value, mask := maskedMark(setting("--set-xmark"))
			p.mark = p.mark&^mask ^ value
		case target == "MARK", target == "CONNMARK" && slices.Contains(place.Words, "--restore-mark"):
			p.markUnsure = true
		}
		return matched, act
	}}
}

// targetVerb says what a target that is no chain does. A queue's reader is taken to accept.
func targetVerb(target string) verb {
	switch target {
	case "ACCEPT", "QUEUE", "NFQUEUE":
		return accept
	case "DROP", "REJECT":
		return drop
	case "DNAT", "REDIRECT":
		return dnat
	case "RETURN":
		return leave
	default:
		return carryOn
	}
}

func (o option) matches(p *Packet) truth {
	value := o.value()
	origin, aim := p.original()
	switch o.name {
	case "-m": // the module's own options decide, if it has any
		return max(unsure, truthOf(value != "socket"))
	case "--comment", "--limit", "--limit-burst":
		return yes
	case "--validmark", "--loose", "--accept-local": // rpfilter's, which the packet passes
		return yes
	case "--invert", "-f", "--physdev-is-bridged", "--physdev-is-out":
		return no
	case "-i":
		return linkMatches(value, p.In.Name)
	case "-o":
		return linkMatches(value, p.Out.Name)
	case "-p":
		return truthOf(value == p.Protocol.String() || value == strconv.Itoa(int(p.Protocol)))
	case "-s":
		return within(value, p.Src.Addr())
	case "-d":
		return within(value, p.Dst.Addr())
	case "--ctorigsrc":
		return within(value, origin.Addr())
	case "--ctorigdst":
		return within(value, aim.Addr())
	case "--sport", "--sports":
		return amongPorts(value, p.Src.Port())
	case "--dport", "--dports":
		return amongPorts(value, p.Dst.Port())
	case "--ctorigdstport":
		return amongPorts(value, aim.Port())
	case "--ctdir":
		return truthOf(p.Reply == (value == "REPLY"))
	case "--ctstate", "--state":
		return truthOf(slices.ContainsFunc(strings.Split(value, ","), func(state string) bool {
			return state == "NEW" && !p.Established || state == "ESTABLISHED" && p.Established || state == "DNAT" && p.Published.IsValid()
		}))
	case "--src-type":
		return typeMatches(value, p.FromHost)
	case "--dst-type":
		return typeMatches(value, p.ToHost)
	case "--mark":
		if want, mask := maskedMark(value); !p.markUnsure {
			return truthOf(p.mark&mask == want)
		}
	}
	return unsure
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

func maskedMark(text string) (value, mask uint32) {
	before, after, masked := strings.Cut(text, "/")
	v, _ := strconv.ParseUint(before, 0, 32)
	m, _ := strconv.ParseUint(after, 0, 32)
	if !masked {
		m = 1<<32 - 1
	}
	return uint32(v), uint32(m)
}
