package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The ports of imagined connections.
const (
	clientPort = 49152
	httpsPort  = 443
	sshPort    = 22
	dnsPort    = 53
	nodePort   = 30000
)

// published is a container's port in one family.
type published struct {
	nat.Binding
	owner *store.Record
}

// publishedBy leaves out the ports that the rules lead to another attachment of r's container.
// A runtime asks for them on each network, and one serves.
func (e *exam) publishedBy(r *store.Record) (all []published) {
	hasAnother := slices.ContainsFunc(e.view.Attachments, func(a attach.Attachment) bool { return a.ContainerID == r.ContainerID && a.Name != r.Name })
	for _, element := range nat.PortElements(&r.Attachment) {
		b, _ := element.Binding()
		if at := e.externalAt(b.Host.Addr()); hasAnother && len(at) > 0 {
			p := at[0].packet(b.Protocol, at[0].peers[0], b.Host.Port())
			e.redirect(&p)
			if server := e.holder(p.Dst.Addr()); server != nil && server.ContainerID == r.ContainerID && server.Name != r.Name {
				continue
			}
		}
		all = append(all, published{b, r})
	}
	return all
}

type flowKind int

const (
	egress flowKind = iota
	toPort
	fromPeers
	// asked is the one connection of --from and --to.
	asked
)

