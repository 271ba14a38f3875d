package cli

import (
	"cmp"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/watch"
)

// repairReport is the output of repair --json.
type repairReport struct {
	Mended []mendedFault `json:"mended"`
	Error  string        `json:"error,omitzero"`
}

type mendedFault struct {
	Piece   drift.Piece `json:"piece"`
	Network string      `json:"network,omitzero"`
	Message string      `json:"message"`
}

func newRepairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Restore what running containers need on the host",
		Long: `Restore the rules, published ports, bridges, gateway addresses, sysctls, leases and
records that running containers need, and remove rules that have no owner. It prints
what it mended, and changes nothing on a sound host.

With --watch it stays, sleeps until the kernel reports a change, and mends within a
second. It ends on SIGTERM or SIGINT.`,
		Example: `  gangway repair
  gangway repair --json
  gangway repair --watch`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	stay, asJSON := cmd.Flags().Bool("watch", false, "stay, and repair whenever the host is damaged"), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *stay {
			return keepRepairing(cmd, *asJSON)
		}
		p := newPrinter(cmd.OutOrStdout())
		mended, err := attach.With((*attach.Host).Repair)
		printRepair(p, *asJSON, mended, err)
		return cmp.Or(err, p.err)
	}
	return cmd
}

// keepRepairing outlives a repair that fails: the next one may not.
func keepRepairing(cmd *cobra.Command, asJSON bool) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	out, notes := newPrinter(cmd.OutOrStdout()), newPrinter(cmd.ErrOrStderr())
	return watch.Run(ctx, func(mended []drift.Fault, err error) {
		printRepair(out, asJSON, mended, err)
		if err != nil {
			notes.printf("gangway: %s\n", escapeLines(err.Error()))
		}
	}, func() { notes.printf("watching for damage\n") })
}

func printRepair(p *printer, asJSON bool, mended []drift.Fault, failure error) {
	if asJSON {
		report := repairReport{Mended: []mendedFault{}}
		for _, f := range mended {
			report.Mended = append(report.Mended, mendedFault{f.Piece, f.Network, f.Text})
		}
		if failure != nil {
			report.Error = failure.Error()
		}
		p.err = p.json(report)
		return
	}
	for _, f := range mended {
		p.printf("%s: %s\n", p.paint(green, "mended"), escape(f.Text))
	}
	if len(mended) == 0 && failure == nil {
		p.printf("nothing to mend\n")
	}
}
