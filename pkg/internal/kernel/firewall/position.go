package firewall

import (
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Effect is what a rule, with the chains that it jumps to, does to packets.
type Effect struct {
	// DropsAll and LogsAll hold for every packet that no accept takes first.
	DropsAll, LogsAll bool
	// DropsSome is set wherever there is any drop or reject.
	DropsSome bool
}

// maxDepth stops the walk in a table whose jumps loop.
const maxDepth = 16

// EffectOf works out what a rule of table does.
func EffectOf(table *iptables.Table, rule ruleset.Rule) (Effect, error) {
	return chainReader(table.Chain).effect(rule, maxDepth)
}

func (read chainReader) effect(rule ruleset.Rule, depth int) (Effect, error) {
	switch {
	case rule.Target == "DROP" || rule.Target == "REJECT":
		return Effect{DropsAll: !rule.Selective && !rule.Limited, DropsSome: true}, nil
	case rule.Target == "LOG" || rule.Target == "NFLOG":
		return Effect{LogsAll: !rule.Selective}, nil
	case !rule.Jumps:
		return Effect{DropsSome: rule.Target == "NFQUEUE" || rule.Target == "QUEUE"}, nil
	case rule.Selective || depth == 0 || rule.Target == "DOCKER-USER":
		// Whatever these hold, someone aimed it at containers or at chosen traffic.
		return Effect{DropsSome: true}, nil
	}
	chain, err := read(rule.Target)
	if err != nil {
		return Effect{}, err
	}
	// ufw fills this chain, or empties it, without a change to FORWARD.
	sum := Effect{LogsAll: strings.HasPrefix(rule.Target, "ufw") && strings.HasSuffix(rule.Target, "-after-logging-forward")}
	all := true
	for _, inner := range chain.Rules {
		e, err := read.effect(inner, depth-1)
		if err != nil {
			return Effect{}, err
		}
		sum.DropsAll = sum.DropsAll || all && e.DropsAll && !rule.Limited
		sum.LogsAll = sum.LogsAll || all && e.LogsAll
		sum.DropsSome = sum.DropsSome || e.DropsSome
		all = all && !leaves(inner)
	}
	return sum, nil
}

// leaves reports whether a packet that rule applies to skips the rest of its chain.
func leaves(rule ruleset.Rule) bool { return rule.Target == "RETURN" || rule.Goto }

// Depth says how much time Verify gives to other programs' firewalls.
type Depth int

const (
	// Thorough reads every chain that bears on the place of gangway's jumps. It is for repair and doctor.
	Thorough Depth = iota
	// Quick is for ADD and CHECK. It leaves unread the long chains that stand ahead of
	// gangway's accepts, and so misses only that one of those has become a catch-all.
	// Its mends give a slow firewalld only some seconds for clusterCIDRs.
	Quick
)

// longChain is the most rules that skim reads of a chain.
const longChain = 256

// skim is read, but takes a long chain for one that drops some packets. A jump
// never goes ahead of such a chain, so the guess cannot override a drop.
func (f filter) skim(name string) (iptables.Chain, error) {
	if long, err := f.table.Longer(name, longChain); long || err != nil {
		return iptables.Chain{Exists: true, Rules: []ruleset.Rule{{Target: "DROP", Selective: true}}}, err
	}
	return f.read(name)
}

// closing returns how many of rules, which are other people's in FORWARD, come
// before the closing catch-all: all of them if there is none. So many of them
// stand ahead of gangway's accepts now. Those behind are always read in full.
func (f filter) closing(rules []ruleset.Rule, ahead int) (int, error) {
	var effects []Effect
	for i, rule := range rules {
		read := f.read
		if i < ahead {
			read = f.readAhead
		}
		e, err := read.effect(rule, maxDepth)
		if err != nil {
			return 0, err
		}
		// A packet that leaves FORWARD is handed to the policy.
		if e.DropsAll || leaves(rule) && !rule.Selective && !rule.Limited && !e.DropsSome {
			break
		}
		effects = append(effects, e)
	}
	return beforeClosingLog(effects), nil
}

// beforeClosingLog steps back over the rules that log what is about to be
// dropped, but never over a rule that drops.
func beforeClosingLog(effects []Effect) int {
	at := len(effects)
	for i, e := range slices.Backward(effects) {
		switch {
		case e.DropsSome, !e.LogsAll && at < len(effects):
			return at
		case e.LogsAll:
			at = i
		}
	}
	return at
}
