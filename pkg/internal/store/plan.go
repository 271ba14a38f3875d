package store

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Plan is the networks that should be set up on this host. Bridges, gateways
// and rules all follow from it, so the usual ADD needs no other record. Like
// them it lasts one boot, and the records can rebuild it.
type Plan struct {
	Format int    `json:"format"`
	Origin Origin `json:"origin"`
	// Epoch tells this plan from the ones before it.
	Epoch    int64      `json:"epoch"`
	Networks []*Network `json:"networks,omitempty"`
	// LeaseDirs maps each folder of leases that has been audited to its network.
	LeaseDirs map[string]string `json:"leaseDirs,omitempty"`
	// LeaseStamps has the stamp of each such folder whose leases alone say which
	// addresses are free, as gangway's own changes leave it.
	LeaseStamps map[string]int64 `json:"leaseStamps,omitempty"`
	// Zoned holds what gangway added to firewalld, and so may take out.
	Zoned []ZoneSource `json:"zoned,omitempty"`
	// Sharing names the attachments whose ports another attachment of the same
	// container is to get when they go.
	Sharing []string `json:"sharing,omitempty"`
	Policy  Policy   `json:"policy,omitzero"`

	// Settled is false from before a change to the networks until after it, so
	// that the next call finishes what a killed one began.
	Settled bool `json:"settled"`
	// Records is the stamp of RecordDir as gangway's own changes leave it. Any other means damage.
	Records int64 `json:"records,omitzero"`
	// Writer is the release that last verified the rules.
	Writer string `json:"writer,omitzero"`
	// Generation is the nftables generation at which the rules were right.
	Generation uint32 `json:"generation,omitzero"`
	// Legacy is a digest of the iptables-legacy tables as they were then.
	Legacy string `json:"legacy,omitzero"`
	// FirewallsDue is when the host's firewalls last came to need a look, or zero
	// if they have had it.
	FirewallsDue int64 `json:"firewallsDue,omitzero"`
	// TableHandle tells the table that gangway filled from a reloaded copy.
	TableHandle uint64 `json:"tableHandle,omitzero"`
	// Adds counts ADDs, to time the sweep of dead records.
	Adds uint64 `json:"adds,omitzero"`
}

// Network is a network's latest settings, and every subnet still in use on it.
type Network struct {
	config.Network
	Subnets  []Subnet `json:"subnets,omitempty"`
	LeaseDir string   `json:"leaseDir,omitzero"`
	// Ranges are where gangway itself allocates.
	Ranges []config.Range `json:"ranges,omitempty"`
	// LAN says that the bridge has an uplink.
	LAN bool `json:"lan,omitzero"`
	// Shared says that gangway did not make the bridge, so that an address in the
	// subnet may be another program's.
	Shared bool `json:"shared,omitzero"`
	// ByAddress says that the host's firewalls are opened only for Opened, which has
	// each attachment's addresses under its name.
	ByAddress bool                    `json:"byAddress,omitzero"`
	Opened    map[string][]netip.Addr `json:"opened,omitempty"`
	// Unguarded says that a read-only /proc/sys has left the bridge's accept_ra on.
	Unguarded bool `json:"unguarded,omitzero"`
	// Loopback says that a port is published on 127.0.0.1.
	Loopback bool `json:"loopback,omitzero"`
	// LoopbackBorrowed says that the LAN had route_localnet on before gangway needed it.
	LoopbackBorrowed bool `json:"loopbackBorrowed,omitzero"`
	// SpoofCheck says that a container has macspoofchk or ipspoofchk.
	SpoofCheck bool `json:"spoofCheck,omitzero"`
	// IsolationChain is another plugin's chain that keeps this bridge from the
	// bridges that gangway does not serve yet. It has its say before any accept.
	IsolationChain string `json:"isolationChain,omitzero"`
	// LastAdd names the attachment whose ADD last asked for these settings. Only
	// its failure may take them back.
	LastAdd string `json:"lastAdd,omitzero"`
	// Retired networks go with their last container.
	Retired bool `json:"retired,omitzero"`
}

