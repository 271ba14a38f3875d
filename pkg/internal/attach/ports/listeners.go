package ports

import (
	"fmt"
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// refuseListeners fails if a host process listens where want would take its traffic.
func refuseListeners(r *store.Record, want []nat.Element) error {
	for _, protocol := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
		low, high := r.Ports.Span(protocol)
		if high == 0 {
			continue
		}
		all, err := sockets.Listeners(protocol, low, high)
		if err != nil {
			return err
		}
		byPort := map[uint16][]sockets.Listener{}
		for _, l := range all {
			byPort[l.Addr.Port()] = append(byPort[l.Addr.Port()], l)
		}
		for i := 0; i < len(want) && len(all) > 0; i++ {
			b, _ := want[i].Binding()
			for _, l := range byPort[b.Host.Port()] {
				if b.Protocol == protocol && shadows(b.Host.Addr(), l) && !spares(r.Network.Publish, l) {
					return fmt.Errorf("host port %s is in use by %s, listening on %s; pick another port, or set takeOverHostPorts",
						b.Port(), l.Owner(), l.Addr)
				}
			}
		}
	}
	return nil
}

// spares reports whether conditions leave l's address to the host.
func spares(publish config.Publish, l sockets.Listener) bool {
	addr := l.Addr.Addr()
	return !addr.IsUnspecified() && !publish.Conditions(addr.Is6()).Destination.Holds(addr)
}

// shadows reports whether a port published on host would conflict with l, as it
// would for bind(2). A wildcard leaves listeners such as 127.0.0.53 their traffic.
func shadows(host netip.Addr, l sockets.Listener) bool {
	addr := l.Addr.Addr()
	switch {
	case host.Is6() != addr.Is6():
		return l.DualStack
	case host.IsUnspecified():
		return nat.Covers(addr)
	default:
		return addr.IsUnspecified() || addr == host
	}
}
