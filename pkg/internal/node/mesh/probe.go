package mesh

import (
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
)

const (
	// A round sends its probes, and waits this long for the replies.
	roundTime = time.Second
	// perRound is how many subnets that answer, and how many that do not, a round
	// probes. It is what keeps the cost flat.
	perRound = 16
	// A subnet is lost once it has failed this many probes in a row.
	failuresToLose = 3
	// maxListed bounds the losses in the published file, and the nodes in the metric.
	maxListed = 100
)

// smallerSizes are tried on a subnet that has failed, to find an MTU that fits.
// They are what the tunnel leaves of common links.
var smallerSizes = []int{minMTU, 1200, 1280, 1330, 1350, 1370, 1400, 1410, 1430, 1450, 1500}

// target is a peer's subnet. It is probed from this node's gateway to its own, so
// that both addresses, the route and the size are those of a workload's packet.
type target struct {
	overlay.Route
	unrouted bool
	// other is the peer's second address in the family of Via, if it has one.
	other    netip.Addr
	answered bool
	failures int
	// loss has a Cause while the subnet is lost.
	loss overlay.Loss
}

// prober's fields belong to Probe.
type prober struct {
	view *view
	// Each target is in one of these queues, by how its last probe went.
	good, failing []*target
	buffer        []byte
	published     overlay.Peers
}

// Probe watches the peers until ctx ends. It calls resync, which must not block,
// when it wants SyncRoutes to run.
func (m *Mesh) Probe(ctx context.Context, resync func()) {
	p := &prober{buffer: make([]byte, 1<<16)}
	var listeners []*socket
	for _, ipv6 := range []bool{false, true} {
		if s, err := listen(ipv6); err == nil {
			defer s.close()
			listeners = append(listeners, s)
		} else if !ipv6 { // a kernel may have no IPv6
			slog.Error("cannot probe the other nodes", "err", err)
		}
	}
	for ctx.Err() == nil {
		m.mu.Lock()
		latest := m.latest
		m.mu.Unlock()
		p.follow(latest)
		probes := p.send()
		select {
		case <-ctx.Done():
		case <-time.After(roundTime):
		}
		for _, sent := range probes {
			p.judge(sent.target, sent.finish(p.buffer))
		}
		if p.view == nil || ctx.Err() != nil {
			continue
		}
		for _, s := range listeners {
			s.receive(p.buffer, func(e echo) {
				if m.heed(e, p.view.Peers) {
					resync()
				}
			})
		}
		lost := p.report()
		m.mu.Lock()
		m.lost = lost
		m.mu.Unlock()
	}
}

// follow makes the targets those of v. New ones come first, in an order of this
// node's own, so that all nodes do not probe one peer at once.
func (p *prober) follow(v *view) {
	if v == p.view {
		return
	}
	p.view = v
	addrs, wanted := map[string][]netip.Addr{}, map[overlay.Route]*target{}
	for _, peer := range v.Peers {
		addrs[peer.Key()] = peer.Addrs
	}
	for i, r := range slices.Concat(v.Routes, v.Unrouted) {
		if r.Subnet.IsSingleIP() || !v.Uplink.Gateway(r.Way().IPv6).IsValid() {
			continue
		}
		t := &target{Route: r, unrouted: i >= len(v.Routes)}
		if at := slices.IndexFunc(addrs[r.Way().Node], func(a netip.Addr) bool { return a != r.Via && a.Is6() == r.Via.Is6() }); at >= 0 {
			t.other = addrs[r.Way().Node][at]
		}
		wanted[r] = t
	}
	gone := func(t *target) bool {
		now := wanted[t.Route]
		if now != nil {
			t.other, t.unrouted = now.other, now.unrouted
			delete(wanted, t.Route)
		}
		return now == nil
	}
	p.good, p.failing = slices.DeleteFunc(p.good, gone), slices.DeleteFunc(p.failing, gone)
	var added []*target
	for _, t := range wanted {
		added = append(added, t)
	}
	rand.Shuffle(len(added), func(i, j int) { added[i], added[j] = added[j], added[i] })
	p.good = append(added, p.good...)
}

// probe is a target's echoes on their way. Only a failing target has more than the first socket.
type probe struct {
	*target
	gateway, node, second *socket
}

