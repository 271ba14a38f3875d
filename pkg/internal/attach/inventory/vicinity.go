package inventory

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/sockets"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Survey returns the state and the facts that model.Admit needs for a request. For
// the usual ADD it reads no record but the key's own. sandbox may be nil.
func (tx *Tx) Survey(r model.Request, sandbox *link.Sandbox) (s model.State, f model.Facts, err error) {
	near, records, err := tx.vicinity(r, sandbox)
	if err != nil {
		return s, f, err
	}
	if s, f, err = tx.State(records...); err != nil {
		return s, f, err
	}
	if err := tx.readLinks(r.Record.Network, s.Policies); err != nil {
		return s, f, err
	}
	if f.Vicinity = near; !model.NeedsWholeState(s, f, r) {
		return s, f, nil
	}

	if dir := r.IPAM.LeaseDir; dir != "" {
		if err := tx.Audit(dir, r.Network.Name); err != nil {
			return s, f, err
		}
		if near.Leases, err = tx.leasesFor(r); err != nil {
			return s, f, err
		}
	}
	if s, f, err = tx.WholeState(); err == nil && r.MakesLink() {
		err = tx.readNeighbours(&near, s, f, r)
	}
	f.Vicinity = near
	return s, f, err
}

// vicinity reads what r would meet, by key, and the records of those that it names.
func (tx *Tx) vicinity(r model.Request, sandbox *link.Sandbox) (near model.Vicinity, records []*store.Record, err error) {
	if r.Record.Name == "" {
		return near, nil, nil
	}
	if near.Leases, err = tx.leasesFor(r); err != nil {
		return near, nil, err
	}
	if err := tx.readPorts(&near, r); err != nil {
		return near, nil, err
	}
	if r.Network.Bridge == model.ClusterBridge {
		if err := tx.readCluster(&near); err != nil {
			return near, nil, err
		}
	}
	if sandbox != nil {
		if err := tx.readInterface(&near, r, sandbox); err != nil {
			return near, nil, err
		}
	}

	holders := map[string]bool{}
	for _, e := range near.Ports {
		holders[e.Owner] = true
	}
	if near.MAC != nil {
		holders[near.MAC.Link] = true
	}
	holders[r.Record.Name] = false
	for name, inUse := range holders {
		find := tx.Find
		if inUse {
			find = tx.Search
		}
		if holder, err := find(name); err != nil {
			return near, nil, err
		} else if holder != nil {
			records = append(records, holder)
		}
	}
	return near, records, nil
}

func (tx *Tx) leasesFor(r model.Request) (model.Leases, error) {
	dir := r.IPAM.LeaseDir
	if dir == "" {
		return model.Leases{}, nil
	}
	folder, err := tx.Leases(dir)
	if err != nil {
		return model.Leases{}, err
	}
	leases := model.Leases{Taken: folder.Listing(), Holders: map[netip.Addr]store.Lease{}}
	_, leases.Suffice = tx.Plan.Stamp.Leases[dir]
	for i := range r.IPAM.Ranges {
		leases.Cursors = append(leases.Cursors, folder.Cursor(i))
	}
	asked := r.IPAM.Fixed
	if previous, err := tx.Find(r.Record.Name); err != nil {
		return leases, err
	} else if previous != nil {
		asked = slices.Concat(asked, kernel.Addrs(previous.Addresses))
	}
	for _, addr := range asked {
		if lease, found, err := folder.Get(addr); err != nil {
			return leases, err
		} else if found {
			leases.Holders[addr] = lease
		}
	}
	return leases, nil
}

func (tx *Tx) readPorts(near *model.Vicinity, r model.Request) (err error) {
	if len(r.Ports) == 0 {
		return nil
	}
	if near.Ports, err = tx.Tables.Conflicts(r.WantedPorts()); err != nil || r.TakeOverHostPorts {
		return err
	}
	for _, protocol := range []config.Protocol{config.TCP, config.UDP, config.SCTP} {
		low, high := r.Record.Ports.Span(protocol)
		if high == 0 {
			continue
		}
		listeners, err := sockets.Listeners(protocol, low, high)
		if err != nil {
			return err
		}
		for _, l := range sockets.WithoutReserved(listeners, r.Record.ContainerID) {
			near.Listeners = append(near.Listeners, model.Listener{Listener: l, Process: l.Owner})
		}
	}
	return nil
}

func (tx *Tx) readInterface(near *model.Vicinity, r model.Request, sandbox *link.Sandbox) (err error) {
	record, settings := r.Record, r.Interface
	if settings.DefaultRoute == config.DefaultRouteIfNone {
		if near.DefaultMetrics, err = sandbox.DefaultMetrics(); err != nil {
			return err
		}
	}
	if tx.Links.Exists(record.Name) {
		veth, err := tx.Links.Link(record.Name)
		if err != nil {
			return err
		}
		near.Unfinished = veth == nil || link.Unfinished(veth)
	} else {
		near.InterfaceTaken = sandbox.Exists(record.IfName)
	}
	if r.Reserved { // the link is there, and only its routes are news
		return nil
	}
	if r.NeedsAgent {
		near.Unable = tx.requireAgent(record.Network.Name)
	}
	if settings.VLANs.Native != 0 {
		near.Unable = cmp.Or(near.Unable, tx.Links.RequireVLANs(record.Network.Bridge))
	}
	if settings.MAC != nil {
		near.MAC, err = tx.Links.FindMAC(record.Network.Bridge, settings.MAC)
	}
	return err
}

// requireAgent keeps a pod from starting open. The conflist outlives a reboot and
// the agent's rules do not, and kubelet starts pods as early as it does the agent.
// The table that it looks for is written after those of policy.
func (tx *Tx) requireAgent(network string) error {
	table, err := tx.Ruleset.Table(overlay.GuardTable)
	if err == nil && !table.Exists {
		err = cnierr.New(types.ErrTryAgainLater, "network %s has needsAgent, and gangway-agent has not put its NetworkPolicy rules on this node yet; "+
			"if this lasts, read the log of the node's pod in the DaemonSet kube-system/gangway", network)
	}
	return err
}

// readNeighbours reads who else has addresses that r may want. A host may have
// 100,000 routes, so it reads no more than r can need.
func (tx *Tx) readNeighbours(near *model.Vicinity, s model.State, f model.Facts, r model.Request) (err error) {
	bridge, changes, picks := r.Record.Network.Bridge, model.ChangesNetwork(s, f, r), r.Record.LeaseDir != ""
	if changes || picks && (!f.Links[bridge].Made || len(r.IPAM.Fixed) > 0) {
		if near.Uses, err = tx.Links.Uses(); err != nil {
			return err
		}
	}
	if !changes && !picks {
		return nil
	}
	if near.Others, err = tx.OthersAddresses(); err != nil {
		return err
	}
	others, err := tx.OthersPorts(bridge)
	near.OthersAttached = len(others) > 0
	return err
}
