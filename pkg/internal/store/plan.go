package store

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// planFormat is the version of the plan that this build writes.
const planFormat = 2

// Plan is the inputs that last one boot, and what gangway must undo. With it, the
// usual ADD needs no other record. The records can rebuild its networks.
type Plan struct {
	Format int           `json:"format"`
	Origin kernel.Origin `json:"origin"`
	// Epoch tells this plan from the ones before it.
	Epoch    int64      `json:"epoch"`
	Networks []*Network `json:"networks,omitempty"`
	// LeaseDirs maps each folder of leases that has been audited to its network.
	LeaseDirs map[string]string `json:"leaseDirs,omitempty"`
	// PolicyDigest is that of the policy files in force. It is empty for none.
	PolicyDigest string `json:"policyDigest,omitzero"`
	Undo         Undo   `json:"undo,omitzero"`
	Stamp        Stamp  `json:"stamp,omitzero"`
	// Adds counts ADDs, to time the sweep of dead records.
	Adds uint64 `json:"adds,omitzero"`
}

// Undo lists the changes to the host that nothing on it shows to be gangway's.
// Each is taken back once nothing needs it.
type Undo struct {
	Gateways []Gateway `json:"gateways,omitempty"`
	// Loopback has the links whose route_localnet gangway turned on.
	Loopback []string `json:"loopback,omitempty"`
	// Zoned holds what gangway added to firewalld.
	Zoned []kernel.ZoneSource `json:"zoned,omitempty"`
}

// Gateway is an address that gangway put on a link.
type Gateway struct {
	Network string       `json:"network"`
	Bridge  string       `json:"bridge"`
	Link    string       `json:"link"`
	Address netip.Prefix `json:"address"`
}

// Added reports whether gangway put an address on a link.
func (u Undo) Added(link string, address netip.Prefix) bool {
	return slices.ContainsFunc(u.Gateways, func(g Gateway) bool { return g.Link == link && g.Address == address })
}

// NoteGateway notes that gangway puts an address on n's link.
func (u *Undo) NoteGateway(n config.Network, address netip.Prefix) {
	if !u.Added(n.HostLink(), address) {
		u.Gateways = append(u.Gateways, Gateway{n.Name, n.Bridge, n.HostLink(), address})
	}
}

func planPath(origin kernel.Origin) string {
	return fmt.Sprintf("%s/plan-%d.json", RunDir, origin.Netns)
}

// LoadPlan returns origin's plan, or an empty one with no stamp.
func LoadPlan(origin kernel.Origin) (*Plan, error) { return loadPlan(planPath(origin), origin) }

func loadPlan(path string, origin kernel.Origin) (*Plan, error) {
	plan := &Plan{}
	err := readJSON(path, plan, &plan.Format, planFormat)
	if err == nil && plan.Format == 1 {
		err = plan.migrate(path)
	}
	if err != nil && !Lost(err) {
		return nil, err
	}
	if err != nil || plan.Origin != origin || slices.Contains(plan.Networks, nil) {
		plan = &Plan{Origin: origin, Epoch: time.Now().UnixNano()}
	}
	plan.Format = planFormat
	if plan.LeaseDirs == nil {
		plan.LeaseDirs = map[string]string{}
	}
	if plan.Stamp.Leases == nil {
		plan.Stamp.Leases = map[string]int64{}
	}
	return plan, nil
}

// migrate reads what a plan of format 1 kept in other places.
func (p *Plan) migrate(path string) error {
	var old struct {
		Format   int
		Networks []struct {
			config.Network
			Subnets []struct {
				kernel.Subnet
				Borrowed bool
			}
			Shared, Loopback, LoopbackBorrowed bool
		}
		Zoned       []kernel.ZoneSource
		Policy      struct{ Digest string }
		Writer      string
		TableHandle uint64
	}
	if err := readJSON(path, &old, &old.Format, 1); err != nil {
		return err
	}
	p.PolicyDigest, p.Undo.Zoned = old.Policy.Digest, old.Zoned
	p.Stamp = Stamp{Release: cmp.Or(old.Writer, "0.1.0"), Table: old.TableHandle}
	for _, n := range old.Networks {
		for _, s := range n.Subnets {
			if n.Link.Gateway && s.Gateway.IsValid() && !s.Borrowed {
				p.Undo.NoteGateway(n.Network, s.GatewayAddress())
			}
		}
		if n.Loopback && !n.LoopbackBorrowed && n.Bridge != "" {
			p.Undo.Loopback = append(p.Undo.Loopback, n.HostLink())
		}
		if n.Loopback && n.HostLink() != n.Bridge && !n.Shared {
			p.Undo.Loopback = append(p.Undo.Loopback, n.Bridge)
		}
	}
	return nil
}

// HasPlan reports whether origin has kept a plan in this /run.
func HasPlan(origin kernel.Origin) bool {
	_, err := os.Lstat(planPath(origin))
	return err == nil
}

// Save writes p in one step.
func (p *Plan) Save() error {
	if err := writeJSON(planPath(p.Origin), p); err != nil {
		return fmt.Errorf("write the plan: %w", err)
	}
	return nil
}