// send takes a round's targets out of their queues, and probes them.
func (p *prober) send() (probes []probe) {
	good, failing := min(len(p.good), perRound), min(len(p.failing), perRound)
	targets := slices.Concat(p.good[:good], p.failing[:failing])
	p.good, p.failing = p.good[good:], p.failing[failing:]
	for _, t := range targets {
		uplink, mtu := p.view.Uplink, p.view.Plan.MTU
		gateway, err := dial(uplink.Gateway(t.Way().IPv6), overlay.Gateway(t.Subnet))
		if err != nil { // which says nothing of the peer
			slog.Debug("cannot probe", "node", t.Node, "err", err)
			p.queue(t)
			continue
		}
		sent := probe{target: t, gateway: gateway}
		gateway.send(make([]byte, mtu-gateway.headers()))
		if t.failures > 0 {
			for _, size := range smallerSizes {
				if size < mtu {
					gateway.send(make([]byte, size-gateway.headers()))
				}
			}
			from := uplink.Addr(t.Via.Is6())
			sent.node, sent.second = ping(from, t.Via, notice(t.Route)), ping(from, t.other, nil)
		}
		probes = append(probes, sent)
	}
	return probes
}

// ping returns nil if it has no address to send from or to.
func ping(from, to netip.Addr, payload []byte) *socket {
	if !from.IsValid() || !to.IsValid() {
		return nil
	}
	s, err := dial(from, to)
	if err == nil {
		s.send(payload)
	}
	return s
}

func (sent probe) finish(buffer []byte) evidence {
	e := evidence{largest: sent.gateway.finish(buffer), node: sent.node.finish(buffer) > 0}
	if sent.second.finish(buffer) > 0 {
		e.other = sent.other
	}
	return e
}

// judge takes in how a target's probe went, and queues it again.
func (p *prober) judge(t *target, e evidence) {
	defer p.queue(t)
	if t.answered = e.largest >= p.view.Plan.MTU; t.answered {
		if t.loss.Cause != "" {
			slog.Info("a node's workloads are in reach again", "node", t.Node, "subnet", t.Subnet)
		}
		t.failures, t.loss = 0, overlay.Loss{}
		return
	}
	if t.failures++; t.failures < failuresToLose {
		return
	}
	loss := p.view.diagnose(t, e)
	if loss.Cause != t.loss.Cause {
		slog.Error("cannot reach a node's workloads", "node", t.Node, "subnet", t.Subnet, "cause", loss.Cause, "symptom", loss.Symptom, "remedy", loss.Remedy)
	}
	t.loss = loss
}

// queue puts a target that has only begun to fail ahead of those that are lost.
func (p *prober) queue(t *target) {
	switch {
	case t.failures == 0:
		p.good = append(p.good, t)
	case t.failures < failuresToLose:
		p.failing = slices.Insert(p.failing, 0, t)
	default:
		p.failing = append(p.failing, t)
	}
}

// report publishes what the probes have found, and returns the cause for each lost node.
func (p *prober) report() map[string]overlay.Cause {
	peers := overlay.Peers{Time: time.Now(), Tunnel: netip.AddrPortFrom(cmp.Or(p.view.Uplink.Addr(false), p.view.Uplink.Addr(true)), p.view.Port)}
	for _, t := range p.good {
		if t.answered {
			peers.Answering++
		}
	}
	var losses []*overlay.Loss
	for _, t := range p.failing {
		if t.loss.Cause != "" {
			losses = append(losses, &t.loss)
		}
	}
	slices.SortFunc(losses, func(a, b *overlay.Loss) int { return cmp.Or(cmp.Compare(a.Node, b.Node), a.Subnet.Compare(b.Subnet)) })
	peers.Lost = len(losses)
	causes := map[string]overlay.Cause{}
	for i, loss := range losses {
		causes[loss.Node] = cmp.Or(causes[loss.Node], loss.Cause)
		if i < maxListed {
			peers.Losses = append(peers.Losses, *loss)
		}
	}
	last := p.published
	same := last.Answering == peers.Answering && last.Lost == peers.Lost && slices.Equal(last.Losses, peers.Losses)
	if !same || peers.Time.Sub(last.Time) > overlay.PeersLifetime/3 {
		if err := peers.Publish(); err != nil {
			slog.Error("cannot leave the probes' results for doctor", "err", err)
		}
		p.published = peers
	}
	return causes
}
