package attach

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/attach/compat/reference"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/firewall"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// foreign is what shows of an attachment that the reference plugins may have made.
type foreign struct {
	// leased are the addresses whose leases name it, and addresses also has
	// those of its result.
	leased, addresses []netip.Addr
	// veth is set where a link is known to be this attachment's.
	veth *link.Peer
	// inside says that veth was found in CNI_NETNS.
	inside bool
}

func hostAddress(addr netip.Addr) state.Address {
	return state.Address{Prefix: netip.PrefixFrom(addr, addr.BitLen())}
}

// foreignAddresses returns those of other plugins' containers on a bridge.
func (h *Host) foreignAddresses(name string) (held []netip.Addr, err error) {
	bridge, err := h.links.Link(name)
	if bridge == nil {
		return nil, err
	}
	peers, err := h.links.Peers()
	for _, p := range peers {
		if p.Foreign() && p.Attrs().MasterIndex == bridge.Attrs().Index {
			held = append(held, p.Addresses...)
		}
	}
	return held, err
}

// leasedTo returns the addresses leased to key in each folder that may have some.
func (h *Host) leasedTo(key state.Key, hints config.Hints) (map[string][]netip.Addr, error) {
	dirs := maps.Clone(h.plan.LeaseDirs)
	dirs[hints.LeaseDir] = hints.Network
	delete(dirs, "")
	var errs error
	leased := map[string][]netip.Addr{}
	for dir := range dirs {
		leases, err := h.leasesIn(dir, false)
		if err != nil {
			errs = errors.Join(errs, err)
			continue
		}
		all, err := leases.All()
		errs = errors.Join(errs, err)
		for addr, lease := range all {
			if lease.Names(key) {
				leased[dir] = append(leased[dir], addr)
			}
		}
	}
	return leased, errs
}

// traceForeign gathers what the leases, the cached result and the container show.
//
// A link's name proves nothing: after an ADD that failed because the container
// had an eth0, the runtime's DEL must leave that eth0 alone.
func (h *Host) traceForeign(call Call, hints config.Hints) (f foreign, err error) {
	if call.Role.Parts().Has(config.PartAddress) {
		leased, _ := h.leasedTo(call.Key, hints) // whoever frees them reports a failure
		f.leased = slices.Concat(slices.Collect(maps.Values(leased))...)
	}
	f.addresses = slices.Clone(f.leased)
	for _, a := range ContainerAddresses(hints.Prev, call.Key.IfName) {
		f.addresses = append(f.addresses, a.Prefix.Addr())
	}
	if !call.Role.Parts().Has(config.PartLink) || len(f.leased) == 0 && hints.Prev == nil {
		return f, nil
	}
	if sandbox, err := link.OpenSandbox(call.Netns); err == nil {
		defer sandbox.Close()
		veth, err := h.links.PeerOf(sandbox, call.Key.IfName)
		if veth != nil && f.owns(*veth, hints.Prev) {
			f.veth, f.inside = veth, true
		}
		return f, err
	}
	// With no way into the container, its link is looked for on the network's bridge.
	bridge, err := h.links.Link(hints.Bridge)
	if bridge == nil {
		return f, err
	}
	peers, err := h.links.Peers()
	if at := slices.IndexFunc(peers, func(p link.Peer) bool { return p.Attrs().MasterIndex == bridge.Attrs().Index && f.owns(p, hints.Prev) }); at >= 0 {
		f.veth = &peers[at]
	}
	return f, err
}

func (f foreign) owns(p link.Peer, result *types100.Result) bool {
	listed := result != nil && slices.ContainsFunc(result.Interfaces, func(i *types100.Interface) bool {
		return i != nil && i.Sandbox == "" && i.Name == p.Attrs().Name
	})
	return p.Foreign() && (listed || slices.ContainsFunc(f.leased, p.Holds))
}

// removeForeign removes the parts of an attachment that the reference plugins
// made. r is its record, or nil. The leases stay for the caller to free last.
func (h *Host) removeForeign(call Call, hints config.Hints, r *state.Record) error {
	parts := call.Role.Parts() & networked
	if r != nil {
		parts &^= r.Parts
	}
	if parts == 0 || r == nil && h.links.Exists(call.Key.Name()) {
		return nil
	}
	if parts.Has(config.PartLink) {
		parts = networked // as with gangway's own, the link takes the rest with it
	}
	return h.writing(func() error {
		f, err := h.traceForeign(call, hints)
		if err != nil {
			return err
		}
		if f.veth != nil && parts.Has(config.PartLink) {
			if err := h.links.Delete(f.veth.Attrs().Name); err != nil {
				return err
			}
		}
		own, err := h.leftoversOf(f, call.Key, hints.Network, parts)
		if err == nil && parts.Has(config.PartFirewall) {
			err = firewall.ReleaseAddresses(h.reader, h.plan, f.addresses)
		}
		return errors.Join(err, h.removeLeftovers(own))
	})
}

