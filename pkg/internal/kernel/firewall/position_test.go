package firewall

import (
	"slices"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

const (
	toAdmin   = "-j " + AdminChain
	toForward = "-j " + ForwardChain
)

// filterWith returns a table with the given FORWARD, and the chains that the tests jump to.
func filterWith(forward ...string) filter {
	return filterOf(map[string]iptables.Chain{
		"FORWARD":     listed(forward...),
		"EMPTY":       listed(),
		"REJECTS":     listed("-m limit --limit 1/s -j LOG", "-j REJECT"),
		"NESTED":      listed("-i lo -j ACCEPT", "-j REJECTS"),
		"LOGS":        listed("-j LOG"),
		"SOME":        listed("-p udp -j DROP"),
		"ALLOW-LIST":  listed("-s 10.0.0.0/8 -j RETURN", "-j DROP"),
		"GOTO-LIST":   listed("-s 10.0.0.0/8 -g EMPTY", "-j DROP"),
		"LOOP":        listed("-j LOOP"),
		"DOCKER-USER": listed("-j DROP"),

		"ufw-before-logging-forward": listed("-m conntrack --ctstate NEW -j LOG"),
		"ufw-before-forward":         listed("-j SOME"),
		"ufw-after-logging-forward":  listed(),
	})
}

func filterOf(chains map[string]iptables.Chain) filter {
	read := func(name string) (iptables.Chain, error) { return chains[name], nil }
	return filter{&iptables.Table{}, read, read}
}

// listed returns the outline of a chain that holds the rules, as iptables -S prints them.
func listed(lines ...string) iptables.Chain {
	var text strings.Builder
	for _, line := range lines {
		text.WriteString("-A THIS " + line + "\n")
	}
	listing := iptables.Parse("-N THIS\n" + text.String())
	for _, r := range listing.Chains["THIS"] {
		if !slices.Contains([]string{"ACCEPT", "DROP", "LOG", "NFLOG", "NFQUEUE", "REJECT", "RETURN"}, r.Target) {
			listing.Chains[r.Target] = nil
		}
	}
	return listing.Outline("THIS")
}

func TestForwardJumpGoesAheadOfTheCatchAll(t *testing.T) {
	// The bar stands where the jump belongs.
	for _, layout := range []string{
		"|",
		"-j ACCEPT; |",
		"|; -j DROP",
		"-i a -j ACCEPT; |; -j REJECT; -p udp -j DROP",
		"-p udp -j DROP; |",
		"-m limit --limit 1/s -j DROP; |",
		"|; -m comment --comment end -j DROP",
		"|; -j RETURN",
		"-i a -j RETURN; |",
		"|; -g EMPTY",
		"-i a -g EMPTY; |",
		"-g SOME; |",
		"-j GOTO-LIST; |",
		"|; -j REJECTS",
		"|; -j NESTED",
		"-i a -j REJECTS; |",
		"-j SOME; -j EMPTY; |",
		"-j ALLOW-LIST; |",
		"-j DOCKER-USER; |; -j DROP",
		"-j LOOP; |",
		"-j NFQUEUE; |",
		"|; -j LOG",
		"|; -j LOGS; -j NFLOG; -j DROP",
		"-j LOG; -p udp -j DROP; |; -j DROP",
		"-j LOG; -i a -j ACCEPT; |; -j LOG; -j DROP",
		"-p udp -j LOG; |; -j DROP",
		"-j ufw-before-logging-forward; -j ufw-before-forward; -j EMPTY; |; -j ufw-after-logging-forward; -j EMPTY; -j EMPTY",
		"-j ufw-before-forward; |; -j ufw-after-logging-forward; -j REJECTS; -j EMPTY",
	} {
		rules := strings.Split(layout, "; ")
		want := slices.Index(rules, "|")
		rules = slices.Delete(rules, want, want+1)
		if got, err := filterWith().closing(listed(rules...).Rules, 0); got != want || err != nil {
			t.Errorf("%s: the jump goes after %d rules (%v)", layout, got, err)
		}
	}
}

func jumpFaults(t *testing.T, forward ...string) string {
	t.Helper()
	edits, err := filterWith(forward...).editJumps(rules{AdminChain: {{}}, ForwardChain: {{}}})
	if err != nil {
		t.Fatal(err)
	}
	var texts []string
	for _, e := range edits {
		texts = append(texts, e.text)
	}
	return strings.Join(texts, "; ")
}

func TestMisplacedJumpsAreFound(t *testing.T) {
	for _, c := range []struct {
		forward []string
		want    string
	}{
		{[]string{toForward}, "lacks the jump to GANGWAY-ADMIN"},
		{[]string{toAdmin, "-i a " + toForward}, "lacks the jump to GANGWAY-FORWARD"},
		{[]string{"-j EMPTY", toAdmin, toForward}, "GANGWAY-ADMIN is not first"},
		{[]string{toAdmin, toAdmin, toForward}, "GANGWAY-ADMIN is not first"},
		{[]string{toAdmin, toForward, "-j SOME"}, "GANGWAY-FORWARD is not last"},
		{[]string{toAdmin, "-j DROP", toForward}, "GANGWAY-FORWARD is not last"},
		{[]string{toAdmin, `-m comment --comment "` + movingComment + `" ` + toForward}, "GANGWAY-FORWARD is not last"},
	} {
		if got := jumpFaults(t, c.forward...); !strings.Contains(got, c.want) || strings.Contains(got, ";") {
			t.Errorf("%q: found %q, want only %q", c.forward, got, c.want)
		}
	}
}

func TestPositionCountsOthersRules(t *testing.T) {
	rules := listed(toForward, "-j A", toForward, "-j B", "-j C").Rules
	for count, want := range []int{0, 2, 4, 5} {
		if got := positionOf(rules, func(r ruleset.Rule) bool { return r.Target == ForwardChain }, count); got != want {
			t.Errorf("%d rules of others end at %d, want %d", count, got, want)
		}
	}
}

// In any FORWARD the jump is reached, passes no drop written on purpose, and
// then stays where it is.
func FuzzPosition(f *testing.F) {
	catchAlls := []string{"-j DROP", "-j REJECTS", "-j NESTED"}
	onPurpose := []string{"-p udp -j DROP", "-j SOME", "-j ALLOW-LIST", "-j DOCKER-USER", "-i a -j REJECTS", "-j NFQUEUE"}
	kinds := slices.Concat(catchAlls, onPurpose, []string{"-j LOG", "-j LOGS", "-j EMPTY", "-i a -j ACCEPT", "-j ufw-after-logging-forward"})
	for a := range byte(len(kinds)) {
		f.Add([]byte{9, a, 10, 11, 0, a})
	}
	f.Fuzz(func(t *testing.T, picks []byte) {
		var rules []string
		for _, pick := range picks {
			rules = append(rules, kinds[int(pick)%len(kinds)])
		}
		at, err := filterWith().closing(listed(rules...).Rules, 0)
		end := slices.IndexFunc(append(rules, "-j DROP"), func(r string) bool { return slices.Contains(catchAlls, r) })
		if err != nil || at > end {
			t.Fatalf("%q: the jump goes after %d rules, and is never reached (%v)", rules, at, err)
		}
		if slices.ContainsFunc(rules[at:end], func(r string) bool { return slices.Contains(onPurpose, r) }) {
			t.Errorf("%q: the jump after %d rules overrides a drop", rules, at)
		}
		if faults := jumpFaults(t, slices.Concat([]string{toAdmin}, rules[:at], []string{toForward}, rules[at:])...); faults != "" {
			t.Errorf("%q: once placed after %d rules: %s", rules, at, faults)
		}
	})
}
