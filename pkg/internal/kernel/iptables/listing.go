package iptables

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Listing is a table as iptables -S prints it.
type Listing struct {
	// Program is the name by which an operator would run the program that listed it.
	Program string
	// Policies has the built-in chains.
	Policies map[string]string
	// Chains has the others, even if empty, and the built-in ones that have rules.
	Chains map[string][]Rule
}

// Rule is a rule of a Listing.
type Rule struct {
	// Text is the line less its -A, so that "-D " + Text deletes the rule.
	Text string
	// Words follow the chain's name, and have their quotes undone.
	Words []string
	// Matches come before the target, and Settings after it.
	Matches, Settings []Option
	// Target is empty for a rule that only counts.
	Target string
	Goto   bool
}

// Option is a flag with its values, which are joined by spaces.
type Option struct {
	Name, Value string
	Negated     bool
}

// Value returns that of the first option which has one of names and is not negated, or "".
func (r Rule) Value(names ...string) string {
	for _, o := range slices.Concat(r.Matches, r.Settings) {
		if !o.Negated && slices.Contains(names, o.Name) {
			return o.Value
		}
	}
	return ""
}

// List has t's program print it whole. Listing a legacy table loads it.
func (t *Table) List() (*Listing, error) {
	if err := t.requireProgram(); err != nil {
		return nil, err
	}
	name := t.String()
	if findProgram(name) == "" {
		name = t.Command()
	}
	out, err := execute(t.Program(), "", "-t", t.Name, "-S")
	if err != nil {
		return nil, fmt.Errorf("list table %s with %s: %w", t.Name, name, err)
	}
	listing := Parse(out)
	listing.Program = name
	return listing, nil
}

// ListChains is List for those of some chains that exist. iptables-nft starts over
// after anyone's commit, so on a busy host it never gets through a large table.
// go-iptables would start a process for each chain.
func (t *Table) ListChains(names ...string) (*Listing, error) {
	if t.Legacy {
		return t.List()
	}
	lines := make([]string, len(names))
	for i, name := range names {
		lines[i] = "-S " + name
	}
	out, err := t.restore(lines)
	if err != nil {
		// A chain may have gone since the caller saw it.
		if left := slices.DeleteFunc(slices.Clone(names), t.lacks); len(left) < len(names) {
			return t.ListChains(left...)
		}
		return nil, fmt.Errorf("list table %s: %w", t.Name, err)
	}
	return Parse(out), nil
}

func (t *Table) lacks(chain string) bool {
	has, err := t.Has(chain)
	return !has && err == nil
}

// Outline returns a chain as Table.Chain does.
func (l *Listing) Outline(name string) Chain {
	rules, listed := l.Chains[name]
	chain := Chain{Exists: listed || l.Policies[name] != "", Drops: l.Policies[name] == "DROP"}
	for _, r := range rules {
		_, jumps := l.Chains[r.Target]
		outline := ruleset.Rule{Comment: r.Value("--comment"), Target: r.Target, Jumps: jumps, Goto: r.Goto, Counted: true}
		outline.In, outline.Out = oneLink(r.Value("-i")), oneLink(r.Value("-o"))
		for _, o := range r.Matches {
			switch {
			case o.Name == "-m":
				outline.AddMatch(o.Value, []byte(outline.Comment))
			case !strings.HasPrefix(o.Name, "--"): // the long options belong to a match
				outline.Selective = true
			}
		}
		chain.Rules = append(chain.Rules, outline)
	}
	return chain
}

// oneLink returns the name of a link, or nothing for a pattern.
func oneLink(name string) string {
	if strings.HasSuffix(name, "+") {
		return ""
	}
	return name
}

// Parse reads the output of iptables -S.
func Parse(text string) *Listing {
	l := &Listing{Policies: map[string]string{}, Chains: map[string][]Rule{}}
	for text != "" {
		words, size := splitLine(text)
		switch {
		case len(words) == 3 && words[0].text == "-P":
			l.Policies[words[1].text] = words[2].text
		case len(words) == 2 && words[0].text == "-N":
			l.Chains[words[1].text] = nil
		case len(words) >= 2 && words[0].text == "-A":
			rule := parseRule(words[2:])
			rule.Text = strings.TrimPrefix(strings.TrimSuffix(text[:size], "\n"), "-A ")
			l.Chains[words[1].text] = append(l.Chains[words[1].text], rule)
		}
		text = text[size:]
	}
	return l
}

func parseRule(words []word) Rule {
	var rule Rule
	var options []Option
	negated, hasValue := false, false
	for _, w := range words {
		rule.Words = append(rule.Words, w.text)
		last := len(options) - 1
		isValue := w.quoted || last >= 0 && !hasValue && takesFreeText(options[last].Name)
		switch {
		case !isValue && w.text == "!":
			negated = true
		case !isValue && strings.HasPrefix(w.text, "-"):
			options = append(options, Option{Name: w.text, Negated: negated})
			negated, hasValue = false, false
		case hasValue:
			options[last].Value += " " + w.text
		case last >= 0:
			options[last].Value, hasValue = w.text, true
		}
	}
	rule.Matches = options
	if at := slices.IndexFunc(options, func(o Option) bool { return o.Name == "-j" || o.Name == "-g" }); at >= 0 {
		rule.Matches, rule.Settings = options[:at], options[at+1:]
		rule.Target, rule.Goto = options[at].Value, options[at].Name == "-g"
	}
	return rule
}

// takesFreeText reports whether an option's value may look like a flag, and yet have no quotes.
func takesFreeText(option string) bool {
	return option == "--comment" || option == "--name" || option == "-i" || option == "-o" || strings.HasSuffix(option, "-prefix")
}

type word struct {
	text   string
	quoted bool
}

// splitLine splits the first line of text at spaces, undoing iptables' quotes
// and backslashes, and returns its size. A line break in quotes ends no line.
func splitLine(text string) (words []word, size int) {
	var letters []byte
	inQuotes, quoted, escaped := false, false, false
	endWord := func() {
		if quoted || len(letters) > 0 {
			words = append(words, word{string(letters), quoted})
		}
		letters, quoted = letters[:0], false
	}
	for i := range len(text) {
		switch c := text[i]; {
		case escaped:
			letters, escaped = append(letters, c), false
		case inQuotes && c == '\\':
			escaped = true
		case inQuotes && c == '"':
			inQuotes = false
		case inQuotes:
			letters = append(letters, c)
		case c == '"' && len(letters) == 0: // elsewhere it is part of a name, which iptables prints as it is
			inQuotes, quoted = true, true
		case c == '\n':
			endWord()
			return words, i + 1
		case c == ' ':
			endWord()
		default:
			letters = append(letters, c)
		}
	}
	endWord()
	return words, len(text)
}
