package cli

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
)

// listedClient is another client of a Nomad cluster.
type listedClient struct {
	Name        string             `json:"name"`
	Addresses   []netip.Addr       `json:"addresses"`
	Subnets     []netip.Prefix     `json:"subnets"`
	Allocations []listedAllocation `json:"allocations"`

	remotes []model.Remote
}

type listedAllocation struct {
	ContainerID string         `json:"containerID"`
	Network     string         `json:"network"`
	Workload    listedWorkload `json:"workload"`
	Addresses   []netip.Addr   `json:"addresses"`
	Ports       []listedPorts  `json:"ports"`
}

// listClients returns the other clients by name, each with the allocations that pass a filter.
func listClients(cluster model.Cluster, passes func(network string, ports kernel.Ports, addrs []netip.Addr) bool) []listedClient {
	var clients []listedClient
	for _, c := range cluster.Clients {
		listed := listedClient{Name: c.Name, Addresses: c.Addrs, Subnets: c.Subnets, Allocations: []listedAllocation{}}
		for _, a := range cluster.Allocations[c.Key()] {
			if passes(a.Network, a.Ports, a.Addrs) {
				listed.Allocations = append(listed.Allocations, listedAllocation{a.ID, a.Network, listedWorkload(a.Workload), a.Addrs, listPorts(a.Ports)})
				listed.remotes = append(listed.remotes, model.Remote{Allocation: a})
			}
		}
		clients = append(clients, listed)
	}
	slices.SortStableFunc(clients, func(a, b listedClient) int { return strings.Compare(a.Name, b.Name) })
	return clients
}

func printClients(p *printer, clients []listedClient) {
	var rows [][]string
	for _, c := range clients {
		for _, r := range c.remotes {
			var addrs []string
			for _, addr := range r.Addrs {
				addrs = append(addrs, addr.String())
			}
			record := r.Record()
			rows = append(rows, []string{r.Network, attach.WorkloadName(record), r.Workload.Group, record.ShortID(), strings.Join(addrs, ","), formatPorts(r.Ports), c.Name})
		}
	}
	if rows != nil {
		p.printf("\nOn other clients:\n")
		p.table([]string{"NETWORK", "WORKLOAD", "GROUP", "CONTAINER", "ADDRESSES", "PORTS", "CLIENT"}, rows, func(int, int) colour { return plain })
	}
}
