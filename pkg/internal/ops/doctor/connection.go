package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// Question asks whether one connection would work. From and To are each a
// workload's name, a container's ID or its start, or an address.
type Question struct {
	From, To string
	Port     uint16
	Protocol config.Protocol
}

// Connect follows a connection from each container that q.From names to each that
// q.To does. Whatever would stop one is a fault, even a drop that is meant.
func Connect(h *attach.Host, confDirs []string, q Question) ([]Path, error) {
	return steadily(h, confDirs, func(e *exam) ([]Path, error) { return e.connections(q) }, func([]Path) bool { return false })
}

func (e *exam) connections(q Question) (paths []Path, err error) {
	all := attach.View{Attachments: slices.Concat(e.view.Attachments, e.running)}
	cluster, err := e.host.Cluster()
	e.failed(err)
	remotes := cluster.Remotes()
	clients, fromErr := resolve(all, remotes, q.From)
	servers, toErr := resolve(all, remotes, q.To)
	if err = cmp.Or(fromErr, toErr); err != nil {
		return nil, err
	}
	var pairs [][2]end
	for _, from := range clients {
		for _, to := range servers {
			if !from.remote || !to.remote {
				pairs = append(pairs, [2]end{from, to})
			}
		}
	}
	switch {
	case pairs == nil:
		return nil, EndError{fmt.Errorf("neither %s nor %s is on this client; run doctor on one of theirs", clients[0].name, servers[0].name)}
	case len(pairs) > mostPairs:
		return nil, EndError{fmt.Errorf("those workloads have %d pairs of containers, and doctor follows at most %d; give a container's ID", len(pairs), mostPairs)}
	case len(e.view.Networks) == 0:
		if err := e.readRules(); err != nil {
			return nil, err
		}
	}
	for _, pair := range pairs {
		from, to := pair[0], pair[1]
		addr, err := aim(from, to)
		if err != nil {
			return nil, err
		}
		c := connection{exam: e, remotes: remotes, first: trace.Packet{Protocol: q.Protocol, Dst: netip.AddrPortFrom(addr, q.Port)}}
		c.Path = Path{Port: config.Port{Protocol: q.Protocol, HostPort: q.Port}.String(), From: from.name, To: c.first.Dst.String() + "/" + q.Protocol.String()}
		c.follow(from, to)
		paths = append(paths, c.Path)
	}
	return e.withUnread(paths), nil
}

// connection is one that is being followed.
type connection struct {
	*exam
	Path
	first trace.Packet
	// client and server are nil for the host and for other machines.
	client, server *store.Record
	// remotes are the allocations on a cluster's other clients.
	remotes []model.Remote
}

func (c *connection) follow(from, to end) {
	for _, a := range slices.Concat(from.attachments, to.attachments) {
		if why := c.unavailable(a); why != nil {
			c.step("source", "", why...)
			return
		}
	}
	start := c.fromContainer
	if len(from.attachments) == 0 {
		start = c.fromAddress
	}
	if !start(from) {
		return
	}
	aimed := c.first.Dst
	dnat := c.redirect(&c.first)
	if at := slices.IndexFunc(c.running, func(a attach.Attachment) bool { return a.Holds(c.first.Dst.Addr()) }); at >= 0 {
		c.step("dnat", "", leftOut(c.running[at])...)
		return
	}
	c.server = c.holder(c.first.Dst.Addr())
	if c.server != nil {
		c.ContainerID = c.server.ContainerID
	}
	if records := c.records(); len(records) > 0 || dnat != nil {
		c.followRules(&c.Path, records...)
	}
	switch {
	case dnat != nil && !c.first.Published.IsValid():
		c.step("dnat", "", unjudged("dnat", "it may be redirected by "+redirection(*dnat), "doctor cannot tell which server gets it", "ask again with --to each server's own address"))
		return
	case dnat != nil && dnat.Unsure:
		c.step("dnat", "", unjudged("dnat", "a rule that doctor cannot judge may redirect it before gangway does", "another server may get it", "see `gangway doctor --port`"))
	case dnat != nil && dnat.Table.Own:
		c.step("dnat", fmt.Sprintf("%s is published, and leads to %s", aimed, c.first.Dst))
	case dnat != nil:
		c.step("dnat", fmt.Sprintf("it is sent on to %s, by %s", c.first.Dst, redirection(*dnat)))
	}
	c.arrive(c.cross())
}

