package rig

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// A Finding is one of doctor's.
type Finding struct {
	Check, Severity, Network, Message, Effect, Remedy string
	Details, Commands                                 []string
	Unjudged                                          bool
}

// A Diagnosis is what "gangway doctor --json" said.
type Diagnosis struct {
	Findings []Finding

	host *Host
	text string
}

// Diagnose runs doctor, and checks that its exit status fits its findings.
func (h *Host) Diagnose(args ...string) Diagnosis {
	h.t.Helper()
	out := h.Gangway(append([]string{"doctor", "--json"}, args...)...)
	d := Diagnosis{host: h, text: out.Stdout}
	status := 0
	if err := json.Unmarshal([]byte(out.Stdout), &d); err != nil || d.Findings == nil {
		h.t.Fatalf("doctor printed no findings (%v): %v", err, out)
	}
	if slices.ContainsFunc(d.Findings, func(f Finding) bool { return f.Severity == "fault" }) {
		status = 1
	}
	if out.ExitCode != status {
		h.t.Fatalf("doctor: want exit %d, got %v", status, out)
	}
	return d
}

// Want returns the first finding of a check and severity that mentions each of
// texts, and ends the test if there is none.
func (d Diagnosis) Want(severity, check string, texts ...string) Finding {
	d.host.t.Helper()
	for _, f := range d.Findings {
		complete := f.Message != "" && f.Effect != "" && f.Remedy != ""
		if complete && f.Severity == severity && f.Check == check &&
			!slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(fmt.Sprint(f), text) }) {
			return f
		}
	}
	d.host.t.Fatalf("doctor has no %s of check %s that mentions %q: %s", severity, check, texts, d.text)
	return Finding{}
}

// WantNone fails the test if there is any finding, even a note.
func (d Diagnosis) WantNone() {
	d.host.t.Helper()
	if len(d.Findings) > 0 {
		d.host.t.Errorf("doctor raised an alarm: %s", d.text)
	}
}

// Mend runs a finding's commands in a shell, as an operator would.
func (h *Host) Mend(f Finding) {
	h.t.Helper()
	if len(f.Commands) == 0 {
		h.t.Fatalf("no commands in %+v", f)
	}
	h.Run("sh", "-ec", `PATH="$0:$PATH"`+"\n"+strings.Join(f.Commands, "\n"), filepath.Dir(Gangway(h.t)))
}
