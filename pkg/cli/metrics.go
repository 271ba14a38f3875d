package cli

import (
	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
)

func newMetricsCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "metrics",
		Short: "Print traffic, addresses and failures for Prometheus",
		Long: `Print each workload's traffic and policy drops, the used and free addresses, and the counts
of failures, reclaims and repairs, in Prometheus's text format. It holds up no ADD.`,
		Example: `  gangway metrics
  cd /var/lib/node_exporter && gangway metrics >gangway.new && mv gangway.new gangway.prom`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			page, err := attach.With(metrics.Collect)
			if err != nil {
				return err
			}
			p := newPrinter(cmd.OutOrStdout())
			p.printf("%s", page)
			return p.err
		},
	}
}
