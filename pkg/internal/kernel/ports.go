package kernel

import (
	"cmp"
	"iter"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Ports is a list of published ports with its runs folded.
type Ports []PortRun

// PortRun is Count ports that rise together on both sides.
type PortRun struct {
	Protocol      config.Protocol `json:"protocol"`
	HostIP        netip.Addr      `json:"hostIP,omitzero"`
	HostPort      uint16          `json:"hostPort"`
	ContainerPort uint16          `json:"containerPort"`
	Count         uint16          `json:"count"`
}

func (r PortRun) at(i uint16) config.Port {
	return config.Port{Protocol: r.Protocol, HostIP: r.HostIP, HostPort: r.HostPort + i, ContainerPort: r.ContainerPort + i}
}

// FoldPorts sorts ports and folds their runs.
func FoldPorts(ports []config.Port) Ports {
	ports = slices.Clone(ports)
	slices.SortFunc(ports, func(a, b config.Port) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), a.HostIP.Compare(b.HostIP), cmp.Compare(a.HostPort, b.HostPort))
	})
	var runs Ports
	for _, p := range ports {
		if last := len(runs) - 1; last >= 0 && runs[last].at(runs[last].Count) == p {
			runs[last].Count++
		} else {
			runs = append(runs, PortRun{p.Protocol, p.HostIP, p.HostPort, p.ContainerPort, 1})
		}
	}
	return runs
}

// All yields each port.
func (p Ports) All() iter.Seq[config.Port] {
	return func(yield func(config.Port) bool) {
		for _, run := range p {
			for i := range run.Count {
				if !yield(run.at(i)) {
					return
				}
			}
		}
	}
}

// Span returns the lowest and highest host port of a protocol, or zeros.
func (p Ports) Span(protocol config.Protocol) (low, high uint16) {
	for _, run := range p {
		if run.Protocol == protocol {
			low, high = min(cmp.Or(low, run.HostPort), run.HostPort), max(high, run.HostPort+run.Count-1)
		}
	}
	return low, high
}
