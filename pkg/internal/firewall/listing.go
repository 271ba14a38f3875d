package firewall

import (
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/ruleset"
)

// builtinTargets are the targets of the filter table that are not chains.
var builtinTargets = []string{
	"ACCEPT", "AUDIT", "CLASSIFY", "CONNMARK", "DROP", "HMARK", "IDLETIMER", "LED", "LOG", "MARK", "NFLOG", "NFQUEUE",
	"QUEUE", "RATEEST", "REJECT", "RETURN", "SET", "SYNPROXY", "TCPMSS", "TEE", "ULOG",
}

// parseListing reads the output of iptables -S for one chain.
func parseListing(lines []string) Chain {
	chain := Chain{Exists: true}
	for _, line := range lines {
		switch words := SplitWords(line); {
		case len(words) == 3 && words[0] == "-P":
			chain.Drops = words[2] == "DROP"
		case len(words) >= 2 && words[0] == "-A":
			chain.Rules = append(chain.Rules, parseRule(words[2:]))
		}
	}
	return chain
}

func parseRule(words []string) ruleset.Rule {
	var rule ruleset.Rule
	for ; len(words) >= 2; words = words[2:] {
		switch option, value := words[0], words[1]; {
		case option == "-j" || option == "-g":
			rule.Target, rule.Jumps = value, !slices.Contains(builtinTargets, value)
			return rule // the rest is the target's options
		case option == "--comment":
			rule.Comment = value
		case option == "--limit" || option == "--limit-burst" || option == "-m" && value == "limit":
			rule.Limited = true
		case option != "-m" || value != "comment":
			rule.Selective = true
			if !strings.HasPrefix(option, "-") || strings.HasPrefix(value, "-") {
				words = append([]string{""}, words...) // it takes no value: step by one
			}
		}
	}
	return rule
}

// SplitWords splits a line at spaces, undoing iptables' quotes and backslashes.
func SplitWords(line string) []string {
	var words []string
	var word strings.Builder
	quoted, escaped, begun := false, false, false
	for _, r := range line + " " {
		switch {
		case escaped:
			word.WriteRune(r)
			escaped = false
		case r == '\\' && quoted:
			escaped = true
		case r == '"':
			quoted, begun = !quoted, true
		case r != ' ' || quoted:
			word.WriteRune(r)
			begun = true
		case begun:
			words, begun = append(words, word.String()), false
			word.Reset()
		}
	}
	return words
}
