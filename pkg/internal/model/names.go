package model

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// ServiceZone ends the name of each of Nomad's services.
const ServiceZone = "service.nomad"

// IsLabel reports whether a namespace or a service can be part of a name.
func IsLabel(text string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-"
	return text != "" && len(text) <= 63 && strings.Trim(text, allowed) == ""
}

// NamesOf returns how a client steers its jobs' lookups, or nil if it does not. m may be nil.
func NamesOf(m *store.Member) *nat.Names {
	if m == nil || m.DNS == nil || len(m.Subnets) == 0 {
		return nil
	}
	return &nat.Names{Bridge: ClusterBridge, Agent: m.Subnets[0].Addr().Next(), Fallback: fallback(m).Addr, Off: !m.DNS.Off.IsZero()}
}

// fallback returns the first resolver of the name server's family, or zero. DNAT keeps a packet's family.
func fallback(m *store.Member) store.Resolver {
	for _, resolver := range m.DNS.Resolvers {
		if resolver.Addr.Is6() == m.Subnets[0].Addr().Is6() {
			return resolver
		}
	}
	return store.Resolver{}
}

// Resolvers returns the DNS settings of r, given those that it would have on a lone client.
//
// The agent is its only server, since musl asks all at once and takes the first denial. musl
// gives a whole lookup no more than the timeout, which must cover an update of the agent.
func Resolvers(m *store.Member, r *store.Record, host types.DNS) types.DNS {
	names := NamesOf(m)
	if names == nil || names.Off || r.Network.Bridge != ClusterBridge {
		return host
	}
	dns := types.DNS{Nameservers: []string{kernel.NameServer(names.Agent.Is6()).String()}}
	if IsLabel(r.Workload.Namespace) {
		dns.Search = []string{r.Workload.Namespace + "." + ServiceZone}
	}
	if dns.Search = append(dns.Search, host.Search...); len(host.Search) == 0 && host.Domain != "" {
		dns.Search = append(dns.Search, host.Domain)
	}
	dns.Search = slices.DeleteFunc(dns.Search, func(domain string) bool { return domain == "." }) // systemd-resolved's word for none
	dns.Options = slices.DeleteFunc(slices.Clone(host.Options), func(option string) bool {
		name, _, _ := strings.Cut(option, ":")
		return slices.Contains([]string{"timeout", "attempts", "trust-ad"}, name) || option == "ndots:0" // with which musl has no search list
	})
	dns.Options = append(dns.Options, "timeout:10", "attempts:4")
	return dns
}

// nameServer returns the one that n's containers may have been given, or zero.
func nameServer(s State, n *kernel.Network) netip.Addr {
	names := NamesOf(s.Cluster.Member)
	switch {
	case n.Bridge != ClusterBridge:
		return netip.Addr{}
	case names != nil:
		return kernel.NameServer(names.Agent.Is6())
	case s.Cluster.Member == nil: // it is lost, and the table stays as it is
		return kernel.NameServer(len(n.Prefixes(false)) == 0)
	default:
		return netip.Addr{}
	}
}

// addNames gives p its share of the names' table.
func (p *Part) addNames(s State) {
	if p.names = NamesOf(s.Cluster.Member); p.names == nil || !OnCluster(s.Networks) {
		p.names = nil
		return
	}
	r, resolver := p.Record, fallback(s.Cluster.Member)
	p.asker = nat.Asker{Owner: r.Name}
	if r.Network.Bridge == ClusterBridge && r.OwnsLink() {
		p.asker.Addrs = kernel.Addrs(r.Addresses)
		p.asker.Forwarded, p.asker.Audited = mayForward(s, r)
		if resolver.Addr.IsLoopback() && p.Loopback == nil {
			p.Loopback = []string{ClusterBridge}
		}
	}
	if !resolver.Local {
		return
	}
	for _, e := range p.Ports {
		b, _ := e.Binding()
		answers := b.Host.Addr() == resolver.Addr || b.Host.Addr().IsUnspecified() && nat.Covers(resolver.Addr)
		if b.Host.Port() == kernel.DNSPort && answers {
			p.asker.Resolver = append(p.asker.Resolver, b)
		}
	}
}

// mayForward reports whether r's policies allow port 53 to the host or to one of the
// client's resolvers, and whether that is so only because they are audited.
func mayForward(s State, r *store.Record) (allowed, audited bool) {
	p := s.Policies
	if p.Set == nil {
		return !p.Lost, false
	}
	host := policy.Destination{Host: true, Protocol: policy.UDP, Port: kernel.DNSPort}
	servers := []policy.Destination{host}
	for _, resolver := range s.Cluster.Member.DNS.Resolvers {
		to := host
		to.Addr, to.Host = resolver.Addr, resolver.Local
		to.Outside = !resolver.Local && !ipconv.Contains(s.ClusterRanges(), resolver.Addr)
		servers = append(servers, to)
	}
	policies := p.Workload(r).Policies
	return slices.ContainsFunc(servers, func(to policy.Destination) bool { return p.program().AllowsEgress(policies, to) }),
		!slices.ContainsFunc(servers, func(to policy.Destination) bool { return p.program().PassesAudit(policies, to) })
}

func (p Part) namesPart() []nft.Table {
	if p.names == nil {
		return nil
	}
	return []nft.Table{p.names.Part(p.asker)}
}

// namesTables returns none while the member or the policies are lost, so that the kernel's stays.
func namesTables(s State, parts []Part, spared []string) []nft.Table {
	names := NamesOf(s.Cluster.Member)
	switch {
	case OnCluster(s.Networks) && (s.Cluster.Member == nil || s.Policies.Lost):
		return nil
	case !OnCluster(s.Networks), names == nil:
		return []nft.Table{{ID: nat.NamesTable}}
	}
	askers := make([]nat.Asker, len(parts))
	for i, p := range parts {
		askers[i] = p.asker
	}
	names.LogRefused = policy.Report{Direction: policy.Egress, Reply: true}.Log()
	names.LogAudited = policy.Report{Direction: policy.Egress, Reply: true, Audit: true}.Log()
	return []nft.Table{names.Describe(askers, s.Whole, spared)}
}
