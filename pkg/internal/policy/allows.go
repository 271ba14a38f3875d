package policy

import (
	"net/netip"
	"slices"
)

// Destination is a server that is no workload: the host, or a machine outside.
type Destination struct {
	// Addr is zero for the host at no address in particular.
	Addr netip.Addr
	// Host says that Addr is the host's, and Outside that it is neither the host's nor the cluster's.
	Host, Outside bool
	Protocol      Protocol
	Port          uint16
}

// AllowsEgress reports whether the named policies let a workload connect to a destination.
func (p *Program) AllowsEgress(policies []string, to Destination) bool {
	return to.allowedUnder(p.Limiting(policies, Egress))
}

// PassesAudit reports whether audit has nothing to say of such a connection.
func (p *Program) PassesAudit(policies []string, to Destination) bool {
	return len(p.Limiting(policies, Egress)) > 0 || to.allowedUnder(p.auditing(policies, Egress))
}

func (d Destination) allowedUnder(policies []*Policy) bool {
	return len(policies) == 0 || slices.ContainsFunc(policies, func(policy *Policy) bool {
		return slices.ContainsFunc(policy.Rules[Egress], d.allowedBy)
	})
}

func (d Destination) allowedBy(r Rule) bool {
	peer := len(r.Peers) == 0 || slices.ContainsFunc(r.Peers, d.is)
	return peer && (len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, d.at))
}

func (d Destination) is(peer Peer) bool {
	switch peer.Kind {
	case Host:
		return d.Host && (!peer.CIDR.IsValid() || peer.Addrs().Contains(d.Addr))
	case Block:
		return !d.Host && peer.Addrs().Contains(d.Addr)
	case Outside:
		return d.Outside
	default:
		return false
	}
}

func (d Destination) at(port Port) bool {
	if port.Protocol != d.Protocol || port.Name != "" {
		return false
	}
	return port.First == 0 || port.First <= d.Port && d.Port <= max(port.First, port.Last)
}
