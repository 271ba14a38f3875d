package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ops/doctor"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
)

// portReport is the output of doctor --json with --port or --from.
type portReport struct {
	Paths    []doctor.Path    `json:"paths"`
	Findings []doctor.Finding `json:"findings"`
}

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [PORT]",
		Short: "Find what keeps traffic from flowing, and say how to mend it",
		Long: `Check gangway's rules, links and addresses, and what the host's firewalls and routes do
to containers' traffic. For each fault, say what is wrong, what that breaks, and how to
mend it. doctor changes nothing and sends nothing.

A fault makes the exit status 1. A note, which is a risk, a deliberate drop or something
that doctor cannot judge, does not.

With a PORT, such as 8080 or 53/udp, it follows that host port to the socket behind it.

With --from and --to it follows one connection. Each end is a workload as ls names it, a
container ID or an address. Whatever would stop that connection is a fault.`,
		Example: `  gangway doctor
  gangway doctor 8080
  gangway doctor 53/udp --json
  gangway doctor --from default/web --to default/db:5432
  gangway doctor --from default/web --to 192.0.2.53:53/udp`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var port portFlag
	cmd.Flags().VarP(&port, "port", "p", "the same as PORT")
	completeFlag(cmd, "port", firstHostPorts)
	from := cmd.Flags().String("from", "", "follow a connection from this `workload`, container ID or address")
	var to serverFlag
	cmd.Flags().Var(&to, "to", "and to this one's port, such as default/db:5432 or [2001:db8::1]:53/udp")
	completeFlag(cmd, "from", func(a attach.Attachment) []string { return []string{attach.WorkloadName(a.Record)} })
	confDirs := cmd.Flags().StringArray("conf-dir", install.UsualConfDirs, "a `folder` of conflists to compare with what is running")
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, text := range args {
			if port.number != 0 {
				return misusef("give PORT or --port, not both")
			}
			if err := port.Set(text); err != nil {
				return misusef("%q is no port; %w", text, err)
			}
		}
		if (*from == "") != (to.name == "") || *from != "" && port.number != 0 {
			return misusef("give --from and --to together, and without --port or PORT")
		}
		for _, dir := range *confDirs {
			if _, err := os.ReadDir(dir); err != nil && cmd.Flags().Changed("conf-dir") {
				return misusef("--conf-dir: %w", err)
			}
		}
		p := newPrinter(cmd.OutOrStdout())
		findings, err := attach.With(func(h *attach.Host) ([]doctor.Finding, error) {
			var paths []doctor.Path
			var err error
			switch {
			case *from != "":
				paths, err = doctor.Connect(h, *confDirs, doctor.Question{From: *from, To: to.name, Port: to.port.number, Protocol: cmp.Or(to.port.protocol, config.TCP)})
			case port.number != 0:
				paths, err = doctor.Follow(h, *confDirs, port.number, port.protocol)
			default:
				return examineHost(p, h, *confDirs, *asJSON)
			}
			if err != nil {
				return nil, err
			}
			return printPaths(p, paths, *asJSON)
		})
		if _, unknown := errors.AsType[doctor.EndError](err); unknown {
			return misuseError{err}
		}
		if err = cmp.Or(err, p.err); err == nil && doctor.Worst(findings) == doctor.Fault {
			return errFaults
		}
		return err
	}
	return cmd
}

func examineHost(p *printer, h *attach.Host, confDirs []string, asJSON bool) ([]doctor.Finding, error) {
	report, err := doctor.Examine(h, confDirs)
	if err != nil {
		return nil, err
	}
	if asJSON {
		return report.Findings, p.json(report)
	}
	for _, group := range byRemedy(report.Findings) {
		var commands []string
		for _, f := range group {
			p.printf("%s: %s\n", paintSeverity(p, f.Severity), escape(f.Message))
			printEffect(p, "  ", f)
			commands = append(commands, f.Commands...)
		}
		printRemedy(p, "  ", group[0].Remedy, commands)
		p.printf("\n")
	}
	p.printf("%s, %s: %s\n", counted(report.Networks, "network"), counted(report.Attachments, "attachment"), tally(report.Findings))
	return report.Findings, nil
}

// byRemedy groups the findings that one remedy mends, in the order of each group's first.
func byRemedy(findings []doctor.Finding) (groups [][]doctor.Finding) {
	for _, f := range findings {
		at := slices.IndexFunc(groups, func(group []doctor.Finding) bool { return sameRemedy(group[0], f) })
		if at < 0 {
			at, groups = len(groups), append(groups, nil)
		}
		groups[at] = append(groups[at], f)
	}
	return groups
}

// sameRemedy goes by the commands too, since several checks word `gangway repair` in their own ways.
func sameRemedy(a, b doctor.Finding) bool {
	return a.Remedy == b.Remedy || len(a.Commands) > 0 && slices.Equal(a.Commands, b.Commands)
}

func printPaths(p *printer, paths []doctor.Path, asJSON bool) ([]doctor.Finding, error) {
	report := portReport{paths, []doctor.Finding{}}
	for _, path := range paths {
		report.Findings = append(report.Findings, path.Findings()...)
	}
	if asJSON {
		return report.Findings, p.json(report)
	}
	const stepIndent = "         "
	line := func(severity doctor.Severity, text string) {
		p.printf("  %s%s  %s\n", paintSeverity(p, severity), strings.Repeat(" ", len(doctor.Fault)-len(severity)), escape(text))
	}
	var shown []doctor.Finding
	for _, path := range paths {
		title := "port " + path.Port
		if path.From != "" {
			title = fmt.Sprintf("from %s to %s", path.From, path.To)
		}
		p.printf("%s\n", p.paint(bold, escape(title)))
		for _, step := range path.Steps {
			if step.Status == doctor.OK {
				line(doctor.OK, step.Message)
			} else if step.Message != "" {
				line("", step.Message)
			}
			for _, f := range step.Findings {
				line(f.Severity, f.Message)
				printEffect(p, stepIndent, f)
				if slices.ContainsFunc(shown, func(g doctor.Finding) bool { return sameRemedy(f, g) && slices.Equal(f.Commands, g.Commands) }) {
					printRemedy(p, stepIndent, "as above", nil)
				} else {
					printRemedy(p, stepIndent, f.Remedy, f.Commands)
				}
				shown = append(shown, f)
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
	printEffect(p, indent, f)
	printRemedy(p, indent, f.Remedy, f.Commands)
}

func printEffect(p *printer, indent string, f doctor.Finding) {
	const shown = 4
	for _, detail := range f.Details[:min(shown, len(f.Details))] {
		p.printf("%salso:   %s\n", indent, escape(detail))
	}
	if len(f.Details) > shown {
		p.printf("%salso:   %d more, which --json lists\n", indent, len(f.Details)-shown)
	}
	p.printf("%seffect: %s\n", indent, escape(f.Effect))
}

func printRemedy(p *printer, indent, remedy string, commands []string) {
	p.printf("%sremedy: %s\n", indent, escape(remedy))
	for i, command := range commands {
		// Of equal commands the last is kept, since a reload or a repair must follow the others.
		if !slices.Contains(commands[i+1:], command) {
			p.printf("%s  %s\n", indent, p.paint(bold, escape(command)))
		}
	}
}

func tally(findings []doctor.Finding) string {
	count := map[doctor.Severity]int{}
	for _, f := range findings {
		count[f.Severity]++
	}
	if count[doctor.Fault] == 0 && slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Unjudged }) {
		return counted(count[doctor.Note], "note") + "; doctor found no certain fault, but cannot judge everything"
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
