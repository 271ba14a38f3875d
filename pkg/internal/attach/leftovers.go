package attach

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// What gangway has made and the host no longer needs. It goes before the rules that guard it.

// noteGateways notes the gateways on gangway's own links, in case the plan has lost them.
func noteGateways(tx *inventory.Tx, want model.Host, facts model.Facts) {
	for _, n := range want.Networks {
		for _, gateway := range n.Gateways() {
			if facts.Links[n.HostLink()].Made {
				tx.Plan.Undo.NoteGateway(n.Network, gateway)
			}
		}
	}
}

// removeOldGateways takes the gateways that no network has off their links. One
// stays for good if another plugin's container may use it, as after a node went back
// to the reference plugins.
func removeOldGateways(tx *inventory.Tx, want model.Host) (errs error) {
	others := sync.OnceValues(tx.OthersAddresses)
	remove := func(g store.Gateway) error {
		held, err := others()
		if err != nil || slices.ContainsFunc(held[g.Bridge], g.Address.Contains) {
			return err
		}
		routed, err := tx.Links.Link(g.Link)
		if routed == nil {
			return err
		}
		return tx.Links.RemoveAddress(routed, g.Address)
	}
	tx.Plan.Undo.Gateways = slices.DeleteFunc(tx.Plan.Undo.Gateways, func(g store.Gateway) bool {
		if want.HasGateway(g.Link, g.Address) {
			return false
		}
		err := remove(g)
		errs = errors.Join(errs, err)
		return err == nil
	})
	return errs
}

// stopForwarding turns gangway's forwarding off in a family that no network needs it in.
func stopForwarding(want model.Host) (errs error) {
	for _, ipv6 := range []bool{false, true} {
		if !want.Forwards(ipv6) {
			errs = errors.Join(errs, link.StopForwarding(ipv6))
		}
	}
	return errs
}

// verifyLoopback checks that 127.0.0.1 can reach a part's ports. Its mends note what
// they turn on. Mend them only once the network's rules, with their guard, are in place.
func verifyLoopback(tx *inventory.Tx, part model.Part) (faults []drift.Fault) {
	n, undo := part.Network, &tx.Plan.Undo
	if n.Spared {
		return nil
	}
	for _, name := range part.Loopback {
		off := link.VerifyLoopback(n, name)
		// On the LAN, a setting that was on before is the operator's. Another plugin's own link goes with its container.
		if mine := n.Bridge != "" && (len(off) > 0 || !n.LAN() || link.OpenedLoopback(name)); mine && !slices.Contains(undo.Loopback, name) {
			undo.Loopback = append(undo.Loopback, name)
			_ = tx.SavePlan() // with a full /run, a later diff notes it
		}
		faults = append(faults, off...)
	}
	return faults
}

// closeLoopback turns route_localnet off where no port needs it, unless someone else on the link may.
func closeLoopback(tx *inventory.Tx, want model.Host) (errs error) {
	tx.Plan.Undo.Loopback = slices.DeleteFunc(tx.Plan.Undo.Loopback, func(name string) bool {
		if slices.ContainsFunc(want.Parts, func(p model.Part) bool { return slices.Contains(p.Loopback, name) }) {
			return false
		}
		inUse, err := othersMayNeedLoopback(tx, name)
		if err == nil && !inUse {
			err = link.CloseLoopback(name)
		}
		errs = errors.Join(errs, err)
		return err == nil
	})
	return errs
}

func othersMayNeedLoopback(tx *inventory.Tx, bridge string) (bool, error) {
	others, err := tx.OthersPorts(bridge)
	if len(others) == 0 {
		return false, err
	}
	found, _ := reference.Find(tx.Ruleset, config.PartPorts) // the diff that removes them reports a failure
	return len(found) > 0, nil
}

// verifyStrayLinks finds gangway's links that nothing needs: ifb links whose veth has
// gone, VLAN links that no network has its gateway on, and empty bridges of no network.
func verifyStrayLinks(tx *inventory.Tx, want model.Host) ([]drift.Fault, error) {
	links, err := tx.Links.Links()
	if err != nil {
		return nil, err
	}
	names, err := tx.Links.StrayVLANs(links, want.Networks)
	var faults []drift.Fault
	stray := func(noun, name string) {
		faults = append(faults, drift.Fault{
			Piece: drift.Link, Minor: true, Text: fmt.Sprintf("%s %s has no owner", noun, name),
			Done: fmt.Sprintf("deleted the unused %s %s", noun, name), Mend: func() error { return tx.Links.Delete(name) },
		})
	}
	for _, name := range names {
		stray("link", name)
	}
	for _, l := range links {
		name, index := l.Attrs().Name, l.Attrs().Index
		switch veth := link.IFBOwner(name); {
		case veth != "" && l.Type() == "ifb" && !tx.Links.Exists(veth):
			stray("link", name)
		case !link.Own(l), slices.ContainsFunc(want.Networks, func(n *kernel.Network) bool { return n.Bridge == name }):
		case !slices.ContainsFunc(links, func(port netlink.Link) bool { return port.Attrs().MasterIndex == index }):
			stray("bridge", name)
		}
	}
	return faults, err
}
