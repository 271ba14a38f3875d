package ruleset

import (
	"slices"

	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

const (
	verdictDrop   = 0
	verdictAccept = 1
)

// Rule is the outline of a rule, in iptables' words whichever program wrote it.
type Rule struct {
	Comment string
	// Target is ACCEPT, DROP, REJECT, RETURN, LOG or another iptables target,
	// the chain that the rule jumps to, or empty.
	Target string
	// Jumps says that Target is a chain, and Goto that packets do not come back from it.
	Jumps, Goto bool
	// Selective says that the rule applies to some packets only. A rate limit
	// does not select, but sets Limited.
	Selective bool
	Limited   bool
	// In and Out are the links that packets must come in and leave by, if the rule names just one.
	In, Out string
	// Counted says that the rule has a counter, as every rule of iptables does.
	Counted bool
	// Exprs holds the kernel's list of expressions. It is empty for a rule
	// that was not read over netlink.
	Exprs nlquery.Attrs
	// Handle names the rule in its table. It is 0 for such a rule.
	Handle uint64
}

// Comment reads the comment in the user data of a rule or an element. The kernel
// stores any bytes there, and google/nftables panics on those that are not a
// run of type, length and value.
func Comment(data []byte) string {
	for len(data) >= 2 && len(data) >= 2+int(data[1]) {
		end := 2 + int(data[1])
		if userdata.Type(data[0]) == userdata.TypeComment {
			return unix.ByteSliceToString(data[2:end])
		}
		data = data[end:]
	}
	return ""
}

func parseRule(attrs nlquery.Attrs) Rule {
	rule := Rule{Comment: Comment(attrs.Get(unix.NFTA_RULE_USERDATA)), Exprs: attrs.Get(unix.NFTA_RULE_EXPRESSIONS)}
	rule.Handle = attrs.Get(unix.NFTA_RULE_HANDLE).Number()
	var loaded *string // In or Out, if the last expression loaded that link's name
	for _, expr := range rule.Exprs.All() {
		name, data := expr.Get(unix.NFTA_EXPR_NAME).Text(), expr.Get(unix.NFTA_EXPR_DATA)
		if loaded != nil && name == "cmp" {
			*loaded = comparedName(data)
		}
		loaded = nil
		if name == "meta" {
			switch data.Get(unix.NFTA_META_KEY).Number() {
			case unix.NFT_META_IIFNAME:
				loaded = &rule.In
			case unix.NFT_META_OIFNAME:
				loaded = &rule.Out
			}
		}
		switch name {
		case "counter":
			rule.Counted = true
		case "limit":
			rule.Limited = true
		case "log":
			rule.Target = "LOG"
		case "reject":
			rule.Target = "REJECT"
		case "target":
			rule.Target = data.Get(unix.NFTA_TARGET_NAME).Text()
		case "immediate":
			if verdict := data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VERDICT); verdict != nil {
				rule.setVerdict(verdict)
			}
		case "match":
			rule.AddMatch(data.Get(unix.NFTA_MATCH_NAME).Text(), data.Get(unix.NFTA_MATCH_INFO))
		default:
			rule.Selective = true
		}
	}
	return rule
}

// comparedName returns the name that a cmp expression asks for. One with no NUL is a wildcard.
func comparedName(cmp nlquery.Attrs) string {
	value := cmp.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
	if cmp.Get(unix.NFTA_CMP_OP).Number() != unix.NFT_CMP_EQ || !slices.Contains(value, 0) {
		return ""
	}
	return value.Text()
}

// AddMatch notes one of iptables' matches, given as the kernel holds it.
func (r *Rule) AddMatch(name string, info []byte) {
	switch name {
	case "comment":
		r.Comment = unix.ByteSliceToString(info)
	case "limit":
		r.Limited = true
	default:
		r.Selective = true
	}
}

func (r *Rule) setVerdict(verdict nlquery.Attrs) {
	switch code := int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number()); code {
	case verdictDrop:
		r.Target = "DROP"
	case verdictAccept:
		r.Target = "ACCEPT"
	case unix.NFT_RETURN:
		r.Target = "RETURN"
	case unix.NFT_JUMP, unix.NFT_GOTO:
		r.Target, r.Jumps, r.Goto = verdict.Get(unix.NFTA_VERDICT_CHAIN).Text(), true, code == unix.NFT_GOTO
	}
}
