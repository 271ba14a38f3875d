// Package doctor finds what keeps containers' traffic from flowing, and says
// how to mend it. It changes nothing and sends nothing.
package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Severity says whether something is broken.
type Severity string

// The severities. Only a step is ever OK.
const (
	OK    Severity = "ok"
	Note  Severity = "note"
	Fault Severity = "fault"
)

// Finding is one fault or note. Its JSON form is doctor's, and only gains fields.
type Finding struct {
	Check    string   `json:"check"`
	Severity Severity `json:"severity"`
	Network  string   `json:"network"`
	Message  string   `json:"message"`
	// Details are further messages with the same effect and remedy.
	Details []string `json:"details"`
	Effect  string   `json:"effect"`
	Remedy  string   `json:"remedy"`
	// Commands carry out the remedy, if commands can. They are quoted for sh.
	Commands []string `json:"commands"`
	// Unjudged marks a note about traffic that may or may not get through.
	Unjudged bool `json:"unjudged,omitzero"`
}

func unjudged(check, message, effect, remedy string) Finding {
	return Finding{Check: check, Severity: Note, Message: message, Effect: effect, Remedy: remedy, Unjudged: true}
}

// about says that findings concern a network.
func about(network string, findings ...Finding) []Finding {
	for i := range findings {
		findings[i].Network = network
	}
	return findings
}

// Worst returns the highest severity among findings, or OK.
func Worst(findings []Finding) Severity {
	worst := OK
	for _, f := range findings {
		if worst != Fault {
			worst = f.Severity
		}
	}
	return worst
}

// exam is one look at a host.
type exam struct {
	host *attach.Host
	view attach.View
	// running holds the attachments that view leaves out, since a call is working on them or has just made them.
	running []attach.Attachment
	drift   []drift.Fault
	tracer  *trace.Tracer
	layout
	conflists    []*validate.File
	networkCount int
	// errs holds what could not be read. The other checks go on.
	errs []error
}

func begin(h *attach.Host, view attach.View, running []attach.Attachment, confDirs []string) (*exam, error) {
	e := &exam{host: h, view: view, running: running, networkCount: len(view.Networks), conflists: validate.ReadDirs(confDirs)}
	err := e.readLayout()
	if err != nil {
		return nil, err
	}
	e.drift, err = h.Inspect()
	e.failed(err)
	e.spareNewNetworks()
	if e.tracer = new(trace.Tracer); len(e.view.Networks) > 0 {
		return e, e.readRules()
	}
	return e, nil
}

func (e *exam) readRules() (err error) {
	e.tracer, err = trace.New(e.host.Ruleset(), nat.Inet.Name, nat.ClusterTable.Name, model.PolicyTable, overlay.PolicyTable, overlay.GuardTable.Name)
	return err
}

func (e *exam) failed(err error) bool {
	if err != nil {
		e.errs = append(e.errs, err)
	}
	return err != nil
}

// unread reports what the exam could not see, so that silence never passes for health.
func (e *exam) unread() []Finding {
	var found []Finding
	add := func(severity Severity, err error) {
		if err != nil {
			found = append(found, Finding{
				Check: "unread", Severity: severity, Unjudged: severity == Note, Message: strings.ReplaceAll(err.Error(), "\n", "; "),
				Effect: "a fault there would go unseen", Remedy: "remove the cause, and run doctor again",
			})
		}
	}
	add(Fault, errors.Join(append(e.errs, e.tracer.Err)...))
	add(Note, errors.Join(e.tracer.Unread...))
	return found
}

// Report is the outcome of Examine.
type Report struct {
	Networks    int       `json:"networkCount"`
	Attachments int       `json:"attachmentCount"`
	Findings    []Finding `json:"findings"`
}

// Examine runs every check. Faults come before notes. confDirs hold the runtimes' conflists.
func Examine(h *attach.Host, confDirs []string) (Report, error) {
	return steadily(h, confDirs, (*exam).report, func(r Report) bool { return len(r.Findings) == 0 })
}

func (e *exam) report() (Report, error) {
	found := append(drifted(e.drift), unreadPolicies()...)
	for _, n := range e.view.Networks {
		live := slices.DeleteFunc(e.view.On(n), func(a attach.Attachment) bool { return a.Life != attach.Alive })
		var ports []published
		var records []*store.Record
		for _, a := range live {
			ports, records = append(ports, e.publishedBy(a.Record)...), append(records, a.Record)
		}
		flows := append(e.egressFlows(n, live), e.portFlows(n, ports)...)
		drops := e.obstacles(n, flows)
		routing, _ := e.routing(n, records, flows)
		var inside []Finding
		for _, r := range records {
			inside = append(inside, append(e.inside(r, flows...), e.deadPorts(r, flows)...)...)
		}
		found = slices.Concat(found, routing, drops, e.adminDrops(n, drops), e.shadows(ports), e.closedFlows(n, flows),
			e.noDefaultRoute(n, records), broadcastPorts(n, ports), outsideCluster(n), e.unapplied(n),
			e.bridgeNetfilter(n, live), e.fullness(n, live), e.snatAddresses(n), fold(inside))
	}
	found = slices.Concat(e.missingModules(), conntrackTable(), found, e.departed(), Installed(), e.resolvers(), e.agents(), e.nodeRoutes(), e.closedPods(e.view.Attachments...), e.transit(), e.refusedTransit(),
		leftOut(slices.DeleteFunc(slices.Clone(e.running), func(a attach.Attachment) bool { return !a.Busy })...))
	found = complete(append(found, e.unread()...))
	slices.SortStableFunc(found, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return Report{e.networkCount, len(e.view.Attachments) + len(e.running), found}, nil
}

// complete replaces nil lists, which JSON would show as null.
func complete(findings []Finding) []Finding {
	all := []Finding{}
	for _, f := range findings {
		f.Details, f.Commands = append([]string{}, f.Details...), append([]string{}, f.Commands...)
		all = append(all, f)
	}
	return all
}

// fold makes one finding of those that differ only in their message, network and commands.
func fold(findings []Finding) []Finding {
	var folded []Finding
	for _, f := range findings {
		at := slices.IndexFunc(folded, func(g Finding) bool {
			return g.Check == f.Check && g.Severity == f.Severity && g.Effect == f.Effect && g.Remedy == f.Remedy
		})
		if at < 0 {
			folded = append(folded, f)
			continue
		}
		first := &folded[at]
		if first.Message != f.Message {
			first.Details = appendNew(first.Details, f.Message)
		}
		if first.Network != f.Network {
			first.Network = ""
		}
		first.Commands = appendNew(first.Commands, f.Commands...)
	}
	return folded
}

func appendNew[T comparable](list []T, items ...T) []T {
	for _, item := range items {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

// some lists the first few of items.
func some(items []string) string {
	const shown = 3
	if len(items) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:shown], ", "), len(items)-shown)
	}
	return strings.Join(items, ", ")
}

// shell joins words into a command line that sh reads back as those words.
func shell(words ...string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_@%+=:,./-"
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; word == "" || word != "!" && strings.Trim(word, plain) != "" {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