// leftoversOf picks out one attachment's rules. Some name no container, and some
// no network, so those go by address: one of its own, or one that nobody has.
func (h *Host) leftoversOf(f foreign, key state.Key, network string, parts config.Parts) ([]reference.Leftover, error) {
	all := h.leftovers(parts)
	if len(all) == 0 {
		return nil, nil
	}
	peers, err := h.links.Peers()
	if err != nil {
		return nil, err
	}
	vacant := func(addr netip.Addr) bool {
		life, _ := h.lifeOfLeftover(reference.Leftover{Addr: addr}, peers, nil)
		return life == Dead
	}
	var own, accepts []reference.Leftover
	addresses := slices.Clone(f.addresses)
	for _, l := range all {
		switch {
		case l.Part == config.PartFirewall:
			accepts = append(accepts, l)
		case l.Link != "" && h.links.Exists(l.Link):
		case l.Of(network, key), l.ContainerID == key.ContainerID && (slices.Contains(f.addresses, l.Addr) || vacant(l.Addr)):
			if own = append(own, l); l.Addr.IsValid() && vacant(l.Addr) {
				addresses = append(addresses, l.Addr)
			}
		}
	}
	return append(own, slices.DeleteFunc(accepts, func(l reference.Leftover) bool { return !slices.Contains(addresses, l.Addr) })...), nil
}

// removeAdopted is removeForeign for GC and detach, which have only the record.
func (h *Host) removeAdopted(r *state.Record, role config.Role, bridge string) error {
	return h.writing(func() error {
		for _, n := range h.plan.Networks {
			if bridge == "" && n.Name == r.Network.Name {
				bridge = n.Bridge
			}
		}
		return h.removeForeign(Call{Role: role, Key: r.Key}, config.Hints{Network: r.Network.Name, Bridge: bridge, LeaseDir: r.LeaseDir}, r)
	})
}

// collectLeftovers is GC for the rules of a network's containers that hold no
// lease, as when another IPAM plugin served them. With no list it takes the dead.
func (h *Host) collectLeftovers(role config.Role, hints config.Hints) error {
	if !role.Parts().Has(networked) {
		return nil
	}
	return h.writing(func() error {
		all := h.leftovers(networked)
		if len(all) == 0 {
			return nil
		}
		peers, err := h.links.Peers()
		if err != nil {
			return err
		}
		dead := func(l reference.Leftover) bool {
			life, _ := h.lifeOfLeftover(l, peers, h.plan.Networks)
			return life == Dead
		}
		var named, unnamed []reference.Leftover
		for _, l := range all {
			listed := slices.ContainsFunc(hints.Valid, func(v types.GCAttachment) bool {
				return l.ContainerID == v.ContainerID || l.Of(hints.Network, state.Key{ContainerID: v.ContainerID, IfName: v.IfName})
			})
			if l.Network == hints.Network && !listed && (hints.Valid != nil || dead(l)) {
				named = append(named, l)
			} else if l.Network == "" && !listed {
				unnamed = append(unnamed, l)
			}
		}
		unnamed = slices.DeleteFunc(unnamed, func(l reference.Leftover) bool {
			if l.Link != "" {
				return h.links.Exists(l.Link)
			}
			return !slices.ContainsFunc(named, func(n reference.Leftover) bool { return n.Addr == l.Addr }) || !dead(l)
		})
		return h.removeLeftovers(append(named, unnamed...))
	})
}

// mayBeForeign reports whether gangway has no live part in an attachment that
// the role could check, given what loading its record returned.
func (h *Host) mayBeForeign(call Call, r *state.Record, err error) bool {
	if h.links.Exists(call.Key.Name()) {
		return false
	}
	return errors.Is(err, state.ErrMissing) || err == nil && (r.Adopted || call.Role.Parts().Has(config.PartLink))
}

// checkForeign is CHECK for a container that the reference plugins attached: it
// must still have its link and its addresses. It reports false if nothing shows
// that they did.
func (h *Host) checkForeign(call Call, hints config.Hints, r *state.Record) (known bool, err error) {
	var f foreign
	err = h.reading(func() (err error) { f, err = h.traceForeign(call, hints); return err })
	ownsLink := call.Role.Parts().Has(config.PartLink)
	if err != nil || f.veth == nil && (len(f.leased) == 0 || ownsLink && r != nil && r.Parts.Has(config.PartLink)) {
		return false, err
	}
	broken := func(format string, args ...any) error {
		return fmt.Errorf("container %s %s; restart the container", call.Key.ContainerID, fmt.Sprintf(format, args...))
	}
	switch {
	case hints.LeaseDir != "" && len(f.leased) == 0:
		return true, broken("has no lease in %s", hints.LeaseDir)
	case !ownsLink:
	case !f.inside:
		return true, broken("has no link %s that leads to this host", call.Key.IfName)
	case f.veth.Attrs().Flags&net.FlagUp == 0 || f.veth.Attrs().MasterIndex == 0:
		return true, broken("has its link %s down or off the bridge", f.veth.Attrs().Name)
	default:
		if at := slices.IndexFunc(f.addresses, func(addr netip.Addr) bool { return !f.veth.Holds(addr) }); at >= 0 {
			return true, broken("lacks its address %s", f.addresses[at])
		}
	}
	if hints.RepairOnCheck && hints.LeaseDir != "" && (r == nil || !r.Adopted) {
		return true, h.NoteLeases(hints.Network, hints.LeaseDir)
	}
	return true, nil
}
