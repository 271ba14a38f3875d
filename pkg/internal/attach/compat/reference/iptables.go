package reference

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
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

func chainName(prefix, network string, key kernel.Key) string {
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

// chainsIn returns the chains of t that hold containers' rules of e. It starts no process.
func (e entry) chainsIn(t *iptables.Table) ([]string, error) {
	if t.Legacy { // which is listed whole, so any one chain stands for all
		if found, err := t.Mentions("\x00" + cmp.Or(e.comment, e.chain)); !found {
			return nil, err
		}
		return []string{e.chain}, nil
	}
	chain, err := t.Chain(e.chain)
	var names []string
	for _, r := range chain.Rules {
		if e.has(r.Target, r.Comment) {
			names = append(names, e.chain)
			if r.Jumps {
				names = append(names, r.Target)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// findIn starts iptables only if the table shows a container's rules.
func findIn(t *iptables.Table, parts config.Parts) ([]Group, error) {
	var present []entry
	var chains []string
	for _, e := range entries() {
		if e.table != t.Name || !parts.Has(e.part) {
			continue
		}
		names, err := e.chainsIn(t)
		if err != nil {
			return nil, err
		}
		if len(names) > 0 {
			present, chains = append(present, e), append(chains, names...)
		}
	}
	if len(present) == 0 {
		return nil, nil
	}
	if t.Program() == "" {
		return nil, fmt.Errorf("table %s has rules of the reference plugins, and the iptables that wrote them is not installed", t.Name)
	}
	listing, err := t.ListChains(chains...)
	if err != nil {
		return nil, err
	}
	var found []Group
	for _, e := range present {
		found = append(found, e.find(t, listing.Chains)...)
	}
	return found, nil
}

// onlyAddress returns the one address that an option matches, if it is only one.
func onlyAddress(r iptables.Rule, option string) netip.Addr {
	if prefix, err := netip.ParsePrefix(r.Value(option)); err == nil && prefix.IsSingleIP() {
		return prefix.Addr()
	}
	return netip.Addr{}
}

// find returns the containers' rules at e, among the chains of t.
func (e entry) find(t *iptables.Table, chains map[string][]iptables.Rule) []Group {
	var found []Group
	for _, r := range chains[e.chain] {
		target, comment := r.Target, r.Value("--comment")
		if !e.has(target, comment) {
			continue
		}
		g := Group{Part: e.part, Addr: onlyAddress(r, "-s"), removal: removal{iptables: t, commands: []string{"-D " + r.Text}}}
		if e.part == config.PartFirewall {
			if !g.Addr.IsValid() {
				g.Addr = onlyAddress(r, "-d")
			}
			found = append(found, g)
			continue
		}
		// A chain can go only after every jump to it.
		if at := slices.IndexFunc(found, func(f Group) bool { return f.label == target }); at >= 0 {
			found[at].removal.commands = append(g.removal.commands, found[at].removal.commands...)
			continue
		}
		g.label, g.removal.commands = target, append(g.removal.commands, "-F "+target, "-X "+target)
		if quoted := strings.Split(comment, `"`); len(quoted) == 5 { // a long comment is cut short
			g.Network, g.ContainerID = quoted[1], quoted[3]
		}
		for _, inner := range chains[target] {
			if port, to, ok := dnat(inner); ok {
				g.Addr, g.Ports = to, append(g.Ports, port)
			}
		}
		found = append(found, g)
	}
	return found
}

func dnat(r iptables.Rule) (config.Port, netip.Addr, bool) {
	to, toErr := netip.ParseAddrPort(r.Value("--to-destination"))
	hostPort, portErr := strconv.ParseUint(r.Value("--dport"), 10, 16)
	port := config.Port{HostIP: onlyAddress(r, "-d"), HostPort: uint16(hostPort), ContainerPort: to.Port()}
	for _, p := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
		if r.Value("-p") == p.String() {
			port.Protocol = p
		}
	}
	return port, to.Addr(), errors.Join(toErr, portErr) == nil && port.Protocol != 0
}
