package policy

import (
	"errors"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// A packet that no policy allows passes through a report chain, which copies it to
// whoever listens. An nflog group has one listener, so the chain logs to several.
// A group that has none costs next to nothing.
const (
	FirstLogGroup = 26480
	LogGroups     = 6

	// A report chain copies this many packets a second, after a burst, and counts the rest.
	reportRate, reportBurst = 100, 200
)

// Report is what the prefix of a logged packet says.
type Report struct {
	Direction Direction
	// Reply says that the packet is the server's.
	Reply bool
	// Audit says that the packet went on, since only audited policies refuse it.
	Audit bool
}

func reports() (all []Report) {
	for _, d := range Directions {
		for _, v := range viewsOf(d) {
			all = append(all, Report{d, v.reply, false}, Report{d, v.reply, true})
		}
	}
	return all
}

// chain is also the prefix.
func (r Report) chain() string {
	outcome := "refused_"
	if r.Audit {
		outcome = "audited_"
	}
	return view{r.Direction, r.Reply}.name(outcome + r.Direction.String())
}

// Log copies a packet to whoever listens.
func (r Report) Log() (words nft.Phrase) {
	for i := range uint16(LogGroups) {
		words = append(words, nft.Log(r.chain(), FirstLogGroup+i)...)
	}
	return words
}

// ParseReport reads a prefix. It reports false for another program's.
func ParseReport(prefix string) (Report, bool) {
	for _, r := range reports() {
		if r.chain() == prefix {
			return r, true
		}
	}
	return Report{}, false
}

func (t *builder) addReportChains(audits bool) {
	for _, r := range reports() {
		if r.Audit && !audits {
			continue
		}
		t.addChain(nft.Chain{Name: r.chain(), Optional: true, Rules: []nft.Rule{
			nft.NewRule("for gangway drops", nft.Limit(reportRate, reportBurst), r.Log(), nft.Return()),
			nft.NewRule("left out", nft.Counter()),
		}})
	}
}

// lastRules end a workload's chain. Under audit the connection is allowed, so it is reported once.
func (t *builder) lastRules(v view, audit bool) []nft.Rule {
	report := nft.NewRule("report it", nft.Jump(Report{v.Direction, v.reply, audit}.chain()))
	if audit {
		return []nft.Rule{report, nft.NewRule("its policies only audit", t.allow(v))}
	}
	return []nft.Rule{report, nft.NewRule("no policy allows it", nft.Counter(), nft.Drop())}
}

// auditing returns those of the named policies that audit direction d.
func (p *Program) auditing(names []string, d Direction) (auditing []*Policy) {
	for _, name := range slices.Sorted(slices.Values(names)) {
		if policy := p.byName[name]; policy != nil && policy.Audits[d] {
			auditing = append(auditing, policy)
		}
	}
	return auditing
}

// ErrNoReports says that policy is enforced, and that its rules log nothing.
var ErrNoReports = errors.New("the policy's rules report nothing; install the kernel's modules nft_log, nft_limit and nfnetlink_log, and run `gangway repair`")

// Unreported returns how many packets were over the report chains' rate, since the tables were made.
func (t Tables) Unreported(reader ruleset.Reader) (packets uint64, err error) {
	if table, err := reader.Table(t.inet); err != nil || !table.Exists {
		return 0, err
	}
	for _, r := range reports() {
		counted, err := nft.New(reader).Counted(t.inet, r.chain())
		if err != nil {
			return 0, err
		}
		packets += counted
	}
	rules, err := reader.Rules(t.inet, Report{}.chain())
	if err == nil && len(rules) == 0 {
		err = ErrNoReports
	}
	return packets, err
}
