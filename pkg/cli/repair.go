package cli

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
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
what it mended, and changes nothing on a sound host.`,
		Example: `  gangway repair
  gangway repair --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		p := newPrinter(cmd.OutOrStdout())
		mended, err := attach.With((*attach.Host).Repair)
		printRepair(p, *asJSON, mended, err)
		return cmp.Or(err, p.err)
	}
	return cmd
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
