package doctor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/nat"
	"github.com/gangway-cni/gangway/pkg/internal/state"
	"github.com/gangway-cni/gangway/pkg/internal/trace"
)

// The ports of imagined connections.
const (
	clientPort = 49152
	httpsPort  = 443
	dnsPort    = 53
	nodePort   = 30000
)

// published is a container's port in one family.
type published struct {
	nat.Binding
	owner *state.Record
}

func publishedBy(r *state.Record) []published {
	var all []published
	for _, element := range nat.PortElements(r) {
		b, _ := element.Binding()
		all = append(all, published{b, r})
	}
	return all
}

type flowKind int

const (
	egress flowKind = iota
	toPort
	fromPeers
)

// flow is a kind of connection that should work. It is cut only if none of its
// samples does: a firewall that lets some through was narrowed on purpose.
type flow struct {
	kind    flowKind
	name    string
	samples []trace.Packet
	// forth and back are rules that would accept its two directions.
	forth, back passage
}

// passage is one match, in the words of nft and of iptables.
type passage struct {
	nft      string
	iptables []string
}

func leaving(l trace.Link) passage {
	return passage{fmt.Sprintf("iifname %q", l.Name), []string{"-i", l.Name}}
}

func entering(l trace.Link) passage {
	return passage{fmt.Sprintf("oifname %q", l.Name), []string{"-o", l.Name}}
}

func (p passage) and(nft string, iptables ...string) passage {
	return passage{p.nft + " " + nft, slices.Concat(p.iptables, iptables)}
}

