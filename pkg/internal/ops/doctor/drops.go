package doctor

import (
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

const adminCheck = "admin-chain"

// obstacle is one rule or policy, with the flows that it stops.
type obstacle struct {
	trace.Verdict
	// cut holds the flows of which nothing gets through, and narrowed the others. A flow may recur.
	cut, narrowed []flow
	passages      []passage
}

// drops finds the rules of other programs that stop flows.
func (e *exam) drops(n *kernel.Network, flows []flow) []Finding {
	var obstacles []*obstacle
	for _, f := range flows {
		getsThrough := func(t *trip) bool { return !stops(ownedBy(false, slices.Concat(t.forth.drops, t.back.drops))) }
		cut := !f.guessed && !slices.ContainsFunc(f.samples, getsThrough)
		meet := func(l *leg, way passage, cuts bool) {
			for _, v := range ownedBy(false, l.drops) {
				at := slices.IndexFunc(obstacles, func(o *obstacle) bool { return samePlace(o.Verdict, v) })
				if at < 0 {
					at, obstacles = len(obstacles), append(obstacles, &obstacle{Verdict: v})
				}
				o := obstacles[at]
				if !slices.ContainsFunc(o.passages, func(p passage) bool { return p.nft == way.nft }) {
					o.passages = append(o.passages, way)
				}
				if o.Unsure = o.Unsure && v.Unsure; cuts && !v.Unsure {
					o.cut = append(o.cut, f)
				} else {
					o.narrowed = append(o.narrowed, f)
				}
			}
		}
		for i, t := range slices.Concat(f.samples, f.extras) {
			meet(&t.forth, f.forth, cut && i < len(f.samples))
			meet(&t.back, f.back, cut && i < len(f.samples))
		}
	}
	var found []Finding
	for _, o := range obstacles {
		found = append(found, e.explain(n, o))
	}
	return found
}

func samePlace(a, b trace.Verdict) bool {
	return a.Table == b.Table && a.Path[0].Chain == b.Path[0].Chain && a.Place().Chain == b.Place().Chain && a.Place().Number == b.Place().Number
}

func (e *exam) explain(n *kernel.Network, o *obstacle) Finding {
	f := Finding{Check: "nftables-drop", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("%s drops %s", locate(o.Verdict), trafficOf(n))}
	switch {
	case len(o.cut) > 0:
		f.Effect = "blocks " + describe(o.cut)
	case o.Unsure:
		f.Message = fmt.Sprintf("%s may drop %s", locate(o.Verdict), trafficOf(n))
		f.Severity, f.Unjudged, f.Effect = Note, true, "may block "+describe(o.narrowed)+"; that turns on a match which doctor cannot judge"
	case !slices.ContainsFunc(o.narrowed, func(f flow) bool { return !f.guessed }):
		f.Severity, f.Effect = Note, "blocks "+describe(o.narrowed)
	default:
		f.Severity, f.Effect = Note, "blocks some peers or ports, and not others, for "+describe(o.narrowed)
	}
	if isIptables(o.Verdict) {
		f.Check = "iptables-drop"
	}
	switch {
	case o.Untracks:
		f.Check, f.Message = "untracked", fmt.Sprintf("%s turns connection tracking off for traffic to network %s", locate(o.Verdict), n.Name)
		f.Remedy, f.Commands = "a published port needs it; narrow the rule or delete it", deletion(o.Verdict)
	case passes(o.Verdict, firewall.AdminChain):
		f.Check, f.Severity, f.Remedy, f.Commands = adminCheck, Note, "if that is not meant, delete the rule", deletion(o.Verdict)
	case passes(o.Verdict, "KUBE-ROUTER-", "KUBE-NWPLCY-", "cali-") || o.Table.Name == "kube-network-policies":
		f.Check, f.Severity, f.Remedy = "network-policy", Note, "if that is not meant, change the policy; `kubectl get networkpolicy -A` lists them"
	case o.Table.Name == "firewalld" && o.Hook != trace.Input && o.Hook != trace.Output:
		e.explainFirewalld(&f, n, o)
	case o.Place().Chain == "ts-forward" && slices.ContainsFunc(o.cut, func(f flow) bool { return f.kind == egress }):
		f.Remedy = "that is Tailscale's stateful filter, which lets only the host itself connect to the tailnet; turn it off"
		f.Commands = []string{"tailscale set --stateful-filtering=false"}
	case passes(o.Verdict, "ufw-user-", "ufw6-user-"):
		f.Remedy = "if that is not meant, find the route rule with `ufw status numbered`, and remove it with `ufw delete`"
	case isIptables(o.Verdict) && o.Hook == trace.Forward && (o.Place().Number == 0 || e.closes(o.Verdict)):
		e.explainDefault(&f, n, o)
	case isIptables(o.Verdict) && o.Place().Number > 0, o.Hook != trace.Forward && o.Place().Number > 0:
		f.Remedy, f.Commands = "gangway's accepts do not override it; if it is not meant for containers, narrow it or delete it", deletion(o.Verdict)
	case o.Hook == trace.Input || o.Hook == trace.Output:
		f.Remedy = "gangway leaves the host's own traffic to its firewall; accept the connection in that chain"
	case o.Hook != trace.Forward:
		f.Remedy = "accept the network's traffic and its published ports in that chain"
	default:
		f.Remedy, f.Commands = "gangway edits no other program's table; add these rules, and also to the file that it is loaded from", insertions(o.Verdict, o.passages...)
	}
	return f
}

func trafficOf(n *kernel.Network) string {
	if n.Name == "" {
		return "the connection"
	}
	return "traffic of network " + n.Name
}

// explainDefault says why gangway's accepts did not come before the policy of
// iptables' FORWARD, or before its closing catch-all.
func (e *exam) explainDefault(f *Finding, n *kernel.Network, o *obstacle) {
	shared := o.Table.Name == "filter"
	skipped := shared && o.Exit.Number > 0 && n.Firewall.Backend.Allows(config.BackendIptables)
	if skipped {
		exit := trace.Verdict{Table: o.Table, Path: []trace.Place{o.Exit}}
		f.Message = fmt.Sprintf("%s takes traffic of network %s past gangway's accepts to the chain's policy, which drops it", locate(exit), n.Name)
	}
	switch {
	case shared && e.pending(flavourOf(o.Verdict).String()):
		f.Remedy, f.Commands = "put gangway's accepts ahead of it", []string{repairCommand}
	case skipped:
		// repair puts the admin chain back above the new rules.
		f.Remedy = "nothing after a -g or a RETURN is read; use -j, narrow the rule, or add these and save them with the host's rules"
		f.Commands = append(insertions(o.Verdict, o.passages...), repairCommand)
	default:
		f.Remedy, f.Commands = "gangway writes no accepts there for this network; add these, and save them with the host's rules", insertions(o.Verdict, o.passages...)
	}
}

// pending reports whether repair has work to do in one of the firewalls.
func (e *exam) pending(place string) bool {
	return slices.ContainsFunc(e.drift, func(f drift.Fault) bool { return f.Place == place })
}

// closes reports whether v comes from a catch-all in FORWARD, which gangway's jump belongs ahead of.
func (e *exam) closes(v trace.Verdict) bool {
	table := iptables.Open(e.host.Ruleset(), flavourOf(v), v.Table.Name)
	if table.Name != "filter" || table.Program() == "" {
		return false
	}
	forward, err := table.Chain("FORWARD")
	if e.failed(err) || v.Path[0].Number > len(forward.Rules) {
		return false
	}
	effect, err := firewall.EffectOf(table, forward.Rules[v.Path[0].Number-1])
	return !e.failed(err) && effect.DropsAll
}

// adminDrops notes an admin chain whose drops met none of the imagined connections.
func (e *exam) adminDrops(n *kernel.Network, traced []Finding) []Finding {
	if n.Firewall.AdminChain == "" || slices.ContainsFunc(traced, func(f Finding) bool { return f.Check == adminCheck }) {
		return nil
	}
	var found []Finding
	for _, table := range iptables.Tables(e.host.Ruleset(), "filter") {
		if len(n.Prefixes(table.IPv6)) == 0 {
			continue
		}
		chain, err := table.Chain(n.Firewall.AdminChain)
		if !e.failed(err) && slices.ContainsFunc(chain.Rules, func(r ruleset.Rule) bool { return r.Target == "DROP" || r.Target == "REJECT" }) {
			found = append(found, Finding{
				Check: adminCheck, Severity: Note, Network: n.Name,
				Message: fmt.Sprintf("%s: the admin chain %s of network %s has rules that drop", table.Flavour, n.Firewall.AdminChain, n.Name),
				Effect:  "blocks the traffic that they match",
				Remedy:  fmt.Sprintf("if that is not meant, `%s` lists them", shell(table.String(), "-vnL", n.Firewall.AdminChain)),
			})
		}
	}
	return found
}

// describe names flows, as in "egress from 172.22.0.2; port 8080/tcp".
func describe(flows []flow) string {
	names, listed := map[flowKind][]string{}, map[string]bool{}
	for _, f := range flows {
		if !listed[f.name] {
			names[f.kind], listed[f.name] = append(names[f.kind], f.name), true
		}
	}
	var parts []string
	for kind, lead := range []string{egress: "egress from ", toPort: "other machines' connections to ", fromPeers: "traffic from ", asked: "the connection from "} {
		if list := names[flowKind(kind)]; list != nil {
			parts = append(parts, lead+some(list))
		}
	}
	return strings.Join(parts, "; ")
}

// isIptables also holds for a table of iptables-nft that its program could not list.
func isIptables(v trace.Verdict) bool {
	return v.Table.Program != "" || v.Table.Family != unix.NFPROTO_INET && v.Table.Name == "filter" && v.Path[0].Chain == "FORWARD"
}

func flavourOf(v trace.Verdict) iptables.Flavour {
	return iptables.FlavourOf(v.Table.Family, v.Table.Legacy)
}

// passes reports whether v's path has a chain that starts with any of prefixes.
func passes(v trace.Verdict, prefixes ...string) bool {
	return slices.ContainsFunc(v.Path, func(p trace.Place) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(p.Chain, prefix) })
	})
}

