package cli

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// statusReport is the output of status --json.
type statusReport struct {
	Version string `json:"version"`
	// Daemons are the watcher and the agents that run.
	Daemons  []listedDaemon  `json:"daemons"`
	Networks []listedNetwork `json:"networks"`
	Policies []policySource  `json:"policies"`
	// Audited are the policies that change no verdict.
	Audited []policySource `json:"auditedPolicies"`
	// PolicyProblem says why the policies on disk are not the ones in force.
	PolicyProblem string `json:"policyProblem"`
	// Peers is null where no agent probes any.
	Peers *listedPeers `json:"peers"`
}

type listedDaemon struct {
	Name     daemon.Name `json:"name"`
	Version  string      `json:"version"`
	Ready    bool        `json:"ready"`
	Problems []string    `json:"problems"`
}

// policySource is the policies in force that came from one place.
type policySource struct {
	Source string   `json:"source"`
	Names  []string `json:"names"`
}

type listedPeers struct {
	Answering int          `json:"answering"`
	Lost      int          `json:"lost"`
	Losses    []listedLoss `json:"losses"`
}

type listedLoss struct {
	Node   string        `json:"node"`
	Subnet netip.Prefix  `json:"subnet"`
	Cause  overlay.Cause `json:"cause"`
}

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Sum up gangway on this host, in a few lines",
		Long: `Print the release, whether the watcher or an agent runs, the networks and their
free addresses, the policies in force and where they came from, and which peers
answer. It looks for no faults: that is the job of gangway doctor.`,
		Example: `  gangway status
  gangway status --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report, err := attach.With(readStatus)
		if err != nil {
			return err
		}
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			return p.json(report)
		}
		printStatus(p, report)
		return p.err
	}
	return cmd
}

func readStatus(h *attach.Host) (statusReport, error) {
	networks, networksErr := readNetworks(h)
	daemons, daemonsErr := daemon.Running()
	inForce, policiesErr := h.PoliciesInForce()
	peers, probed, peersErr := overlay.Probed()

	report := statusReport{Version: version.Version, Daemons: []listedDaemon{}, Networks: networks.Networks, PolicyProblem: inForce.Problem}
	for _, d := range daemons {
		problems := append([]string{}, d.Problems...)
		for _, name := range slices.Sorted(maps.Keys(d.Warnings)) {
			problems = append(problems, d.Warnings[name].Message)
		}
		report.Daemons = append(report.Daemons, listedDaemon{d.Name, d.Version, len(d.Problems) == 0, problems})
	}
	report.Policies, report.Audited = policySources(inForce.BySource), policySources(inForce.Audited)
	if probed {
		report.Peers = &listedPeers{peers.Answering, peers.Lost, []listedLoss{}}
		for _, loss := range peers.Losses {
			report.Peers.Losses = append(report.Peers.Losses, listedLoss{loss.Node, loss.Subnet, loss.Cause})
		}
	}
	return report, errors.Join(networksErr, daemonsErr, policiesErr, peersErr)
}

func policySources(bySource map[string][]string) []policySource {
	sources := []policySource{}
	for _, source := range slices.Sorted(maps.Keys(bySource)) {
		sources = append(sources, policySource{source, bySource[source]})
	}
	return sources
}

// mostShown bounds each list of status, so that it fits one screen. --json has them whole.
const mostShown = 5

func printStatus(p *printer, report statusReport) {
	section := func(title, none string, lines []string) {
		if len(lines) == 0 {
			lines = []string{none}
		}
		for _, line := range shortened(lines) {
			p.printf("%-10s%s\n", title, escape(line))
			title = ""
		}
	}
	section("release", report.Version, nil)
	section("daemon", "neither the watcher nor an agent runs, so a flush lasts until the next ADD", daemonLines(report))
	section("networks", "none", networkLines(report.Networks))
	section("policies", "none", policyLines(report.PolicyProblem, report.Policies))
	if len(report.Audited) > 0 {
		section("audited", "", policyLines("", report.Audited))
	}
	if report.Peers != nil {
		section("peers", "", peerLines(*report.Peers))
	}
}

func shortened(items []string) []string {
	if len(items) <= mostShown {
		return items
	}
	return append(slices.Clone(items[:mostShown-1]), fmt.Sprintf("and %d more", len(items)-mostShown+1))
}

func daemonLines(report statusReport) (lines []string) {
	for _, d := range report.Daemons {
		line := fmt.Sprintf("the %s runs", d.Name)
		if d.Version != report.Version {
			line += ", as release " + d.Version
		}
		if !d.Ready {
			line += ", and is not ready"
		}
		if len(d.Problems) > 0 {
			line += ": " + strings.Join(d.Problems, "; ")
		}
		lines = append(lines, line)
	}
	return lines
}

func networkLines(networks []listedNetwork) (lines []string) {
	for _, n := range networks {
		parts := []string{fmt.Sprintf("%s: %d attached", n.Name, n.Attachments)}
		for _, s := range n.Subnets {
			if s.Free != nil {
				parts = append(parts, fmt.Sprintf("%s free in %s", freeText(s.Free), s.Subnet))
			}
		}
		lines = append(lines, strings.Join(shortened(parts), ", "))
	}
	return lines
}

func policyLines(problem string, sources []policySource) (lines []string) {
	if problem != "" {
		lines = append(lines, problem)
	}
	for _, p := range sources {
		lines = append(lines, fmt.Sprintf("%s, from %s", strings.Join(shortened(p.Names), ", "), p.Source))
	}
	return lines
}

func peerLines(peers listedPeers) []string {
	lines := []string{fmt.Sprintf("%d of %d subnets answer", peers.Answering, peers.Answering+peers.Lost)}
	for _, loss := range peers.Losses {
		lines = append(lines, fmt.Sprintf("%s (%s) does not: %s; see gangway doctor", loss.Node, loss.Subnet, loss.Cause))
	}
	return lines
}
