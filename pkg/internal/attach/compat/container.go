package compat

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// container is what shows of an attachment that the reference plugins may have made.
type container struct {
	// leased are the addresses whose leases name it, and addresses also has
	// those of its result.
	leased, addresses []netip.Addr
	// veth is set where a link is known to be this attachment's.
	veth *link.Peer
	// inside says that veth was found in CNI_NETNS.
	inside bool
}

// findContainer gathers what the leases, the cached result and the container show.
//
// A link's name proves nothing: after an ADD that failed because the container
// had an eth0, the runtime's DEL must leave that eth0 alone.
func findContainer(h *inventory.Host, plan *store.Plan, call inventory.Call, hints config.Hints) (c container, err error) {
	if call.Role.Parts().Has(config.PartAddress) {
		leased, _ := inventory.LeasedTo(plan, call.Key, hints.LeaseDir) // whoever frees them reports a failure
		c.leased = kernel.Addrs(slices.Concat(slices.Collect(maps.Values(leased))...))
	}
	c.addresses = slices.Concat(c.leased, kernel.Addrs(ipam.InResult(hints.Prev, call.Key.IfName)))
	if !call.Role.Parts().Has(config.PartLink) || len(c.leased) == 0 && hints.Prev == nil {
		return c, nil
	}
	if sandbox, err := link.OpenSandbox(call.Netns); err == nil {
		defer sandbox.Close()
		veth, err := h.Links.PeerOf(sandbox, call.Key.IfName)
		if veth != nil && c.owns(*veth, hints.Prev) {
			c.veth, c.inside = veth, true
		}
		return c, err
	}
	// With no way into the container, its link is looked for on the network's bridge.
	bridge, err := h.Links.Link(hints.Bridge)
	if bridge == nil {
		return c, err
	}
	peers, err := h.Links.Peers()
	if at := slices.IndexFunc(peers, func(p link.Peer) bool { return p.Attrs().MasterIndex == bridge.Attrs().Index && c.owns(p, hints.Prev) }); at >= 0 {
		c.veth = &peers[at]
	}
	return c, err
}

func (c container) owns(p link.Peer, result *types100.Result) bool {
	listed := result != nil && slices.ContainsFunc(result.Interfaces, func(i *types100.Interface) bool {
		return i != nil && i.Sandbox == "" && i.Name == p.Attrs().Name
	})
	return p.OfOtherPlugin() && (listed || slices.ContainsFunc(c.leased, p.Holds))
}

// Check is CHECK for a container that the reference plugins attached: it must still
// have its link and its addresses. It reports false if nothing shows that they did.
func Check(h *inventory.Host, call inventory.Call, name string, hints config.Hints) (known bool, err error) {
	ownsLink := call.Role.Parts().Has(config.PartLink)
	if !call.Role.Parts().Has(config.PartAddress) || h.Links.Exists(call.Key.Name()) {
		return false, nil
	}
	r, err := store.Load(name)
	adopted := err == nil && r.Adopted
	if !errors.Is(err, store.ErrMissing) && !adopted && (err != nil || !ownsLink) {
		return false, nil
	}
	plan, err := h.CurrentPlan()
	if err != nil {
		return false, err
	}
	c, err := findContainer(h, plan, call, hints)
	if err != nil || c.veth == nil && !adopted && (len(c.leased) == 0 || ownsLink && r != nil && r.OwnsLink()) {
		return false, err
	}
	if damage := c.damage(call, hints); damage != "" {
		return true, fmt.Errorf("container %s %s; restart the container", call.Key.ContainerID, damage)
	}
	if hints.RepairOnCheck && hints.LeaseDir != "" && !adopted {
		return true, h.Update(func(tx *inventory.Tx) error { return tx.Audit(hints.LeaseDir, hints.Network) })
	}
	return true, nil
}

func (c container) damage(call inventory.Call, hints config.Hints) string {
	switch {
	case hints.LeaseDir != "" && len(c.leased) == 0:
		return "has no lease in " + hints.LeaseDir
	case !call.Role.Parts().Has(config.PartLink):
		return ""
	case !c.inside:
		return "has no link " + call.Key.IfName + " that leads to this host"
	case c.veth.Attrs().Flags&net.FlagUp == 0 || c.veth.Attrs().MasterIndex == 0:
		return "has its link " + c.veth.Attrs().Name + " down or off the bridge"
	}
	if at := slices.IndexFunc(c.addresses, func(addr netip.Addr) bool { return !c.veth.Holds(addr) }); at >= 0 {
		return "lacks its address " + c.addresses[at].String()
	}
	return ""
}
