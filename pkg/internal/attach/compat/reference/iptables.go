package reference

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// On iptables, a container has these rules in each family:
//
//	nat     POSTROUTING        -s ADDR --comment 'name: "NET" id: "ID"' -j CNI-<hash>
//	nat     CNI-HOSTPORT-DNAT  --dports PORTS --comment 'dnat name: "NET" id: "ID"' -j CNI-DN-<hash>
//	nat     CNI-DN-<hash>      [-d HOST] -p PROTO --dport PORT -j DNAT --to-destination ADDR:PORT
//	filter  CNI-FORWARD        -s ADDR -j ACCEPT, and -d ADDR ... -j ACCEPT
const (
	masqueradePrefix = "CNI-"
	portsPrefix      = "CNI-DN-"
	chainNameLength  = 28
)

func chainName(prefix, network string, key state.Key) string {
	return prefix + digest(network+key.ContainerID, chainNameLength-len(prefix))
}

// An entry is a shared chain in which each container has rules of its own.
type entry struct {
	part         config.Parts
	table, chain string
	// target and comment are how those rules' own begin.
	target, comment string
}

func entries() []entry {
	return []entry{
		{config.PartLink, "nat", "POSTROUTING", masqueradePrefix, `name: "`},
		{config.PartPorts, "nat", "CNI-HOSTPORT-DNAT", portsPrefix, `dnat name: "`},
		{config.PartFirewall, "filter", "CNI-FORWARD", "ACCEPT", ""},
	}
}

func (e entry) has(target, comment string) bool {
	return strings.HasPrefix(target, e.target) && strings.HasPrefix(comment, e.comment) && (comment == "") == (e.comment == "")
}

// IsolationChain returns the chain in which the reference firewall keeps bridges
// apart for its ingressPolicy, or "" if the host has none.
func IsolationChain(reader ruleset.Reader) (string, error) {
	const name = "CNI-ISOLATION-STAGE-1"
	for _, ipv6 := range []bool{false, true} {
		filters, err := firewall.Filters(reader, ipv6)
		if err != nil {
			return "", err
		}
		for _, f := range slices.DeleteFunc(filters, func(f *firewall.Filter) bool { return f.Program == "" }) {
			if chain, err := f.Chain(name); err != nil {
				return "", err
			} else if chain.Exists {
				return name, nil
			}
		}
	}
	return "", nil
}

// iptablesTable is one table of one family, in one flavour of iptables.
type iptablesTable struct {
	name         string
	ipv6, legacy bool
}

func iptablesTables() []*iptablesTable {
	var tables []*iptablesTable
	for _, ipv6 := range []bool{false, true} {
		loaded := firewall.LegacyTables(ipv6)
		for _, name := range []string{"nat", "filter"} {
			tables = append(tables, &iptablesTable{name: name, ipv6: ipv6})
			if slices.Contains(loaded, name) {
				tables = append(tables, &iptablesTable{name: name, ipv6: ipv6, legacy: true})
			}
		}
	}
	return tables
}

// mayHave tells without a process whether a container has rules at e.
func (t *iptablesTable) mayHave(reader ruleset.Reader, e entry) (bool, error) {
	if t.legacy {
		image, err := legacyImage(t.name, t.ipv6)
		return err != nil || bytes.Contains(image, []byte(e.comment)) && bytes.Contains(image, []byte(masqueradePrefix)), nil
	}
	table := ruleset.Table{Family: unix.NFPROTO_IPV4, Name: t.name}
	if t.ipv6 {
		table.Family = unix.NFPROTO_IPV6
	}
	rules, err := reader.Rules(table, e.chain)
	return slices.ContainsFunc(rules, func(r ruleset.Rule) bool { return e.has(r.Target, r.Comment) }), err
}

