package nomad

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// A claimant keeps this client's Variable. Every write is a check-and-set, so the
// servers decide whose a subnet is. It belongs to the task taskClaim.
type claimant struct {
	*agent
	// held is the claim as it was last written. It has no subnets before the first, and after it is lost.
	held store.Claim
	// trying is the subnets of a write whose outcome is not known.
	trying []netip.Prefix
	// resumed says that the first run is to come, and that the stored claim will do until the servers say otherwise.
	resumed bool
}

// An owner says whose a subnet's Variable is.
type owner int

const (
	// ours is this machine's, from this boot or an earlier one.
	ours owner = iota
	// taken is this machine's, and a copy of its disk has written it since.
	taken
	// original has this client's ID, and is that of the machine whose disk this one has a copy of.
	original
	// other has another ID.
	other
)

// maxRefused bounds the list of copies in a Variable.
const maxRefused = 16

// whose decides between the machines that have one ID. copied says that this machine
// has neither the MAC nor the address that the Variable names.
func whose(stored store.Client, held store.Claim, here kernel.Origin, copied bool) owner {
	switch {
	case stored.ID != held.ID:
		return other
	case stored.Origin == here:
		return ours
	case slices.Contains(stored.Refused, here):
		return original
	case held.Origin == here:
		return taken
	case copied:
		return original
	default:
		return ours
	}
}

// sync gives this client a subnet, and tells the others its addresses and allocations.
func (c *claimant) sync(ctx context.Context) error {
	if c.resumed { // the tasks that need this one must not wait for the servers
		c.resumed = false
		c.loop.Request(taskClaim)
		return nil
	}
	cluster := c.heard.now()
	if !cluster.whole {
		return nil // it runs again once that is heard
	}
	host, err := attach.Open()
	if err != nil {
		return err
	}
	defer host.Close()
	m, err := survey(host, c.Options)
	if err != nil {
		return err
	}
	if c.held.ID == "" {
		c.held = recall(cluster, m)
	}
	m.others = slices.DeleteFunc(cluster.others(""), func(known *client) bool { return known.ID == c.held.ID })
	if m.clash(c.Ranges) == nil {
		if !c.accepted.Swap(true) {
			c.loop.Request(taskPeers)
		}
		if err := c.leaveOldRange(ctx, m); err != nil {
			return err
		}
	}
	// The first try is for the lowest subnet. Those who lose it scatter.
	for start := uint64(0); ; start = mathrand.Uint64N(maxClients) {
		subnets, err := c.choose(cluster, m, start)
		if err != nil {
			return err
		}
		if err := c.write(ctx, host, cluster, m, subnets); !errors.Is(err, errRaced) {
			return err
		}
		cluster = c.heard.now()
	}
}

// recall returns the claim that this machine made in this boot before it lost its state, or else a new ID.
func recall(cluster view, m machine) store.Claim {
	for _, known := range cluster.clients {
		if known.Origin == m.claim.Origin && known.MAC == m.claim.MAC {
			return known.Claim
		}
	}
	return store.Claim{ID: rand.Text()}
}

// leaveOldRange gives up a subnet that cidrs no longer has, once no allocation is in it.
func (c *claimant) leaveOldRange(ctx context.Context, m machine) error {
	if c.held.Subnets == nil || c.Ranges.offers(c.held.Subnets[0]) || len(m.allocations) > 0 {
		return nil
	}
	path := pathOf(c.held)
	v, err := c.servers.read(ctx, path)
	if err != nil {
		return err
	}
	c.lose("cidrs no longer has it")
	if v == nil {
		return nil
	}
	if stored, err := decode(v); err != nil || stored.Origin != m.claim.Origin {
		return nil //nolint:nilerr // it is another's to free
	}
	return c.servers.replace(ctx, path, v, nil)
}

