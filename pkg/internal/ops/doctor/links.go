package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/ops/trace"
)

// obstacles finds what other programs have put in the way of flows, apart from routes.
func (e *exam) obstacles(n *kernel.Network, flows []flow) []Finding {
	var found []Finding
	for _, c := range e.crossings(flows) {
		found = slices.Concat(found, e.discovery(c), e.programs(c.link))
	}
	found = fold(slices.Concat(found, e.blockedPorts(flows), e.ipsec(flows)))
	for i := range found {
		found[i].Network = n.Name
	}
	return append(e.drops(n, flows), found...)
}

// crossing is a link that the host routes a flow by.
type crossing struct {
	link trace.Link
	// neighbour is a machine or container on it, if the flow has one at that end.
	neighbour netip.Addr
}

// crossings returns each link once for each family of neighbour.
func (e *exam) crossings(flows []flow) []crossing {
	var all []crossing
	add := func(on trace.Link, addr netip.Addr) {
		if !e.isNeighbour(on, addr) {
			addr = netip.Addr{}
		}
		known := slices.ContainsFunc(all, func(c crossing) bool { return c.link == on && c.neighbour.BitLen() == addr.BitLen() })
		if !known && on.Index != 0 && on != loopback {
			all = append(all, crossing{on, addr})
		}
	}
	for _, f := range flows {
		for _, t := range f.samples {
			if p := t.forth; !p.Bridged {
				add(p.In, p.Src.Addr())
				add(p.Out, p.Dst.Addr())
			}
		}
	}
	return all
}

// discovery finds what keeps the host and a neighbour from learning each other's MACs.
func (e *exam) discovery(c crossing) []Finding {
	on := e.linkAt(c.link.Index)
	if on == nil || !c.neighbour.IsValid() {
		return nil
	}
	f := Finding{Check: "neighbours", Severity: Fault}
	if noARP := on.Attrs().RawFlags&unix.IFF_NOARP != 0; noARP && on.Type() == "bridge" {
		f.Message, f.Effect = fmt.Sprintf("bridge %s has ARP turned off", c.link.Name), "the host and the containers on it cannot find each other"
		f.Remedy, f.Commands = "turn it on", []string{shell("ip", "link", "set", "dev", c.link.Name, "arp", "on")}
		return []Finding{f}
	} else if noARP || c.neighbour.Is4() {
		return nil
	}
	f.Effect = fmt.Sprintf("no IPv6 gets through by %s, once the kernel has forgotten its neighbours there", c.link.Name)
	f.Remedy = "accept it, and save the rules with the host's own"
	var found []Finding
	for _, o := range e.discoveryDrops(c) {
		f.Message, f.Commands = fmt.Sprintf("%s drops IPv6 neighbour discovery on %s", locate(o.Verdict), c.link.Name), insertions(o)
		if f.Severity, f.Unjudged = Fault, o.Unsure; o.Unsure {
			f.Severity, f.Message = Note, f.Message+", unless a match that doctor cannot judge exempts it"
		}
		found = append(found, f)
	}
	return found
}

// discoveryDrops traces a solicitation and an advertisement in each direction.
func (e *exam) discoveryDrops(c crossing) []*obstacle {
	var all []*obstacle
	meet := func(p trace.Packet, way passage, hooks ...trace.Hook) {
		kind := fmt.Sprint(p.Discovery)
		for _, hook := range hooks {
			for _, v := range e.tracer.Drops(hook, &p) {
				if !v.Table.Own {
					all = append(all, &obstacle{Verdict: v, passages: []passage{way.and("icmpv6 type "+kind, "-p", "ipv6-icmp", "--icmpv6-type", kind)}})
				}
			}
		}
	}
	own := e.addressOn(c.link, true)
	for _, kind := range []uint8{trace.Solicitation, trace.Advertisement} {
		in, out := trace.Discover(kind, c.neighbour, own), trace.Discover(kind, own, c.neighbour)
		in.In, in.ToHost, out.Out, out.FromHost = c.link, true, c.link, true
		meet(in, leaving(c.link), trace.Prerouting, trace.Input)
		meet(out, entering(c.link), trace.Output, trace.Postrouting)
	}
	return all
}

// programs notes what runs on a link before the firewall, or after it.
func (e *exam) programs(on trace.Link) []Finding {
	kinds, err := e.host.Links().Programs(e.linkAt(on.Index))
	if e.failed(err) || len(kinds) == 0 {
		return nil
	}
	return []Finding{unjudged("link-programs", fmt.Sprintf("link %s has %s", on.Name, strings.Join(kinds, " and ")),
		"packets may be dropped or redirected there, which doctor cannot judge", "if traffic is lost, see `tc filter show dev LINK ingress`, the same with `egress`, and `ip -d link`")}
}

// blockedPorts finds containers whose port of the bridge passes nothing, as the spanning tree may leave it.
func (e *exam) blockedPorts(flows []flow) []Finding {
	var found []Finding
	seen := map[netip.Addr]bool{}
	check := func(addr netip.Addr) {
		if seen[addr] {
			return
		}
		seen[addr] = true
		r := e.holder(addr)
		if r == nil || !r.OwnsLink() {
			return
		}
		portState, err := e.host.Links().BlockedPort(r.Name)
		if !e.failed(err) && portState != "" {
			found = append(found, Finding{
				Check: "bridge", Severity: Fault, Message: fmt.Sprintf("link %s of %s is a port of bridge %s in the state %s", r.Name, r, r.Network.Bridge, portState),
				Effect: "the bridge passes nothing to or from the container",
				Remedy: "if the bridge runs the spanning tree, wait for that or turn it off; if not, run `bridge link set dev LINK state 3`",
			})
		}
	}
	for _, f := range flows {
		for _, t := range f.samples {
			check(t.forth.Src.Addr())
			check(t.forth.Dst.Addr())
		}
	}
	return found
}

// ipsec notes the policies that cover a flow. The kernel applies them after routing, and no route shows them.
func (e *exam) ipsec(flows []flow) []Finding {
	selectors, err := link.IPsecSelectors()
	e.failed(err)
	var found []Finding
	for _, s := range selectors {
		covered := func(t *trip) bool {
			p := t.forth
			return !p.Bridged && (s.Joins(p.Src.Addr(), p.Dst.Addr()) || s.Joins(p.Client().Addr(), p.Dst.Addr()) || s.Joins(p.Src.Addr(), p.Published.Addr()))
		}
		if slices.ContainsFunc(flows, func(f flow) bool { return slices.ContainsFunc(f.samples, covered) }) {
			found = append(found, unjudged("ipsec", fmt.Sprintf("an IPsec policy covers traffic from %s to %s", s.From, s.To),
				"containers' packets may be sent into its tunnel or dropped, which doctor cannot judge", "if traffic is lost, see `ip xfrm policy`, and exempt the containers' subnets"))
		}
	}
	return found
}
