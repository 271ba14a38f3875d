package cli

import (
	"context"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/node/drops"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

// dropFilter is the filters of drops. The zero value matches everything.
type dropFilter struct {
	workload, network, policy, direction string
	port                                 portFlag
	within                               addressFlag
	audit                                bool
}

// leftOutReport is a line of drops --json that is no connection.
type leftOutReport struct {
	Time    time.Time `json:"time"`
	LeftOut uint64    `json:"leftOut"`
}

func newDropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drops",
		Short: "Show the connections that policy refuses, as it happens",
		Long: `Print each connection that a policy refuses, and each that an audited policy would:
its client and server, the server's own port, the direction, and the policies that
select the workload. It listens for 10 s, or with --follow until it is interrupted.
For earlier ones, read the log of the watcher or the agent. Filters must all match.`,
		Example: `  gangway drops --follow
  gangway drops --for 1m --workload team-a/db --port 5432
  gangway drops --follow --audit --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var filter dropFilter
	flags := cmd.Flags()
	follow := flags.BoolP("follow", "f", false, "listen until interrupted")
	duration := flags.Duration("for", 10*time.Second, "listen for this long")
	flags.StringVarP(&filter.workload, "workload", "w", "", "only those with an end of this `name`, as ls gives it; * stands for any text")
	flags.StringVarP(&filter.network, "network", "n", "", "only those with an end on the network with this `name`")
	flags.VarP(&filter.within, "address", "a", "only those with an end at this address, or in this subnet")
	flags.VarP(&filter.port, "port", "p", "only those to this port of the server's own, such as 5432 or 53/udp")
	flags.StringVar(&filter.policy, "policy", "", "only those under the policy with this `name`")
	flags.StringVar(&filter.direction, "direction", "", "only those in this `direction`: ingress or egress")
	flags.BoolVar(&filter.audit, "audit", false, "only those that an audited policy would refuse")
	completeFlag(cmd, "workload", func(a attach.Attachment) []string { return []string{attach.WorkloadName(a.Record)} })
	completeFlag(cmd, "network", func(a attach.Attachment) []string { return []string{a.Network.Name} })
	completeFlag(cmd, "address", addressesOf)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		switch {
		case !slices.Contains([]string{"", "ingress", "egress"}, filter.direction):
			return misusef("--direction is %q; give ingress or egress", filter.direction)
		case *duration <= 0:
			return misusef("--for is %s; give a time such as 30s or 5m", *duration)
		case *follow && flags.Changed("for"):
			return misusef("--follow has no end; leave it out, or --for")
		case *follow:
			*duration = 0
		}
		return showDrops(cmd, filter, *duration, *asJSON)
	}
	return cmd
}

// showDrops listens for duration, or with 0 until a signal.
func showDrops(cmd *cobra.Command, filter dropFilter, duration time.Duration, asJSON bool) error {
	listener, err := drops.Listen()
	if err != nil {
		return err
	}
	defer listener.Close()
	if listener.Silent != nil {
		return listener.Silent
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	until := "until interrupted"
	if duration > 0 {
		ctx, stop = context.WithTimeout(ctx, duration)
		defer stop()
		until = "for " + duration.String()
	}
	newPrinter(cmd.ErrOrStderr()).printf("listening for refused connections %s\n", until)

	p := newPrinter(cmd.OutOrStdout())
	show := func(at time.Time, text string, report any) error {
		if asJSON {
			return p.jsonIndented(report, "")
		}
		p.printf("%s %s\n", at.Format(time.TimeOnly), escape(text))
		return p.err
	}
	const most = 100_000 // more than the kernel lets through
	return listener.Run(ctx, drops.Options{
		Limits: drops.Limits{All: most, PerClient: most}, SumUp: time.Second,
		Drop: func(d drops.Drop) error {
			if !filter.matches(d) {
				return nil
			}
			return show(d.Time, d.String(), d)
		},
		LeftOut: func(packets uint64) error {
			now := time.Now()
			return show(now, drops.LeftOut(packets), leftOutReport{now, packets})
		},
	})
}

func (f dropFilter) matches(d drops.Drop) bool {
	either := func(test func(drops.End) bool) bool { return test(d.Client) || test(d.Server) }
	return !slices.Contains([]bool{
		either(func(e drops.End) bool { return files.Matches(f.workload, e.Name) }),
		f.network == "" || either(func(e drops.End) bool { return e.Network == f.network }),
		!f.within.IsValid() || either(func(e drops.End) bool { return f.within.Contains(e.Address) }),
		f.port.number == 0 || f.port.number == d.Server.Port,
		f.port.protocol == 0 || f.port.protocol.String() == d.Protocol,
		f.policy == "" || slices.Contains(d.Policies, f.policy),
		f.direction == "" || f.direction == d.Direction,
		!f.audit || d.Audit,
	}, false)
}