// choose returns the subnets that this client has, or else some that seem free.
func (c *claimant) choose(cluster view, m machine, start uint64) (subnets []netip.Prefix, err error) {
	if c.held.Subnets != nil {
		subnets, warning := c.Ranges.keep(c.held.Subnets, m)
		c.loop.Warn("range", warning)
		return subnets, nil
	}
	if c.loop.Warn("range", nil); c.trying != nil {
		return c.trying, nil
	}
	if err := m.clash(c.Ranges); err != nil {
		return nil, err
	}
	used := map[netip.Prefix]bool{}
	for _, known := range cluster.clients {
		for _, subnet := range known.Subnets {
			used[subnet] = true
		}
	}
	c.trying, err = c.Ranges.free(start, func(subnets []netip.Prefix) bool {
		return used[subnets[0]] || used[subnets[len(subnets)-1]] || cluster.unreadable[pathOf(store.Claim{Subnets: subnets})] != nil
	})
	return c.trying, err
}

// write makes the Variable of subnets say what the machine has. It fails with errRaced if they are another's.
func (c *claimant) write(ctx context.Context, host *attach.Host, cluster view, m machine, subnets []netip.Prefix) error {
	want := client{store.Client{Claim: m.claim, Name: c.Name, Since: time.Now().UTC()}, m.allocations}
	want.ID, want.Subnets = c.held.ID, subnets
	path := pathOf(want.Claim)
	if known := cluster.clients[path]; known != nil && known.says(want) {
		c.hold(want.Claim)
		return nil
	}
	v, err := c.servers.read(ctx, path)
	if err != nil {
		return err
	}
	if v != nil {
		if err := c.succeed(host, v, &want); err != nil {
			return err
		}
	}
	items, leftOut := want.encode()
	c.loop.Warn("allocations", warnOfLeftOut(leftOut))
	if v == nil || store.Digest(v.Items) != store.Digest(items) {
		if err := c.servers.replace(ctx, path, v, items); err != nil {
			return err
		}
	}
	c.hold(want.Claim)
	return nil
}

func (c client) says(want client) bool {
	return store.Digest(c.Claim, c.Name, c.allocations) == store.Digest(want.Claim, want.Name, want.allocations)
}

// succeed has want carry on from the Variable v, or fails with errRaced if that is another machine's.
func (c *claimant) succeed(host *attach.Host, v *api.Variable, want *client) error {
	stored, err := decode(v)
	if err != nil {
		c.trying = nil
		return fmt.Errorf("the Variable %s cannot be read: %w; upgrade this agent, or run `nomad var purge -namespace gangway %[1]s`", v.Path, err)
	}
	copied, err := host.Copied(stored.Claim)
	if err != nil {
		return err
	}
	switch whose(stored.Client, c.held, want.Origin, copied) {
	case other:
		c.lose("client " + stored.Name + " has it")
		return errRaced
	case original:
		c.held.ID = rand.Text()
		c.lose("this machine has a copy of the disk of client " + stored.Name)
		return errRaced
	case taken:
		stored.Refused = append(stored.Refused[max(0, len(stored.Refused)+1-maxRefused):], stored.Origin)
	case ours:
	}
	if want.Refused = stored.Refused; stored.Origin == want.Origin && slices.Equal(stored.Addrs, want.Addrs) {
		want.Since = stored.Since
	}
	return nil
}

func (c *claimant) lose(why string) {
	if c.held.Subnets != nil {
		slog.Warn("giving up the subnet", "subnets", c.held.Subnets, "reason", why)
	}
	lost := c.held
	lost.Subnets = nil
	c.hold(lost)
}

// hold hands a claim to the loop's tasks.
func (c *claimant) hold(claim store.Claim) {
	if !slices.Equal(claim.Subnets, c.held.Subnets) && claim.Subnets != nil {
		slog.Info("claimed", "subnets", claim.Subnets, "variable", pathOf(claim))
	}
	c.held, c.trying = claim, nil
	if before := c.claim.Swap(&claim); before == nil || store.Digest(before) != store.Digest(claim) {
		c.loop.Request(taskPeers)
	}
}

func warnOfLeftOut(leftOut []store.Allocation) *daemon.Warning {
	if leftOut == nil {
		return nil
	}
	w := leftOut[0].Workload
	return &daemon.Warning{
		Message: fmt.Sprintf("%d allocations do not fit in this client's Variable, such as %s of job %s/%s", len(leftOut), leftOut[0].ID, w.Namespace, w.Name),
		Effect:  "jobs on other clients do not reach their published ports, and no selector there matches them",
		Remedy:  "give those jobs fewer ports",
	}
}
