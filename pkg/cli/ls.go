package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// lsReport is the output of ls --json.
type lsReport struct {
	Attachments []listedAttachment `json:"attachments"`
	// Clients is absent outside a Nomad cluster.
	Clients []listedClient `json:"clients,omitempty"`
}

type listedAttachment struct {
	ContainerID string         `json:"containerID"`
	IfName      string         `json:"ifName"`
	Network     string         `json:"network"`
	Workload    listedWorkload `json:"workload"`
	Addresses   []netip.Prefix `json:"addresses"`
	Ports       []listedPorts  `json:"ports"`
	HostLink    string         `json:"hostLink"`
	Netns       string         `json:"netns"`
	Created     *time.Time     `json:"created"`
	State       attach.Life    `json:"state"`
	Policies    []string       `json:"policies"`
	Audited     []string       `json:"auditedPolicies"`
	Drops       listedDrops    `json:"drops"`
}

type listedDrops struct {
	Ingress uint64 `json:"ingress"`
	Egress  uint64 `json:"egress"`
}

type listedWorkload struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Group     string `json:"group"`
}

type listedPorts struct {
	Protocol      string     `json:"protocol"`
	HostIP        netip.Addr `json:"hostIP"`
	HostPort      uint16     `json:"hostPort"`
	ContainerPort uint16     `json:"containerPort"`
	Count         uint16     `json:"count"`
}

func newLsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Aliases: []string{"list", "ps"},
		Short:   "List attachments, with their addresses and published ports",
		Long: `List each attachment, oldest first, with its network, workload, addresses, published
ports and age, and whether its container is alive. On a host with policies, list those
that select it, and the packets that they dropped as ingress/egress. Filters must all match.
In a Nomad cluster, list the allocations on the other clients too.`,
		Example: `  gangway ls
  gangway ls --port 8080
  gangway ls --network mynet --json
  gangway ls --address 172.22.0.5`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	var port portFlag
	var within addressFlag
	network := cmd.Flags().StringP("network", "n", "", "only those on the network with this `name`")
	cmd.Flags().VarP(&port, "port", "p", "only those that publish this host port, such as 8080 or 53/udp")
	cmd.Flags().VarP(&within, "address", "a", "only those with this address, or one in this subnet")
	completeFlag(cmd, "network", func(a attach.Attachment) []string { return []string{a.Network.Name} })
	completeFlag(cmd, "port", firstHostPorts)
	completeFlag(cmd, "address", addressesOf)
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		view, err := attach.With((*attach.Host).View)
		if err != nil {
			return err
		}
		passes := func(on string, ports kernel.Ports, addrs []netip.Addr) bool {
			return (*network == "" || on == *network) &&
				(port.number == 0 || slices.ContainsFunc(ports, port.within)) &&
				(!within.IsValid() || slices.ContainsFunc(addrs, within.Contains))
		}
		listed := slices.DeleteFunc(view.Attachments, func(a attach.Attachment) bool { return !passes(a.Network.Name, a.Ports, kernel.Addrs(a.Addresses)) })
		cluster, clusterErr := attach.With((*attach.Host).Cluster)
		clients := listClients(cluster, passes)
		statuses, err := attach.With(func(h *attach.Host) (map[string]attach.PolicyStatus, error) { return h.Policies(listed...) })
		if err != nil {
			return err
		}
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			report := newLsReport(listed, statuses)
			report.Clients = clients
			p.err = p.json(report)
		} else {
			printAttachments(p, listed, statuses, time.Now())
			printClients(p, clients)
		}
		if len(view.Unreadable) > 0 {
			return fmt.Errorf("a newer gangway wrote the records of %s, which are left out; install that release again", strings.Join(view.Unreadable, ", "))
		}
		return cmp.Or(p.err, clusterErr)
	}
	return cmd
}

func newLsReport(attachments []attach.Attachment, statuses map[string]attach.PolicyStatus) lsReport {
	report := lsReport{Attachments: []listedAttachment{}}
	for _, a := range attachments {
		listed := listedAttachment{
			ContainerID: a.ContainerID, IfName: a.IfName, Network: a.Network.Name, Workload: listedWorkload(a.Workload),
			Addresses: []netip.Prefix{}, Ports: listPorts(a.Ports), Netns: a.Sandbox.Path, State: a.Life,
		}
		status := statuses[a.Name]
		listed.Policies, listed.Audited = policyNames(status)
		listed.Drops = listedDrops{status.Drops[policy.Ingress], status.Drops[policy.Egress]}
		if !a.Created.IsZero() {
			listed.Created = &a.Created
		}
		if a.Parts.Has(config.PartLink) {
			listed.HostLink = a.Name
		}
		for _, held := range a.Addresses {
			listed.Addresses = append(listed.Addresses, held.Prefix)
		}
		report.Attachments = append(report.Attachments, listed)
	}
	return report
}