// Subnet is one subnet of a network.
type Subnet struct {
	Prefix  netip.Prefix `json:"prefix"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	// Borrowed says that the bridge had the gateway address before gangway came.
	Borrowed bool `json:"borrowed,omitzero"`
	// Unused is the address from which on none has been on the bridge, if that is known.
	Unused netip.Addr `json:"unused,omitzero"`
	// Retired subnets go with their last container.
	Retired bool `json:"retired,omitzero"`
}

// ZoneSource is a source in a firewalld zone.
type ZoneSource struct {
	Zone   string       `json:"zone"`
	Source netip.Prefix `json:"source"`
}

// Subnet returns the subnet that a lies in.
func (a Address) Subnet() Subnet { return Subnet{Prefix: a.Prefix.Masked(), Gateway: a.Gateway} }

// Is reports whether s and other are one subnet with one gateway.
func (s Subnet) Is(other Subnet) bool { return s.Prefix == other.Prefix && s.Gateway == other.Gateway }

// GatewayAddress returns the gateway as the bridge holds it.
func (s Subnet) GatewayAddress() netip.Prefix { return netip.PrefixFrom(s.Gateway, s.Prefix.Bits()) }

// Clone returns a copy of n whose subnets can be changed.
func (n *Network) Clone() *Network {
	clone := *n
	clone.Subnets = slices.Clone(n.Subnets)
	return &clone
}

// Use notes that addr is on n's bridge, and reports whether that is the first time.
func (n *Network) Use(addr netip.Addr) bool {
	first, known := true, false
	for i, s := range n.Subnets {
		if !s.Prefix.Contains(addr) {
			continue
		}
		if known = true; !s.Unused.IsValid() || addr.Less(s.Unused) {
			first = false
		} else {
			n.Subnets[i].Unused = addr.Next()
		}
	}
	return first && known
}

// Prefixes returns n's subnets of one family, each once.
func (n *Network) Prefixes(ipv6 bool) []netip.Prefix {
	var prefixes []netip.Prefix
	for _, s := range n.Subnets {
		if s.Prefix.Addr().Is6() == ipv6 && !slices.Contains(prefixes, s.Prefix) {
			prefixes = append(prefixes, s.Prefix)
		}
	}
	return prefixes
}

// OfFamily returns the prefixes of one family.
func OfFamily(prefixes []netip.Prefix, ipv6 bool) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return p.Addr().Is6() != ipv6 })
}

// Find returns the planned network with want's name and bridge, or nil.
func (p *Plan) Find(want config.Network) *Network {
	for _, n := range p.Networks {
		if n.Name == want.Name && n.Bridge == want.Bridge {
			return n
		}
	}
	return nil
}

// Put adds n, in place of any network with its name and bridge.
func (p *Plan) Put(n *Network) {
	if old := p.Find(n.Network); old != nil {
		*old = *n
	} else {
		p.Networks = append(p.Networks, n)
	}
}

func planPath(origin Origin) string { return fmt.Sprintf("%s/plan-%d.json", RunDir, origin.Netns) }

// LoadPlan returns origin's plan, or an empty one that is not settled.
func LoadPlan(origin Origin) (*Plan, error) { return loadPlan(planPath(origin), origin) }

func loadPlan(path string, origin Origin) (*Plan, error) {
	plan := &Plan{}
	err := readJSON(path, plan, &plan.Format)
	if err != nil && !Lost(err) {
		return nil, err
	}
	if err != nil || plan.Origin != origin || slices.Contains(plan.Networks, nil) {
		plan = &Plan{Format: Format, Origin: origin, Epoch: time.Now().UnixNano()}
	}
	if plan.LeaseDirs == nil {
		plan.LeaseDirs = map[string]string{}
	}
	if plan.LeaseStamps == nil {
		plan.LeaseStamps = map[string]int64{}
	}
	return plan, nil
}

// HasPlan reports whether origin has kept a plan in this /run.
func HasPlan(origin Origin) bool {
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
