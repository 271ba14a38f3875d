package firewall

import (
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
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
	var match string
	for i := 0; i < len(words); i++ {
		var next string
		if i+1 < len(words) {
			next = words[i+1]
		}
		// A match's text may look like an option, but then another option follows it.
		named := next != "" && next[0] != '-'
		switch word := words[i]; {
		case named && (word == "-j" || word == "-g"):
			rule.Target, rule.Jumps, rule.Goto = next, !slices.Contains(builtinTargets, next), word == "-g"
			return rule // the rest is the target's options
		case named && word == "-m":
			match, i = next, i+1
			rule.Limited = rule.Limited || match == "limit"
			rule.Selective = rule.Selective || match != "limit" && match != "comment"
		case match == "comment" && word == "--comment":
			rule.Comment, i = next, i+1
		case match != "limit":
			rule.Selective = true
		}
	}
	return rule
}

// SplitWords splits a line at spaces, undoing iptables' quotes and backslashes.
func SplitWords(line string) []string {
	var words []string
	var word strings.Builder
	quoted, escaped, begun := false, false, false
	for _, r := range []byte(line + " ") {
		switch {
		case escaped:
			word.WriteByte(r)
			escaped = false
		case r == '\\' && quoted:
			escaped = true
		case r == '"':
			quoted, begun = !quoted, true
		case r != ' ' || quoted:
			word.WriteByte(r)
			begun = true
		case begun:
			words, begun = append(words, word.String()), false
			word.Reset()
		}
	}
	return words
}
