package cli

import (
	"cmp"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// removalReport is the output of gc --json and detach --json.
type removalReport struct {
	DryRun      bool                `json:"dryRun"`
	Attachments []removedAttachment `json:"attachments"`
	Error       string              `json:"error"`
}

type removedAttachment struct {
	ContainerID string         `json:"containerID"`
	IfName      string         `json:"ifName"`
	Network     string         `json:"network"`
	Addresses   []netip.Prefix `json:"addresses"`
}

func newGCCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Reclaim the addresses and ports of containers that are gone",
		Long: `Reclaim the addresses, ports and records of attachments whose network namespace is
gone, on every network. Running containers are never touched.

gangway does this by itself when an address or a port is wanted. After gc, a container
that returns with the same ID may get another address.`,
		Example: `  gangway gc --dry-run
  gangway gc`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dryRun, asJSON := cmd.Flags().Bool("dry-run", false, "only list what would be reclaimed"), jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		dead, err := attach.With(func(h *attach.Host) ([]*store.Record, error) { return h.Reclaim("", *dryRun) })
		p := newPrinter(cmd.OutOrStdout())
		switch {
		case *asJSON:
			p.err = p.json(newRemovalReport(dead, *dryRun, err))
		case len(dead) == 0 && err == nil:
			p.printf("nothing to reclaim\n")
		case *dryRun:
			printRemoved(p, "would reclaim", dead)
		default:
			printRemoved(p, "reclaimed", dead)
		}
		return cmp.Or(err, p.err)
	}
	return cmd
}

func newDetachCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "detach ID",
		Short: "Remove a container's attachments, even if it is running",
		Long: `Remove a container's links, addresses and published ports, as a DEL would. A container
that is still running loses its network.

ID is a container ID, a prefix of four or more characters that fits only one, or the name
of a host veth. A word that is also another job's or pod's name is refused.`,
		Example:           `  gangway detach 3f9a1c2e`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: fromAttachments(func(a attach.Attachment) []string { return []string{cmp.Or(a.ShortID(), a.Name)} }),
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		removed, err := attach.With(func(h *attach.Host) ([]*store.Record, error) { return h.Detach(args[0]) })
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			p.err = p.json(newRemovalReport(removed, false, err))
		} else {
			printRemoved(p, "detached", removed)
		}
		return cmp.Or(err, p.err)
	}
	return cmd
}

func newRemovalReport(records []*store.Record, dryRun bool, failure error) removalReport {
	report := removalReport{dryRun, []removedAttachment{}, errorText(failure)}
	for _, r := range records {
		removed := removedAttachment{r.ContainerID, r.IfName, r.Network.Name, []netip.Prefix{}}
		for _, a := range r.Addresses {
			removed.Addresses = append(removed.Addresses, a.Prefix)
		}
		report.Attachments = append(report.Attachments, removed)
	}
	return report
}

func printRemoved(p *printer, verb string, records []*store.Record) {
	for _, r := range records {
		p.printf("%s %s", verb, escape(r.String()))
		for _, a := range r.Addresses {
			p.printf(" %s", a.Prefix.Addr())
		}
		p.printf("\n")
	}
}