func (c *connection) records() []*store.Record {
	return slices.DeleteFunc([]*store.Record{c.client, c.server}, func(r *store.Record) bool { return r == nil })
}

// vacant reports an address on n that no container has. On a shared bridge another machine may.
func (c *connection) vacant(n *kernel.Network, addr netip.Addr) Finding {
	f := Finding{
		Check: "address", Severity: Fault, Network: n.Name, Message: fmt.Sprintf("none of gangway's containers on network %s has the address %s", n.Name, addr),
		Effect: "nothing answers there", Remedy: "see `gangway ls` for the addresses in use",
	}
	if n.LAN() || n.Shared() || n.Bridge == "" {
		f.Severity, f.Unjudged, f.Effect = Note, true, "doctor cannot see whether another machine answers there"
	}
	return f
}

// cross adds the steps on the host.
func (c *connection) cross() *trip {
	p, n := c.first, &kernel.Network{}
	if c.client != nil {
		n = c.networkOf(c.client)
	}
	if c.server != nil {
		n = c.networkOf(c.server)
		p.Out = c.linkOf(n, p.Dst.Addr())
	}
	if p.Bridged && p.Published.IsValid() {
		p.Bridged = p.Out == p.In
	} else if p.Bridged {
		p.Out = p.In
	}
	t := c.travel(p)
	routing, holds := c.routeFaults(t), "the host has its routes both ways"
	if p.Bridged {
		holds = "it only crosses bridge " + p.In.Name
	}
	c.step("route", holds, append(routing, c.bridgeFaults(n, t)...)...)
	ends := slices.DeleteFunc(slices.Clone(c.view.Attachments), func(a attach.Attachment) bool { return !slices.Contains(c.records(), a.Record) })
	c.step("policy", "neither ingressPolicy nor a policy drops it", append(c.policyDrops(t), c.closedPods(ends...)...)...)

	f := flow{kind: asked, name: p.Src.Addr().String(), samples: []*trip{t}, forth: between(&t.forth), back: between(&t.back).established()}
	drops := c.obstacles(n, []flow{f})
	for i := range drops {
		if !drops[i].Unjudged {
			drops[i].Severity = Fault
		}
	}
	c.followFirewall(&c.Path, drops)
	return t
}

func between(l *leg) passage {
	to := addressed("daddr", "-d", ipconv.Single(l.Dst.Addr()))
	return addressed("saddr", "-s", ipconv.Single(l.Src.Addr())).and(to.nft, to.iptables...)
}

// bridgeFaults finds what the bridge itself does to a connection between two of its ports.
func (c *connection) bridgeFaults(n *kernel.Network, t *trip) []Finding {
	p := &t.forth
	if c.client == nil || c.server == nil || p.In != p.Out {
		return nil
	}
	f := Finding{Check: "bridge", Severity: Fault, Network: n.Name, Effect: "the bridge does not pass the connection on"}
	switch filtered := c.filters(n.Bridge, p.Dst.Addr().Is6()); {
	case c.client == c.server && filtered && !n.Link.Hairpin:
		f.Message = "with br_netfilter on, a container reaches itself through a DNAT only in hairpin mode"
		f.Remedy = remedyFor(n.Network, `set "hairpinMode": true in the conflist, and restart the container`,
			"set bridge_network_hairpin_mode = true in Nomad's client block, and restart the client and the allocation")
	case c.client != c.server && (p.Bridged || filtered) && n.Isolated() && c.networkOf(c.client).Isolated():
		f.Message, f.Remedy = fmt.Sprintf("network %s isolates its containers from each other", n.Name), "if that is not meant, change portIsolation or ingressPolicy in the conflist"
	case p.Bridged && fmt.Sprint(c.client.VLANs) != fmt.Sprint(c.server.VLANs):
		f = unjudged(f.Check, "the two containers have different VLAN settings", "they reach each other only in a VLAN that both are in", "see `bridge vlan`")
	default:
		return nil
	}
	return []Finding{f}
}

