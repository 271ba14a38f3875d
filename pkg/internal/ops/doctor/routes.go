package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const routeCheck = "route"

// routing finds what keeps the host from routing n's flows, each way. It names the
// nearest cause alone, and judged is false if that is among the faults that repair mends.
func (e *exam) routing(n *kernel.Network, live []*store.Record, flows []flow) (found []Finding, judged bool) {
	found = e.overlaps(n, live)
	if Worst(found) == Fault {
		return found, true
	}
	if slices.ContainsFunc(e.drift, func(f drift.Fault) bool {
		routes := f.Piece == drift.Sysctl || f.Piece == drift.Route || f.Piece == drift.Address || f.Piece == drift.Link
		return routes && !f.Minor && (f.Network == "" || f.Network == n.Name) && !ofAnyBut(f, live)
	}) {
		return found, false
	}
	detours := e.detours(n, live)
	found = append(found, detours...)
	if slices.ContainsFunc(detours, func(f Finding) bool { return f.Check != routeCheck }) {
		return found, true
	}
	var causes []Finding
	var hit [][]flow
	for _, f := range flows {
		if !f.routed {
			continue
		}
		for _, t := range f.samples {
			for _, cause := range e.routeFaults(t) {
				at := slices.IndexFunc(causes, func(c Finding) bool { return c.Remedy == cause.Remedy && c.Severity == cause.Severity })
				if at < 0 {
					at, causes, hit = len(causes), append(causes, cause), append(hit, nil)
				}
				causes[at].Commands, hit[at] = appendNew(causes[at].Commands, cause.Commands...), append(hit[at], f)
			}
		}
	}
	for i, cause := range causes {
		cause.Network, cause.Effect = n.Name, cause.Effect+"; that concerns "+describe(hit[i])
		found = append(found, cause)
	}
	return found, true
}

// noDefaultRoute notes a host that is on a network, and has no way to the internet for
// containers that are set up for one. No imagined connection goes there then.
func (e *exam) noDefaultRoute(n *kernel.Network, live []*store.Record) []Finding {
	var found []Finding
	for _, a := range e.addresses {
		addr := a.Prefix.Addr()
		wanted := n.Link.Masquerade && len(n.Prefixes(addr.Is6())) > 0 && slices.ContainsFunc(live, (*store.Record).HasDefaultRoute)
		if wanted && addr.IsGlobalUnicast() && !e.isGateway(addr) && e.lookup(towards(faraway(addr.Is6()))).Discards {
			found = append(found, Finding{
				Check: routeCheck, Severity: Note, Network: n.Name, Message: fmt.Sprintf("the host has no default route in IPv%s", familyFlag(addr)[1:]),
				Effect: "containers reach only the networks that the host has other routes to", Remedy: "if they need the internet, see `ip route` and the state of the uplink",
			})
		}
	}
	return fold(found)
}

// ofAnyBut reports whether a fault is that of an attachment that is not among records.
func ofAnyBut(f drift.Fault, records []*store.Record) bool {
	return len(records) > 0 && !slices.ContainsFunc(records, func(r *store.Record) bool {
		return (f.Attachment == "" || f.Attachment == r.Name) && (!f.Address.IsValid() || r.Holds(f.Address))
	})
}

// routeFaults judges the kernel's routes for both directions of t.
func (e *exam) routeFaults(t *trip) []Finding {
	for _, l := range []*leg{&t.forth, &t.back} {
		if _, sure := l.Mark(); !sure && !l.Bridged && e.routesByMark(l.Dst.Addr().Is6()) {
			return []Finding{unjudged(routeCheck, "a routing rule goes by packets' marks, and a firewall rule sets a mark that doctor cannot work out",
				fmt.Sprintf("packets to %s may take another route than they should", l.Dst.Addr()), "see `ip rule`, and watch the packets with `tcpdump -ni any`")}
		}
		if f, wrong := e.routeFault(l); wrong {
			return []Finding{f}
		}
	}
	return nil
}

func (e *exam) routesByMark(ipv6 bool) bool {
	marks, err := e.host.Links().RoutesByMark(ipv6)
	e.failed(err)
	return marks
}

func (e *exam) routeFault(l *leg) (f Finding, wrong bool) {
	out := e.byIndex[l.route.Index]
	f = Finding{Check: routeCheck, Severity: Fault, Effect: "those packets are lost"}
	switch {
	case l.route.Index != l.Out.Index && e.lacksGateway(l):
		f.Message = fmt.Sprintf("the host has no address on %s, and so no route for %s", l.Out.Name, l)
		f.Remedy = `set "isGateway": true in the conflist, and restart the containers`
	case l.route.Discards:
		return e.refusal(l), true
	case l.ToHost && l.route.Local:
		return f, false
	case l.Reply && !l.ToHost && l.route.Index != l.Out.Index && !l.route.Local && e.holder(l.Dst.Addr()) == nil:
		return e.wrongWayBack(l), true
	case l.ToHost || l.route.Index != l.Out.Index:
		f.Message = fmt.Sprintf("the host routes %s by %s, which does not lead there", l, traceLink(out).Name)
		f.Remedy = "correct the route or the routing rule; " + showRoute(l)
	case slices.ContainsFunc(e.view.Networks, func(n *kernel.Network) bool { return n.HostLink() == l.Out.Name }):
		return f, false // a bridge with no container has no carrier, and repair checks the rest
	case out != nil && (out.Type() == "dummy" || out.Attrs().RawFlags&unix.IFF_LOWER_UP == 0):
		f.Message = fmt.Sprintf("the host routes %s by %s, which has no carrier or leads nowhere", l, out.Attrs().Name)
		f.Remedy = fmt.Sprintf("connect %s, or route that traffic by another link", out.Attrs().Name)
	default:
		return f, false
	}
	return f, true
}

