package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/ops/doctor"
)

// portReport is the output of doctor --port --json.
type portReport struct {
	Paths    []doctor.Path    `json:"paths"`
	Findings []doctor.Finding `json:"findings"`
}

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Find what keeps traffic from flowing, and say how to mend it",
		Long: `Check gangway's rules, links and addresses, and what the host's firewalls and routes do
to containers' traffic. For each fault, say what is wrong, what that breaks, and how to
mend it. doctor changes nothing and sends nothing.

A fault makes the exit status 1. A note, which is a risk or a deliberate drop, does not.`,
		Example: `  gangway doctor
  gangway doctor --port 8080
  gangway doctor --port 53/udp --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var port portFlag
	cmd.Flags().VarP(&port, "port", "p", "follow one host port, such as 8080 or 53/udp, to the socket behind it")
	completeFlag(cmd, "port", firstHostPorts)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		p := newPrinter(cmd.OutOrStdout())
		findings, err := attach.With(func(h *attach.Host) ([]doctor.Finding, error) {
			if port.number != 0 {
				return followPort(p, h, port, *asJSON)
			}
			return examineHost(p, h, *asJSON)
		})
		if err = cmp.Or(err, p.err); err == nil && doctor.Worst(findings) == doctor.Fault {
			return errFaults
		}
		return err
	}
	return cmd
}

func examineHost(p *printer, h *attach.Host, asJSON bool) ([]doctor.Finding, error) {
	report, err := doctor.Examine(h)
	if err != nil {
		return nil, err
	}
	if asJSON {
		return report.Findings, p.json(report)
	}
	for _, f := range report.Findings {
		p.printf("%s: %s\n", paintSeverity(p, f.Severity), escape(f.Message))
		printAdvice(p, "  ", f)
		p.printf("\n")
	}
	p.printf("%s, %s: %s\n", counted(report.Networks, "network"), counted(report.Attachments, "attachment"), tally(report.Findings))
	return report.Findings, nil
}

func followPort(p *printer, h *attach.Host, port portFlag, asJSON bool) ([]doctor.Finding, error) {
	paths, err := doctor.Follow(h, port.number, port.protocol)
	if err != nil {
		return nil, err
	}
	report := portReport{paths, []doctor.Finding{}}
	for _, path := range paths {
		report.Findings = append(report.Findings, path.Findings()...)
	}
	if asJSON {
		return report.Findings, p.json(report)
	}
	line := func(severity doctor.Severity, text string) {
		p.printf("  %s%s  %s\n", paintSeverity(p, severity), strings.Repeat(" ", len(doctor.Fault)-len(severity)), escape(text))
	}
	for _, path := range paths {
		p.printf("%s\n", p.paint(bold, "port "+path.Port))
		for _, step := range path.Steps {
			if step.Message != "" {
				line(doctor.OK, step.Message)
			}
			for _, f := range step.Findings {
				line(f.Severity, f.Message)
				printAdvice(p, "         ", f)
			}
		}
		p.printf("\n")
	}
	p.printf("%s\n", tally(report.Findings))
	return report.Findings, nil
}

func paintSeverity(p *printer, s doctor.Severity) string {
	return p.paint(map[doctor.Severity]colour{doctor.OK: green, doctor.Note: yellow, doctor.Fault: red}[s], string(s))
}

func printAdvice(p *printer, indent string, f doctor.Finding) {
	const shown = 4
	for _, detail := range f.Details[:min(shown, len(f.Details))] {
		p.printf("%salso:   %s\n", indent, escape(detail))
	}
	if len(f.Details) > shown {
		p.printf("%salso:   %d more, which --json lists\n", indent, len(f.Details)-shown)
	}
	p.printf("%[1]seffect: %[2]s\n%[1]sremedy: %[3]s\n", indent, escape(f.Effect), escape(f.Remedy))
	for _, command := range f.Commands {
		p.printf("%s  %s\n", indent, p.paint(bold, escape(command)))
	}
}

func tally(findings []doctor.Finding) string {
	count := map[doctor.Severity]int{}
	for _, f := range findings {
		count[f.Severity]++
	}
	if count[doctor.Note] == 0 {
		return counted(count[doctor.Fault], "fault")
	}
	return counted(count[doctor.Fault], "fault") + ", " + counted(count[doctor.Note], "note")
}

func counted(n int, noun string) string {
	switch n {
	case 0:
		return "no " + noun + "s"
	case 1:
		return "1 " + noun
	default:
		return fmt.Sprintf("%d %ss", n, noun)
	}
}