// locate names what decided, so that an operator can find it.
func locate(v trace.Verdict) string {
	place, table := v.Place(), "nftables table "+v.Table.String()
	if v.Table.Program != "" {
		table = v.Table.Program + " table " + v.Table.Name
	}
	switch {
	case place.Number == 0:
		return fmt.Sprintf("the policy of chain %s in %s", place.Chain, table)
	case v.Table.Program != "":
		return fmt.Sprintf("rule %d of chain %s in %s (%s)", place.Number, place.Chain, table, shell(place.Words...))
	case place.Comment != "":
		return fmt.Sprintf("rule %d of chain %s in %s (handle %d, %q)", place.Number, place.Chain, table, place.Handle, place.Comment)
	default:
		return fmt.Sprintf("rule %d of chain %s in %s (handle %d)", place.Number, place.Chain, table, place.Handle)
	}
}

// deletion returns the command that deletes v's rule, never by its number, which shifts.
func deletion(v trace.Verdict) []string {
	place := v.Place()
	if v.Table.Program == "" {
		return []string{shell("nft", fmt.Sprintf("delete rule %s %s handle %d", v.Table.Table, place.Chain, place.Handle))}
	}
	return []string{shell(append([]string{v.Table.Program, "-t", v.Table.Name, "-D", place.Chain}, place.Words...)...)}
}

// insertions returns the commands that accept passages at the head of v's base chain.
func insertions(v trace.Verdict, passages ...passage) []string {
	var commands []string
	for _, p := range passages {
		if chain := v.Path[0].Chain; v.Table.Program == "" {
			commands = append(commands, shell("nft", fmt.Sprintf("insert rule %s %s %s accept", v.Table.Table, chain, p.nft)))
		} else {
			commands = append(commands, shell(slices.Concat([]string{v.Table.Program, "-t", v.Table.Name, "-I", chain}, p.iptables, []string{"-j", "ACCEPT"})...))
		}
	}
	return commands
}
