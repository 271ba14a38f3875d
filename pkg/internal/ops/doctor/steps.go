package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The steps that following a port and following a connection share.

func (e *exam) networkOf(r *store.Record) *kernel.Network {
	if planned := (model.Host{Networks: e.view.Networks}).Network(r.Network); planned != nil {
		return planned
	}
	return &kernel.Network{Network: r.Network}
}

// unavailable says why nothing can be followed to or from a, or returns nil.
func (e *exam) unavailable(a attach.Attachment) []Finding {
	if slices.Contains(e.running, a) {
		return leftOut(a)
	}
	if a.Life == attach.Alive {
		return nil
	}
	gone := absence(a)
	if gone[0].Severity = Fault; a.Life == attach.Dead {
		gone[0].Effect, gone[0].Remedy, gone[0].Commands = "nothing answers on its ports, and it opens no connection", "start the workload again", nil
	}
	return gone
}

func (e *exam) withUnread(paths []Path) []Path {
	if unread := e.unread(); unread != nil {
		paths[len(paths)-1].step("unread", "some of the host could not be read", unread...)
	}
	return paths
}

// followRules adds what is wrong with gangway's own work for records.
func (e *exam) followRules(path *Path, records ...*store.Record) {
	found := drifted(slices.DeleteFunc(slices.Clone(e.drift), func(f drift.Fault) bool {
		concerns := f.Network == "" || slices.ContainsFunc(records, func(r *store.Record) bool { return r.Network.Name == f.Network })
		return f.Minor || f.Piece == drift.Lease || f.Piece == drift.Record || !concerns || ofAnyBut(f, records)
	}))
	// These may be why the path ends, but the later steps judge that by what is running.
	for _, r := range records {
		for _, f := range append(e.unapplied(e.networkOf(r)), outsideCluster(e.networkOf(r))...) {
			f.Severity = Note
			found = append(found, f)
		}
	}
	path.step("rules", "gangway's rules, links and sysctls are in place", append(fold(found), conntrackTable()...)...)
}

func (e *exam) followFirewall(path *Path, drops []Finding) {
	if drops == nil && e.tracer.Unread != nil {
		path.Steps = append(path.Steps, Step{"firewall", Note, "none of the rules that doctor could read drops it", []Finding{}})
	} else if drops == nil {
		path.step("firewall", "no firewall on the host drops it")
	} else {
		path.step("firewall", "", drops...)
	}
}

// arrivals returns a first packet for each of ports as it leaves the host: another
// machine's, or else the host's own.
func (e *exam) arrivals(ports []published, flows []flow) []trace.Packet {
	var packets []trace.Packet
	for _, p := range ports {
		at := slices.IndexFunc(flows, func(f flow) bool { return f.samples[0].forth.Dst == p.Target })
		if at >= 0 {
			packets = append(packets, flows[at].samples[0].forth.Packet)
			continue
		}
		client := cmp.Or(e.lookup(towards(p.Target.Addr())).Source, faraway(p.Target.Addr().Is6()))
		packets = append(packets, trace.Packet{Protocol: p.Protocol, Src: netip.AddrPortFrom(client, clientPort), Dst: p.Target})
	}
	return packets
}

// closedFlows notes the ports and the egress that gangway's own policy closes for every other machine that was tried.
func (e *exam) closedFlows(n *kernel.Network, flows []flow) []Finding {
	if slices.ContainsFunc(e.drift, func(f drift.Fault) bool { return f.Piece == drift.NAT && !f.Minor }) {
		return nil // the rules that drop may be someone else's
	}
	closed := slices.DeleteFunc(slices.Clone(flows), func(f flow) bool {
		return f.kind == fromPeers || slices.ContainsFunc(f.samples, func(t *trip) bool { return len(ownedBy(true, t.forth.drops)) == 0 })
	})
	if len(closed) == 0 {
		return nil
	}
	return []Finding{{
		Check: "policy", Severity: Note, Network: n.Name, Message: fmt.Sprintf("a policy drops traffic between network %s and other machines", n.Name),
		Effect: "blocks " + describe(closed) + ", but for any peers and ports that it names",
		Remedy: "if that is not meant, change the policy; `gangway doctor --from ADDRESS --to ADDRESS:PORT` judges one connection",
	}}
}
