package link

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// RecallPorts sets n's port settings to those that its veths, among links, have
// in the kernel. One isolated port is enough to keep the network isolated.
func (h *Host) RecallPorts(n *config.Network, links []netlink.Link) error {
	for _, veth := range links {
		name := Owner(veth).Network.Name
		if !kernel.IsName(veth.Attrs().Name) || name != n.Name && name != "" || Unfinished(veth) || h.Name(veth.Attrs().MasterIndex) != n.Bridge {
			continue
		}
		details, err := h.details(veth.Attrs().Index)
		if errors.Is(err, unix.ENODEV) {
			continue
		} else if err != nil {
			return fmt.Errorf("look up %s: %w", veth.Attrs().Name, err)
		}
		port := details.Get(nl.IFLA_INFO_SLAVE_DATA)
		n.Link.Hairpin = port.Get(nl.IFLA_BRPORT_MODE).Number() != 0
		if port.Get(nl.IFLA_BRPORT_ISOLATED).Number() != 0 && !n.Isolated() {
			n.Link.PortIsolation = true
		}
	}
	return nil
}