// lacksGateway reports whether l is bound for a container on a link where the host has no address.
func (e *exam) lacksGateway(l *leg) bool {
	return e.holder(l.Dst.Addr()) != nil && !e.addressOn(l.Out, l.Dst.Addr().Is6()).IsValid()
}

func (l *leg) String() string {
	if l.Reply {
		return fmt.Sprintf("replies from %s to %s", l.Src.Addr(), l.Dst.Addr())
	}
	return fmt.Sprintf("packets from %s to %s", l.Src.Addr(), l.Dst.Addr())
}

func showRoute(l *leg) string {
	family := familyFlag(l.Dst.Addr())
	return fmt.Sprintf("`ip %[1]s rule` and `ip %[1]s route show table all` list them", family)
}

// refusal says why the kernel has no route for l, which it does not say itself.
func (e *exam) refusal(l *leg) Finding {
	f := Finding{
		Check: routeCheck, Severity: Fault, Effect: "those packets are lost",
		Message: fmt.Sprintf("the host has no route for %s, or a route or a routing rule refuses them", l),
		Remedy:  "add a route, or remove the blackhole, unreachable or prohibit entry; " + showRoute(l),
	}
	if l.FromHost || l.Dst.Addr().Is6() {
		return f
	}
	setting := func(name, key string) link.Sysctl { return link.Sysctl("ipv4/conf/" + name + "/" + key) }
	filter, reverse := max(setting("all", "rp_filter").Get(), setting(l.In.Name, "rp_filter").Get()), e.lookup(towards(l.Src.Addr()))
	switch forwarding := setting(l.In.Name, "forwarding"); {
	case !l.ToHost && forwarding.Get() == "0":
		f.Check, f.Message, f.Remedy = "sysctls", fmt.Sprintf("sysctl %s is 0, so the host does not pass on %s", forwarding, l), "turn it on"
		f.Commands = []string{shell("sysctl", "-w", "net/"+string(forwarding)+"="+link.ForwardingOn())}
	case filter == "1" && reverse.Index != l.In.Index && !reverse.Discards:
		f.Check = "rp-filter"
		f.Message = fmt.Sprintf("rp_filter drops %s: they come in by %s, and the host routes that source by %s", l, l.In.Name, traceLink(e.byIndex[reverse.Index]).Name)
		f.Remedy = fmt.Sprintf("correct the route, or make the filter of %s loose and keep that in /etc/sysctl.d", l.In.Name)
		f.Commands = []string{shell("sysctl", "-w", "net/"+string(setting(l.In.Name, "rp_filter"))+"=2")}
	case filter > "0":
		f.Details = []string{"rp_filter is on, so they are also refused unless the way back leads out by " + l.In.Name}
	}
	return f
}

// wrongWayBack judges replies that leave by another link than their client came in by.
// That is a fault where the host's own replies know better.
func (e *exam) wrongWayBack(l *leg) Finding {
	came, leaves := l.Out, traceLink(e.byIndex[l.route.Index])
	message := fmt.Sprintf("%s leave by %s, though the connection came in by %s", l, leaves.Name, came.Name)
	aim := cmp.Or(l.Published.Addr(), e.addressOn(came, l.Dst.Addr().Is6()).Addr())
	own := link.Query{Src: netip.AddrPortFrom(aim, 0), Dst: l.Dst}
	ours := e.match(own)
	if ours.Index != came.Index && !e.isNeighbour(came, l.Dst.Addr()) {
		return unjudged("reply-route", message, "the replies are lost unless the network beyond "+leaves.Name+" passes them on",
			fmt.Sprintf("if they are lost, route those clients by %s", came.Name))
	}
	f := Finding{
		Check: "reply-route", Severity: Fault, Message: message,
		Effect: "the client gets no answer, as routers and firewalls drop what comes from the wrong network",
		Remedy: fmt.Sprintf("route those clients by %s; %s", came.Name, showRoute(l)),
	}
	if ours.Index != came.Index || !l.Published.IsValid() {
		return f
	}
	// The mark is one of its own for each link, in bits that kube-proxy and the common VPNs leave alone.
	mark, family := "0x"+strconv.FormatInt(int64(came.Index%0xff+1)<<24, 16), map[bool]string{false: "ip", true: "ip6"}[aim.Is6()]
	f.Remedy = fmt.Sprintf("a reply has the container's address when it is routed, so a rule for the source %s misses it; "+
		"mark the replies, route by the mark, and save both with the host's own rules", aim)
	f.Commands = []string{
		shell("nft", "add table inet reply_routes { chain prerouting { type filter hook prerouting priority mangle; }; }"),
		shell("nft", fmt.Sprintf("add rule inet reply_routes prerouting ct direction reply ct status dnat ct original %s daddr %s meta mark set %s", family, aim, mark)),
		shell("ip", familyFlag(aim), "rule", "add", "fwmark", mark, "lookup", strconv.Itoa(ours.Table), "priority", "2"),
	}
	return f
}