// policyDrops explains the verdicts of gangway's own tables.
func (c *connection) policyDrops(t *trip) []Finding {
	drops := ownedBy(true, t.forth.drops)
	// A connection that is surely refused has no reply.
	if !stops(drops) {
		drops = append(drops, ownedBy(true, t.back.drops)...)
	}
	var found []Finding
	for _, v := range drops {
		f := Finding{Check: "policy", Severity: Fault, Effect: "the connection gets no answer", Message: "gangway drops it, by " + locate(v)}
		switch base := v.Path[0].Chain; {
		case v.Table.Table == nat.Inet:
			f.Check, f.Remedy = "ingress-policy", "connect to a published port; or, if that is not meant, change ingressPolicy or ingressCIDRs in the conflist"
		case base == "forward_ingress" && c.server != nil:
			f.Network, f.Message, f.Details = c.server.Network.Name, fmt.Sprintf("no policy allows it into %s", withGroup(c.server)), []string{f.Message}
			f.Remedy = fmt.Sprintf("if that is not meant, add an ingress rule for this client and port %d/%s to a policy that selects the server", t.forth.Dst.Port(), t.forth.Protocol)
		case strings.HasSuffix(base, "_egress") && c.client != nil:
			f.Network, f.Message, f.Details = c.client.Network.Name, fmt.Sprintf("no policy allows it out of %s", withGroup(c.client)), []string{f.Message}
			f.Remedy = fmt.Sprintf("if that is not meant, add an egress rule for %s to a policy that selects the client", t.forth.Dst)
		default:
			f.Remedy = "if that is not meant, `nft list ruleset` shows the rule and its purpose"
		}
		if v.Unsure {
			f.Severity, f.Unjudged, f.Effect = Note, true, "that turns on a match which doctor cannot judge"
		}
		found = append(found, f)
	}
	return fold(found)
}

// arrive adds the steps at the far end.
func (c *connection) arrive(t *trip) {
	p := t.forth.Packet
	at := slices.IndexFunc(c.view.Networks, func(n *kernel.Network) bool { return kernel.InSubnets(n.Subnets, p.Dst.Addr()) })
	switch remote := remoteAt(c.remotes, p.Dst.Addr()); {
	case c.server != nil:
		c.followInside(&c.Path, c.server, []trace.Packet{p}, c.inside(c.server, flow{kind: asked, owner: c.server, routed: true, samples: []*trip{t}}))
	case p.ToHost:
		holds, found := listening("the host", []trace.Packet{p}, c.listeners(p.Protocol))
		c.step("listener", holds, found...)
	case remote != nil:
		c.step("beyond", "", unjudged("beyond", "it goes on to "+describeRemote(remote), "that client judges what the server lets in",
			fmt.Sprintf("on %s, run `gangway doctor --from %s --to %s`", remote.Client, c.first.Src.Addr(), p.Dst)))
	case at >= 0:
		c.step("listener", "", c.vacant(c.view.Networks[at], p.Dst.Addr()))
	case !t.forth.route.Discards:
		f := unjudged("beyond", fmt.Sprintf("it leaves by %s with the source %s, and doctor cannot see beyond the host", p.Out.Name, p.Client().Addr()),
			"a router, a firewall or the server itself may still refuse it", "if it fails, watch it with `tcpdump -ni any`, here and at the server")
		if c.client != nil && !p.Masquerade.IsValid() {
			f.Details = []string{"it is not masqueraded, so the server needs a route back to " + p.Src.Addr().String()}
		}
		c.step("beyond", "", f)
	}
}