// flow is a kind of connection that should work. It is cut only if none of its
// samples does: a firewall that lets some through was narrowed on purpose.
type flow struct {
	kind    flowKind
	name    string
	samples []*trip
	// extras are traced too, but do not make up for the samples if they get through.
	extras []*trip
	// owner is the container at one end, unless that is imagined.
	owner *store.Record
	// routed says that the samples come in by the link that real packets would, so that their routes count.
	routed bool
	// forth and back are rules that would accept its two directions.
	forth, back passage
	// admitted holds its sources, if ingressCIDRs is what lets them in.
	admitted netip.Prefix
	// guessed says that there may be no such peer, so that a drop is no fault.
	guessed bool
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
func (e *exam) linkOf(n *kernel.Network, addr netip.Addr) trace.Link {
	if n.Bridge == "" {
		return traceLink(e.host.Links().LinkTo(addr))
	}
	return trace.Link{Name: n.HostLink(), Index: traceLink(e.byName[n.HostLink()]).Index}
}

// egressFlows returns n's traffic to the world, and from its cluster and ingressCIDRs. For a
// network with no container it imagines one, which may be why it has none.
func (e *exam) egressFlows(n *kernel.Network, live []attach.Attachment) (flows []flow) {
	routed := n.Link.Gateway || slices.ContainsFunc(n.Subnets, func(s kernel.Subnet) bool { return e.isOwn(s.Gateway) })
	if chained := !n.Parts.Has(config.PartLink) && n.Parts.Has(config.PartFirewall); !routed && !chained || n.LAN() {
		return nil
	}
	var sources []netip.Addr
	for _, a := range live {
		for _, held := range a.Addresses {
			sources = append(sources, held.Prefix.Addr())
		}
	}
	for _, s := range n.Subnets {
		if len(live) == 0 && !n.ByAddress() && !s.Retired && s.Gateway.IsValid() && e.byName[n.Bridge] != nil {
			sources = append(sources, s.Gateway.Next())
		}
	}
	nodes := sync.OnceValue(func() []netip.Prefix { return e.nodes(n) })
	for _, source := range sources {
		external, own := e.externalAt(anyAddress(source)), e.linkOf(n, source)
		if len(external) == 0 || own.Index == 0 {
			continue
		}
		for i, x := range external {
			if slices.IndexFunc(external, func(first externalAddress) bool { return first.link == x.link }) == i {
				flows = append(flows, e.egressBy(x, source, own))
			}
		}
		flows = append(flows, slices.Concat(e.clusterFlows(n, source, own, external[0]), e.admittedFlows(n, source, own, external[0], nodes))...)
	}
	return flows
}

// egressBy returns a container's traffic to the machines beyond one link. A routing
// rule may well send that for the internet by another link.
func (e *exam) egressBy(x externalAddress, source netip.Addr, own trace.Link) flow {
	f := flow{kind: egress, name: source.String() + x.label, owner: e.holder(source), routed: true, forth: leaving(own), back: entering(own).established()}
	for _, peer := range x.peers {
		distant := peer == faraway(peer.Is6())
		if distant && !x.uplink && len(x.peers) > 1 {
			continue
		}
		to := func(protocol config.Protocol, port uint16) *trip {
			p := trace.Packet{Protocol: protocol, Src: netip.AddrPortFrom(source, clientPort), Dst: netip.AddrPortFrom(peer, port), In: own}
			if !distant {
				p.Out = x.link
			}
			return e.travel(p)
		}
		f.samples, f.extras = append(f.samples, to(config.TCP, httpsPort), to(config.TCP, sshPort)), append(f.extras, to(config.UDP, dnsPort))
	}
	return f
}

// clusterFlows returns a remote pod's traffic to pod, and a NodePort's to both.
func (e *exam) clusterFlows(n *kernel.Network, pod netip.Addr, own trace.Link, x externalAddress) (flows []flow) {
	for _, cluster := range kernel.OfFamily(n.Firewall.ClusterCIDRs, pod.Is6()) {
		remote, ok := remotePod(cluster, n)
		if !ok {
			continue
		}
		by := cmp.Or(e.routeLink(towards(remote)), x.link)
		direct := trace.Packet{Protocol: config.TCP, Src: netip.AddrPortFrom(remote, clientPort), Dst: netip.AddrPortFrom(pod, httpsPort), In: by, Out: own}
		inward := direct
		inward.In, inward.Src, inward.Published = x.link, netip.AddrPortFrom(x.peers[0], clientPort), netip.AddrPortFrom(x.prefix.Addr(), nodePort)
		onward := inward
		onward.Dst, onward.Out = netip.AddrPortFrom(remote, httpsPort), by
		from, to := addressed("saddr", "-s", cluster), addressed("daddr", "-d", cluster)
		flows = append(flows,
			flow{kind: fromPeers, name: "pods on other nodes", samples: []*trip{e.travel(direct)}, forth: entering(own).and(from.nft, from.iptables...), back: leaving(own)},
			flow{kind: fromPeers, name: "NodePorts", samples: []*trip{e.travel(inward)}, forth: entering(own).redirected(), back: leaving(own)},
			flow{kind: fromPeers, name: "NodePorts", samples: []*trip{e.travel(onward)}, forth: to.redirected(), back: from.redirected()})
	}
	return flows
}

// admittedFlows returns the traffic from each of ingressCIDRs to a container's own address.
func (e *exam) admittedFlows(n *kernel.Network, container netip.Addr, own trace.Link, x externalAddress, allNodes func() []netip.Prefix) (flows []flow) {
	add := func(name string, peer netip.Addr, sources netip.Prefix, guessed bool) {
		by := e.routeLink(towards(peer))
		if by.Index == 0 || by == own || e.isOwn(peer) {
			return
		}
		sample := trace.Packet{Protocol: config.TCP, Src: netip.AddrPortFrom(peer, clientPort), Dst: netip.AddrPortFrom(container, httpsPort), In: by, Out: own}
		from := addressed("saddr", "-s", sources)
		flows = append(flows, flow{
			kind: fromPeers, name: name, samples: []*trip{e.travel(sample)}, admitted: sources, guessed: guessed, owner: e.holder(container), routed: !guessed,
			forth: entering(own).and(from.nft, from.iptables...), back: leaving(own),
		})
	}
	for _, admitted := range kernel.OfFamily(n.Firewall.IngressCIDRs, container.Is6()) {
		name := "ingressCIDRs " + admitted.String()
		switch {
		case admitted.Bits() > 0:
			add(name, firstIn(admitted), admitted, false)
		case len(n.Firewall.ClusterCIDRs) == 0:
			add(name, x.peers[0], admitted, false)
		default: // a cluster admits every source, for the sake of its nodes
			nodes := kernel.OfFamily(allNodes(), container.Is6())
			for _, node := range nodes {
				add("node "+node.Addr().String(), node.Addr(), node.Masked(), false)
			}
			if lan := x.prefix.Masked(); len(nodes) == 0 && !lan.IsSingleIP() {
				add("any nodes in "+lan.String(), x.peers[0], lan, true)
			}
		}
	}
	return flows
}

// nodes returns, for each of the host's subnets, one machine there to which a
// part of n's cluster is routed.
func (e *exam) nodes(n *kernel.Network) (nodes []netip.Prefix) {
	var routes []link.Route
	for _, cluster := range n.Firewall.ClusterCIDRs {
		routes = appendNew(routes, e.clusterRoutes(n, cluster)...)
	}
	for _, x := range e.external {
		at := slices.IndexFunc(routes, func(r link.Route) bool {
			return x.prefix.Contains(r.Via) && isCluster(n, r.Dst) && !slices.Contains(n.Firewall.ClusterCIDRs, r.Dst)
		})
		if at >= 0 {
			nodes = append(nodes, netip.PrefixFrom(routes[at].Via, x.prefix.Bits()))
		}
	}
	return nodes
}

// remotePod returns an address in cluster that is not on n, and is no subnet's gateway.
func remotePod(cluster netip.Prefix, n *kernel.Network) (netip.Addr, bool) {
	for _, rest := range ipconv.Set([]netip.Prefix{cluster}, n.Prefixes(cluster.Addr().Is6())...).Prefixes() {
		if addr := rest.Addr().Next().Next(); rest.Contains(addr) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

// portFlows returns the traffic from other machines to each port, at each of the host's addresses.
func (e *exam) portFlows(n *kernel.Network, ports []published) (flows []flow) {
	for _, p := range ports {
		own := e.linkOf(n, p.Target.Addr())
		if own.Index == 0 {
			continue
		}
		for _, x := range e.externalAt(p.Host.Addr()) {
			f := flow{kind: toPort, name: p.Port().String() + x.label, owner: p.owner, routed: true, forth: entering(own).redirected(), back: leaving(own)}
			if n.LAN() {
				f.back = f.back.redirected()
			}
			if f.samples = e.portTrips(n, p, x, own); f.samples != nil {
				flows = append(flows, f)
			}
		}
	}
	return flows
}

// portTrips leaves out the clients that the conflist's conditions turn away. Any
// other reason for the DNAT to miss has a check of its own.
func (e *exam) portTrips(n *kernel.Network, p published, x externalAddress, own trace.Link) (trips []*trip) {
	for _, peer := range x.peers {
		first := x.packet(p.Protocol, peer, p.Host.Port())
		aim := first.Dst
		e.redirect(&first)
		if first.Dst == p.Target || !n.Publish.Conditions(peer.Is6()).Any() {
			first.Published, first.Dst, first.Out, first.ToHost = aim, p.Target, own, false
			trips = append(trips, e.travel(first))
		}
	}
	return trips
}
