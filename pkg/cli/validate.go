package cli

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// validateReport is the output of validate --json.
type validateReport struct {
	Files    []string           `json:"files"`
	Findings []validate.Finding `json:"findings"`
}

func newValidateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate FILE|DIR...",
		Short: "Check conflists and policy files, and say how to mend each fault",
		Long: `Check conflists and policy files with the plugin's own parser, each alone and against
the others. In a folder, the .conflist, .conf and .json files are checked. It needs no
privilege.

An error is refused by a runtime or by the plugin. A warning loads, but will not do
what it seems to. Both make the exit status 1. A note is advice, and leaves it 0.`,
		Example: `  gangway validate mynet.conflist
  gangway validate /opt/cni/config /etc/cni/net.d
  gangway validate /etc/gangway/policy.d /opt/cni/config
  gangway validate --json /etc/cni/net.d`,
		Args:              cobra.MinimumNArgs(1),
		ValidArgsFunction: completeConflists,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, paths []string) error {
		files := validate.Paths(paths)
		report := validateReport{Findings: []validate.Finding{}}
		var outcome error
		dropIn := install.HasDropIn(install.LedgerDir)
		for _, f := range files {
			if dropIn {
				f.AssumeDropIn()
			}
			report.Files, report.Findings = append(report.Files, f.Path), append(report.Findings, f.Findings...)
			if !f.Sound() {
				outcome = errFaults
			}
		}
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			p.err = p.json(report)
		} else {
			printValidated(p, files)
		}
		return cmp.Or(p.err, outcome)
	}
	return cmd
}

func printValidated(p *printer, files []*validate.File) {
	colours := map[validate.Severity]colour{validate.Error: red, validate.Warning: yellow}
	for _, f := range files {
		for _, finding := range f.Findings {
			p.printf("%s: %s: %s\n", p.paint(bold, escape(finding.Place())),
				p.paint(colours[finding.Severity], string(finding.Severity)), escape(finding.Message))
		}
		if f.Sound() {
			p.printf("%s: %s\n", p.paint(bold, escape(f.Path)), p.paint(green, "ok"))
		}
	}
}

func completeConflists(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
	return []cobra.Completion{"conflist", "conf", "json"}, cobra.ShellCompDirectiveFilterFileExt
}
