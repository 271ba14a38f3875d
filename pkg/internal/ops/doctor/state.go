package doctor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const repairCommand = "gangway repair"

// CheckOf names the check that finds a piece missing or wrong, and says what that breaks.
func CheckOf(piece drift.Piece) (check, effect string) {
	switch piece {
	case drift.NAT:
		return "nat-rules", "egress, published ports and ingressPolicy depend on these rules"
	case drift.Firewall:
		return "firewall-rules", "the host's firewall may drop containers' traffic, or let it around the admin chain"
	case drift.Policy:
		return "policy", "who may talk to whom is not as the policy files say"
	case drift.Port:
		return "ports", "connections to the port do not reach the container"
	case drift.Sandbox:
		return "docker", cutOff
	case drift.Sysctl:
		return "sysctls", "the host does not pass containers' traffic on"
	case drift.Lease, drift.Record:
		return "records", "an address or a port may be given out twice, or never freed"
	default:
		return "links", "containers are cut off, or not kept apart as configured"
	}
}

// drifted explains how the host differs from what gangway set up.
func drifted(faults []drift.Fault) []Finding {
	var found []Finding
	for _, fault := range faults {
		f := Finding{Severity: Fault, Network: fault.Network, Message: fault.Text, Remedy: "have gangway put it right", Commands: []string{repairCommand}}
		f.Check, f.Effect = CheckOf(fault.Piece)
		if fault.Minor {
			f.Severity, f.Effect = Note, "no container is cut off by this"
			if fault.Piece == drift.Firewall {
				f.Effect = "traffic may get around rules that are meant for it, or meet a drop before gangway's accepts"
			}
		}
		if fault.Mend == nil {
			f.Remedy, f.Commands = "repair cannot mend this: do as the message says, or restart the container that it names", nil
		}
		found = append(found, f)
	}
	return fold(found)
}

func absence(a attach.Attachment) []Finding {
	f := Finding{Severity: Note, Network: a.Network.Name}
	switch {
	case a.Life == attach.Dead:
		f.Check, f.Message = "dead", a.String()+" is gone, and no DEL came for it"
		f.Effect = "its addresses and ports stay reserved until another container needs them"
		f.Remedy, f.Commands = "free them now, if you wish", []string{"gangway gc"}
	case a.Life == attach.Waiting:
		f.Check, f.Message, f.Effect = "docker", a.String()+" is waiting for a namespace from Docker", "nothing reaches it, and its addresses stay reserved"
		f.Remedy, f.Commands = "once dockerd runs, have gangway attach it", []string{repairCommand}
	case a.Life == attach.Elsewhere:
		f.Check, f.Message = "elsewhere", a.String()+" was attached from another network namespace"
		f.Effect, f.Remedy = "it cannot be examined from here", "run doctor in the runtime's network namespace"
	case a.Parts.Has(config.PartLink) && a.Sandbox.Path != "" && !link.Mounted(a.Sandbox):
		f.Check, f.Message = "lingering", fmt.Sprintf("%s still has its link, but its network namespace is no longer at %s", a, a.Sandbox.Path)
		f.Effect, f.Remedy = "no other container can have its addresses or ports", "if the container has ended, detach it"
		f.Commands = []string{shell("gangway", "detach", cmp.Or(a.ShortID(), a.Name))}
	default:
		return nil
	}
	return []Finding{f}
}

// enter calls visit with r's namespace, and reports whether that could be found.
func (e *exam) enter(r *store.Record, visit func(*link.Sandbox) error) bool {
	noted := r.Sandbox.Inode != 0
	if noted && (!link.Mounted(r.Sandbox) || link.IsHost(r.Sandbox)) {
		return false
	}
	sandbox, err := link.OpenSandbox(r.Sandbox.Path)
	if err != nil {
		if noted {
			e.failed(fmt.Errorf("%s: %w", r, err))
		}
		return false
	}
	defer sandbox.Close()
	// Where another plugin made the link, only an address shows that the path is still r's.
	if !noted {
		have, err := sandbox.Addresses(0)
		if e.failed(err) || !slices.ContainsFunc(have, func(a link.Address) bool { return r.Holds(a.Prefix.Addr()) }) {
			return false
		}
	}
	return !e.failed(visit(sandbox))
}

// inside checks the container's own end of the link, its MTU, and its routes for those of flows that are r's.
func (e *exam) inside(r *store.Record, flows ...flow) []Finding {
	var found []Finding
	e.enter(r, func(sandbox *link.Sandbox) error {
		found = append(e.containerRoutes(sandbox, r, flows), e.mtu(sandbox, r, flows)...)
		if !r.Parts.Has(config.PartLink) {
			return nil
		}
		faults, err := e.host.Links().VerifyInside(&r.Attachment, sandbox, r.Routes)
		for _, fault := range faults {
			f := Finding{
				Check: "container", Severity: Fault, Network: r.Network.Name, Message: fmt.Sprintf("%s: %s", r, fault.Text),
				Effect: "the container is cut off", Remedy: "restart it; gangway changes nothing inside a running container",
			}
			// A later plugin, or a VPN in the container, may have routes of its own.
			if fault.Piece == drift.Route {
				defaults, err := sandbox.DefaultRoutes()
				if f.Effect = "the container reaches only its own subnet"; !e.failed(err) && (len(defaults) > 0 || !r.HasDefaultRoute()) {
					f.Severity, f.Effect = Note, "unless another route has taken its place, that traffic is lost"
				}
			}
			found = append(found, f)
		}
		return err
	})
	return fold(found)
}

// fullness reports ranges with a tenth or less to spare.
func (e *exam) fullness(n *kernel.Network, live []attach.Attachment) []Finding {
	usages, err := e.view.Usage(n)
	if e.failed(err) {
		return nil
	}
	// Subnets of one family stand in for each other, unless a container has an address in both.
	var pools [][]attach.Usage
	for _, u := range usages {
		if !u.Counted || u.Retired {
			continue
		}
		at := slices.IndexFunc(pools, func(pool []attach.Usage) bool {
			return pool[0].Prefix.Addr().Is6() == u.Prefix.Addr().Is6() &&
				!slices.ContainsFunc(live, func(a attach.Attachment) bool { return holdsIn(a, u) && holdsIn(a, pool[0]) })
		})
		if at < 0 {
			at, pools = len(pools), append(pools, nil)
		}
		pools[at] = append(pools[at], u)
	}
	var found []Finding
	for _, pool := range pools {
		var spare, total uint64
		var subnets []string
		for _, u := range pool {
			spare, total, subnets = spare+u.Free+u.Reclaimable, total+u.Free+u.Used, append(subnets, u.Prefix.String())
		}
		f := Finding{
			Check: "range", Severity: Note, Network: n.Name, Message: fmt.Sprintf("network %s has %d of its %d addresses left in %s", n.Name, spare, total, some(subnets)),
			Effect: "when none is left, no container can start on it", Remedy: "stop some containers, or " + remedyFor(n.Network, "add a range to the conflist's ipam.ranges", otherNomadSubnet),
		}
		if spare == 0 {
			f.Severity, f.Effect = Fault, "no container can start on it"
		}
		if spare <= total/10 {
			found = append(found, f)
		}
	}
	return found
}

func holdsIn(a attach.Attachment, u attach.Usage) bool {
	return slices.ContainsFunc(a.Addresses, func(held kernel.Address) bool { return u.Prefix.Contains(held.Prefix.Addr()) })
}
