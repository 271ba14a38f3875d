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
	type crossing struct {
		link trace.Link
		addr netip.Addr
	}
	var packets []*trace.Packet
	for _, f := range flows {
		for _, t := range f.samples {
			packets = append(packets, &t.forth.Packet)
		}
	}
	found, seen := e.ipsec(packets), map[crossing]bool{}
	for _, p := range packets {
		for _, c := range []crossing{{p.In, p.Src.Addr()}, {p.Out, p.Dst.Addr()}} {
			if seen[c] {
				continue
			}
			seen[c] = true
			found = append(found, e.blockedPort(c.addr)...)
			if !p.Bridged && c.link != loopback {
				found = append(append(found, e.discovery(c.link, c.addr)...), e.programs(c.link)...)
			}
		}
	}
	return append(e.drops(n, flows), about(n.Name, fold(found)...)...)
}

// discovery finds what keeps the host and a neighbour from learning each other's MACs.
// For IPv6 it traces a solicitation and an advertisement in each direction.
func (e *exam) discovery(by trace.Link, neighbour netip.Addr) (found []Finding) {
	on := e.byIndex[by.Index]
	if on == nil || !e.isNeighbour(by, neighbour) {
		return nil
	}
	f := Finding{Check: "neighbours", Severity: Fault}
	if noARP := on.Attrs().RawFlags&unix.IFF_NOARP != 0; noARP && on.Type() == "bridge" {
		f.Message, f.Effect = fmt.Sprintf("bridge %s has ARP turned off", by.Name), "the host and the containers on it cannot find each other"
		f.Remedy, f.Commands = "turn it on", []string{shell("ip", "link", "set", "dev", by.Name, "arp", "on")}
		return []Finding{f}
	} else if noARP || neighbour.Is4() {
		return nil
	}
	f.Effect = fmt.Sprintf("no IPv6 gets through by %s, once the kernel has forgotten its neighbours there", by.Name)
	f.Remedy = "accept it, and save the rules with the host's own"
	meet := func(p trace.Packet, way passage) {
		kind := fmt.Sprint(p.Discovery)
		for _, v := range ownedBy(false, e.tracer.LocalDrops(&p)) {
			f.Message = fmt.Sprintf("%s drops IPv6 neighbour discovery on %s", locate(v), by.Name)
			f.Commands = insertions(v, way.and("icmpv6 type "+kind, "-p", "ipv6-icmp", "--icmpv6-type", kind))
			if f.Severity, f.Unjudged = Fault, v.Unsure; v.Unsure {
				f.Severity, f.Message = Note, f.Message+", unless a match that doctor cannot judge exempts it"
			}
			found = append(found, f)
		}
	}
	own := e.addressOn(by, true).Addr()
	for _, kind := range []uint8{trace.Solicitation, trace.Advertisement} {
		in, out := trace.Discover(kind, neighbour, own), trace.Discover(kind, own, neighbour)
		in.In, in.ToHost, out.Out, out.FromHost = by, true, by, true
		meet(in, leaving(by))
		meet(out, entering(by))
	}
	return found
}

// programs notes what runs on a link before the firewall, or after it.
func (e *exam) programs(on trace.Link) []Finding {
	kinds, err := e.host.Links().Programs(e.byIndex[on.Index])
	if e.failed(err) || len(kinds) == 0 {
		return nil
	}
	return []Finding{unjudged("link-programs", fmt.Sprintf("link %s has %s", on.Name, strings.Join(kinds, " and ")),
		"packets may be dropped or redirected there, which doctor cannot judge", "if traffic is lost, see `tc filter show dev LINK ingress`, the same with `egress`, and `ip -d link`")}
}

// blockedPort finds a container whose port of the bridge passes nothing, as the spanning tree may leave it.
func (e *exam) blockedPort(addr netip.Addr) []Finding {
	r := e.holder(addr)
	if r == nil || !r.OwnsLink() {
		return nil
	}
	portState, err := e.host.Links().BlockedPort(r.Name)
	if e.failed(err) || portState == "" {
		return nil
	}
	return []Finding{{
		Check: "bridge", Severity: Fault, Message: fmt.Sprintf("link %s of %s is a port of bridge %s in the state %s", r.Name, r, r.Network.Bridge, portState),
		Effect: "the bridge passes nothing to or from the container",
		Remedy: "if the bridge runs the spanning tree, wait for that or turn it off; if not, run `bridge link set dev LINK state 3`",
	}}
}

// ipsec notes the policies that cover any of packets. The kernel applies them after routing, and no route shows them.
func (e *exam) ipsec(packets []*trace.Packet) []Finding {
	selectors, err := link.IPsecSelectors()
	e.failed(err)
	var found []Finding
	for _, s := range selectors {
		covered := func(p *trace.Packet) bool {
			return !p.Bridged && (s.Joins(p.Src.Addr(), p.Dst.Addr()) || s.Joins(p.Client().Addr(), p.Dst.Addr()) || s.Joins(p.Src.Addr(), p.Published.Addr()))
		}
		if slices.ContainsFunc(packets, covered) {
			found = append(found, unjudged("ipsec", fmt.Sprintf("an IPsec policy covers traffic from %s to %s", s.From, s.To),
				"containers' packets may be sent into its tunnel or dropped, which doctor cannot judge", "if traffic is lost, see `ip xfrm policy`, and exempt the containers' subnets"))
		}
	}
	return found
}