func (p passage) established() passage {
	return p.and("ct state established,related", "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
}

func (p passage) redirected() passage {
	return p.and("ct status dnat", "-m", "conntrack", "--ctstate", "DNAT")
}

func addressed(field, flag string, prefix netip.Prefix) passage {
	family := "ip"
	if prefix.Addr().Is6() {
		family = "ip6"
	}
	return passage{fmt.Sprintf("%s %s %s", family, field, prefix), []string{flag, prefix.String()}}
}

// linkOf returns the link by which the host reaches a container on n.
func (e *exam) linkOf(n *state.Network, addr netip.Addr) trace.Link {
	if n.Bridge == "" {
		return traceLink(e.host.Links().LinkTo(addr))
	}
	return trace.Link{Name: n.Bridge, Index: traceLink(e.linkCalled(n.Bridge)).Index}
}

// egressFlows returns n's traffic to the world, and from its cluster and ingressCIDRs. For a
// network with no container it imagines one, which may be why it has none.
func (e *exam) egressFlows(n *state.Network, live []attach.Attachment) []flow {
	if routed := n.Link.Gateway || !n.Parts.Has(config.PartLink) && n.Parts.Has(config.PartFirewall); !routed || n.LAN {
		return nil
	}
	var sources []netip.Addr
	for _, a := range live {
		for _, held := range a.Addresses {
			sources = append(sources, held.Prefix.Addr())
		}
	}
	for _, s := range n.Subnets {
		if len(live) == 0 && !s.Retired && s.Gateway.IsValid() && e.linkCalled(n.Bridge) != nil {
			sources = append(sources, s.Gateway.Next())
		}
	}
	var flows []flow
	for _, source := range sources {
		doors, own := e.doorsAt(anyAddress(source)), e.linkOf(n, source)
		if len(doors) == 0 || own.Index == 0 {
			continue
		}
		f := flow{kind: egress, name: source.String(), forth: leaving(own), back: entering(own).established()}
		for _, peer := range doors[0].peers() {
			sample := trace.Packet{Protocol: config.TCP, Src: netip.AddrPortFrom(source, clientPort), Dst: netip.AddrPortFrom(peer, httpsPort), In: own, Out: doors[0].link}
			f.samples = append(f.samples, sample)
			sample.Protocol, sample.Dst = config.UDP, netip.AddrPortFrom(peer, dnsPort)
			f.samples = append(f.samples, sample)
		}
		flows = append(flows, slices.Concat([]flow{f}, clusterFlows(n, source, own, doors[0]), e.admittedFlows(n, source, own))...)
	}
	return flows
}

// clusterFlows returns a remote pod's traffic to pod, and a NodePort's to both.
func clusterFlows(n *state.Network, pod netip.Addr, own trace.Link, d door) []flow {
	var flows []flow
	for _, cluster := range state.OfFamily(n.Firewall.ClusterCIDRs, pod.Is6()) {
		remote, ok := remotePod(cluster, n)
		if !ok {
			continue
		}
		direct := trace.Packet{Protocol: config.TCP, Src: netip.AddrPortFrom(remote, clientPort), Dst: netip.AddrPortFrom(pod, httpsPort), In: d.link, Out: own}
		inward := direct
		inward.Src, inward.Published = netip.AddrPortFrom(d.peers()[0], clientPort), netip.AddrPortFrom(d.prefix.Addr(), nodePort)
		onward := inward
		onward.Dst, onward.Out = netip.AddrPortFrom(remote, httpsPort), d.link
		from, to := addressed("saddr", "-s", cluster), addressed("daddr", "-d", cluster)
		flows = append(flows,
			flow{fromPeers, "pods on other nodes", []trace.Packet{direct}, entering(own).and(from.nft, from.iptables...), leaving(own)},
			flow{fromPeers, "NodePorts", []trace.Packet{inward}, entering(own).redirected(), leaving(own)},
			flow{fromPeers, "NodePorts", []trace.Packet{onward}, to.redirected(), from.redirected()})
	}
	return flows
}

// admittedFlows returns the traffic from each of ingressCIDRs to a container's own address.
func (e *exam) admittedFlows(n *state.Network, container netip.Addr, own trace.Link) []flow {
	var flows []flow
	for _, admitted := range state.OfFamily(n.Firewall.IngressCIDRs, container.Is6()) {
		peer := admitted.Addr()
		if admitted.Contains(peer.Next()) {
			peer = peer.Next()
		}
		if by := traceLink(e.host.Links().LinkToward(peer)); admitted.Bits() > 0 && by.Index != 0 && by != own {
			sample := trace.Packet{Protocol: config.TCP, Src: netip.AddrPortFrom(peer, clientPort), Dst: netip.AddrPortFrom(container, httpsPort), In: by, Out: own}
			from := addressed("saddr", "-s", admitted)
			flows = append(flows, flow{fromPeers, "ingressCIDRs " + admitted.String(), []trace.Packet{sample}, entering(own).and(from.nft, from.iptables...), leaving(own)})
		}
	}
	return flows
}

// remotePod returns an address in one half of cluster that is not on n.
func remotePod(cluster netip.Prefix, n *state.Network) (netip.Addr, bool) {
	upper := cluster.Addr().AsSlice()
	if !cluster.IsSingleIP() {
		upper[cluster.Bits()/8] |= 0x80 >> (cluster.Bits() % 8)
	}
	half, _ := netip.AddrFromSlice(upper)
	for _, addr := range []netip.Addr{cluster.Addr().Next().Next(), half.Next().Next()} {
		if cluster.Contains(addr) && !slices.ContainsFunc(n.Subnets, func(s state.Subnet) bool { return s.Prefix.Contains(addr) }) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// portFlows returns the traffic from other machines to each port.
func (e *exam) portFlows(n *state.Network, ports []published) []flow {
	var flows []flow
	for _, p := range ports {
		doors, own := e.doorsAt(p.Host.Addr()), e.linkOf(n, p.Target.Addr())
		if len(doors) == 0 || own.Index == 0 {
			continue
		}
		f := flow{kind: toPort, name: p.Port().String(), forth: entering(own).redirected(), back: leaving(own)}
		if n.LAN {
			f.back = f.back.redirected()
		}
		for _, peer := range doors[0].peers() {
			f.samples = append(f.samples, trace.Packet{
				Protocol: p.Protocol, Src: netip.AddrPortFrom(peer, clientPort), Dst: p.Target, In: doors[0].link, Out: own,
				Published: netip.AddrPortFrom(doors[0].prefix.Addr(), p.Host.Port()),
			})
		}
		flows = append(flows, f)
	}
	return flows
}

// forwarded returns what would drop a client's packets: its first, or its later ones.
func (e *exam) forwarded(first trace.Packet) []trace.Verdict {
	later := first
	later.Established = true
	return append(e.passing(first), e.passing(later)...)
}

// answered returns what would drop the replies to a client's packet.
func (e *exam) answered(p trace.Packet) []trace.Verdict {
	p.Src, p.Dst, p.In, p.Out, p.Established, p.Reply = p.Dst, p.Src, p.Out, p.In, true, true
	return e.passing(p)
}

func (e *exam) passing(p trace.Packet) []trace.Verdict {
	early := e.tracer.Drops(trace.Prerouting, &p)
	if p.Established {
		early = nil // a reply is still masqueraded there, so only the marks count
	}
	return append(early, e.tracer.Drops(trace.Forward, &p)...)
}