func listPorts(ports kernel.Ports) []listedPorts {
	listed := []listedPorts{}
	for _, run := range ports {
		listed = append(listed, listedPorts{run.Protocol.String(), run.HostIP, run.HostPort, run.ContainerPort, run.Count})
	}
	return listed
}

func printAttachments(p *printer, attachments []attach.Attachment, statuses map[string]attach.PolicyStatus, now time.Time) {
	header := []string{"NETWORK", "WORKLOAD", "CONTAINER", "ADDRESSES", "PORTS", "AGE", "STATE"}
	grouped := slices.ContainsFunc(attachments, func(a attach.Attachment) bool { return a.Workload.Group != "" })
	if grouped {
		header = slices.Insert(header, 2, "GROUP")
	}
	stateColumn := len(header) - 1
	if len(statuses) > 0 {
		header = append(header, "POLICIES", "DROPPED")
	}
	var rows [][]string
	for _, a := range attachments {
		id := cmp.Or(a.ShortID(), a.Name)
		row := []string{a.Network.Name, attach.WorkloadName(a.Record), id, strings.Join(addressesOf(a), ","), formatPorts(a.Ports), age(a.Created, now), string(a.Life)}
		if grouped {
			row = slices.Insert(row, 2, a.Workload.Group)
		}
		if status, ok := statuses[a.Name]; ok {
			names, audited := policyNames(status)
			for _, name := range audited {
				names = append(names, name+"(audit)")
			}
			row = append(row, strings.Join(names, ","), fmt.Sprintf("%d/%d", status.Drops[policy.Ingress], status.Drops[policy.Egress]))
		}
		rows = append(rows, row)
	}
	p.table(header, rows, func(row, column int) colour {
		if column != stateColumn {
			return plain
		}
		return map[attach.Life]colour{attach.Alive: green, attach.Dead: red, attach.Elsewhere: yellow, attach.Waiting: yellow}[attachments[row].Life]
	})
}

func policyNames(status attach.PolicyStatus) (enforced, audited []string) {
	enforced, audited = []string{}, []string{}
	for _, p := range status.Selecting {
		if p.Audited() {
			audited = append(audited, p.Name)
		} else {
			enforced = append(enforced, p.Name)
		}
	}
	return append(enforced, status.NetworkPolicies...), audited
}

func addressesOf(a attach.Attachment) []string {
	var addresses []string
	for _, held := range a.Addresses {
		addresses = append(addresses, held.Prefix.Addr().String())
	}
	return addresses
}

// formatPorts writes runs as Docker does, but once for all of their protocols:
// 8000-8009->80-89/tcp+udp.
func formatPorts(ports kernel.Ports) string {
	ports = slices.Clone(ports)
	slices.SortStableFunc(ports, func(a, b kernel.PortRun) int { return cmp.Compare(a.HostPort, b.HostPort) })
	var texts []string
	written := map[string]int{}
	for _, run := range ports {
		span := func(first uint16) string {
			if run.Count > 1 {
				return fmt.Sprintf("%d-%d", first, first+run.Count-1)
			}
			return strconv.Itoa(int(first))
		}
		text := span(run.HostPort) + "->" + span(run.ContainerPort)
		if run.HostIP.Is6() {
			text = fmt.Sprintf("[%s]:%s", run.HostIP, text)
		} else if run.HostIP.IsValid() {
			text = fmt.Sprintf("%s:%s", run.HostIP, text)
		}
		if at, ok := written[text]; ok {
			texts[at] += "+" + run.Protocol.String()
		} else {
			written[text], texts = len(texts), append(texts, text+"/"+run.Protocol.String())
		}
	}
	return strings.Join(texts, ",")
}

// age uses the largest unit that gives at least two.
func age(created, now time.Time) string {
	const day = 24 * time.Hour
	switch d := max(now.Sub(created), 0); {
	case created.IsZero():
		return ""
	case d >= 2*day:
		return fmt.Sprintf("%dd", d/day)
	case d >= 2*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	case d >= 2*time.Minute:
		return fmt.Sprintf("%dm", d/time.Minute)
	default:
		return fmt.Sprintf("%ds", d/time.Second)
	}
}
