package cli

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// networksReport is the output of networks --json.
type networksReport struct {
	Networks []listedNetwork `json:"networks"`
}

type listedNetwork struct {
	Name          string         `json:"name"`
	Bridge        string         `json:"bridge"`
	IngressPolicy config.Policy  `json:"ingressPolicy"`
	Attachments   int            `json:"attachmentCount"`
	Subnets       []listedSubnet `json:"subnets"`
}

type listedSubnet struct {
	Subnet  netip.Prefix `json:"subnet"`
	Gateway netip.Addr   `json:"gateway"`
	Used    uint64       `json:"used"`
	Free    *uint64      `json:"free"`
}

func newNetworksCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "networks",
		Short: "List networks, with their used and free addresses",
		Long: `List each network that has had a container since the host started: its subnets,
bridge and ingressPolicy, and how many addresses are used and free.`,
		Example: `  gangway networks
  gangway networks --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		report, err := attach.With(readNetworks)
		if err != nil {
			return err
		}
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			return p.json(report)
		}
		printNetworks(p, report.Networks)
		return p.err
	}
	return cmd
}

func readNetworks(h *attach.Host) (networksReport, error) {
	report := networksReport{Networks: []listedNetwork{}}
	view, err := h.View()
	if err != nil {
		return report, err
	}
	for _, n := range view.Networks {
		usages, err := view.Usage(n)
		if err != nil {
			return report, err
		}
		listed := listedNetwork{n.Name, n.Bridge, n.Firewall.Policy, len(view.On(n)), []listedSubnet{}}
		for _, u := range usages {
			subnet := listedSubnet{Subnet: u.Prefix, Gateway: u.Gateway, Used: u.Used}
			if u.Counted {
				subnet.Free = &u.Free
			}
			listed.Subnets = append(listed.Subnets, subnet)
		}
		report.Networks = append(report.Networks, listed)
	}
	slices.SortStableFunc(report.Networks, func(a, b listedNetwork) int { return strings.Compare(a.Name, b.Name) })
	return report, nil
}

func printNetworks(p *printer, networks []listedNetwork) {
	var rows [][]string
	for _, n := range networks {
		if len(n.Subnets) == 0 {
			rows = append(rows, []string{n.Name, "", n.Bridge, string(n.IngressPolicy)})
		}
		for _, s := range n.Subnets {
			rows = append(rows, []string{n.Name, s.Subnet.String(), n.Bridge, string(n.IngressPolicy), strconv.FormatUint(s.Used, 10), freeText(s.Free)})
		}
	}
	p.table([]string{"NETWORK", "SUBNET", "BRIDGE", "POLICY", "USED", "FREE"}, rows, nil)
}

// freeText is empty for a count that is not known.
func freeText(free *uint64) string {
	const billion = 1_000_000_000
	switch {
	case free == nil:
		return ""
	case *free > billion:
		return ">1e9"
	default:
		return strconv.FormatUint(*free, 10)
	}
}