// find leaves the reading to iptables, since each of its releases has its own
// way to store a match.
func (t *iptablesTable) find(reader ruleset.Reader, parts config.Parts) ([]Leftover, error) {
	var present []entry
	for _, e := range entries() {
		if e.table != t.name || !parts.Has(e.part) {
			continue
		}
		if has, err := t.mayHave(reader, e); err != nil {
			return nil, err
		} else if has {
			present = append(present, e)
		}
	}
	if len(present) == 0 {
		return nil, nil
	}
	if firewall.Program(t.ipv6, t.legacy) == "" {
		return nil, fmt.Errorf("table %s has rules of the reference plugins, and the iptables that wrote them is not installed", t.name)
	}
	listing, _, err := firewall.Dump(t.ipv6, t.legacy, t.name)
	if err != nil {
		return nil, err
	}
	chains := parseListing(listing)
	var found []Leftover
	for _, e := range present {
		found = append(found, t.leftovers(e, chains)...)
	}
	return found, nil
}

// A listed rule is a line of iptables -S, less the -A.
type listed struct {
	text  string
	words []string
}

// option returns the value that follows name, or "".
func (r listed) option(name string) string {
	if at := slices.Index(r.words, name); at >= 0 && at+1 < len(r.words) {
		return r.words[at+1]
	}
	return ""
}

// host returns the one address that an option matches, if it is only one.
func (r listed) host(name string) netip.Addr {
	if prefix, err := netip.ParsePrefix(r.option(name)); err == nil && prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return netip.Addr{}
}

func parseListing(listing string) map[string][]listed {
	chains := map[string][]listed{}
	for line := range strings.SplitSeq(listing, "\n") {
		if text, ok := strings.CutPrefix(line, "-A "); ok && strings.Contains(text, masqueradePrefix) {
			words := firewall.SplitWords(text)
			chains[words[0]] = append(chains[words[0]], listed{text, words})
		}
	}
	return chains
}

func (t *iptablesTable) leftovers(e entry, chains map[string][]listed) []Leftover {
	var found []Leftover
	for _, r := range chains[e.chain] {
		target, comment := r.option("-j"), r.option("--comment")
		if !e.has(target, comment) {
			continue
		}
		l := Leftover{Part: e.part, Addr: r.host("-s"), removal: removal{iptables: t, commands: []string{"-D " + r.text}}}
		if e.part == config.PartFirewall {
			if !l.Addr.IsValid() {
				l.Addr = r.host("-d")
			}
			found = append(found, l)
			continue
		}
		// A chain can go only after every jump to it.
		if at := slices.IndexFunc(found, func(f Leftover) bool { return f.label == target }); at >= 0 {
			found[at].removal.commands = append(l.removal.commands, found[at].removal.commands...)
			continue
		}
		l.label, l.removal.commands = target, append(l.removal.commands, "-F "+target, "-X "+target)
		if quoted := strings.Split(comment, `"`); len(quoted) == 5 { // a long comment is cut short
			l.Network, l.ContainerID = quoted[1], quoted[3]
		}
		for _, inner := range chains[target] {
			if port, to, ok := inner.dnat(); ok {
				l.Addr, l.Ports = to, append(l.Ports, port)
			}
		}
		found = append(found, l)
	}
	return found
}

func (r listed) dnat() (config.Port, netip.Addr, bool) {
	to, toErr := netip.ParseAddrPort(r.option("--to-destination"))
	hostPort, portErr := strconv.ParseUint(r.option("--dport"), 10, 16)
	port := config.Port{HostIP: r.host("-d"), HostPort: uint16(hostPort), ContainerPort: to.Port()}
	for _, p := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
		if r.option("-p") == p.String() {
			port.Protocol = p
		}
	}
	return port, to.Addr(), errors.Join(toErr, portErr) == nil && port.Protocol != 0
}

// apply runs commands as one transaction. Each deletion by a process of its own
// would wait many milliseconds for the kernel.
func (t *iptablesTable) apply(commands []string) error {
	return firewall.Restore(t.ipv6, t.legacy, t.name, commands)
}
