package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// FirewalldPlace is the Place of the faults in firewalld.
const FirewalldPlace = "firewalld"

// firewalld makes rules for each source, and from release 2.0 on for each pair of
// them: 10,000 for 33 sources. Packets meet those one by one. An ipset is flat, but
// firewalld makes one only by a reload, so that is the operator's to do.
const (
	// longestUnmerged is the most clusterCIDRs of one family that become sources as they are written.
	longestUnmerged = 8
	// mostClusterSources bounds them once they are merged.
	mostClusterSources = 64
	// clusterTime is how long the mends of a Quick Verify go on adding them.
	clusterTime = 3 * time.Second
)

var errOutOfTime = errors.New("firewalld is slow to take so many clusterCIDRs; the next ADD, the watcher or `gangway repair` adds the rest")

// ClusterSources returns the sources that stand for n's clusterCIDRs of one family.
func ClusterSources(n *kernel.Network, ipv6 bool) []netip.Prefix {
	listed := kernel.OfFamily(n.Firewall.ClusterCIDRs, ipv6)
	if len(listed) > longestUnmerged {
		return ipconv.Merge(listed)
	}
	return listed
}

func clusterSet(ipv6 bool) string {
	if ipv6 {
		return "gangway-cluster6"
	}
	return "gangway-cluster4"
}

// zoning is what a network needs in its zone.
type zoning struct {
	network *kernel.Network
	zone    string
	sources []netip.Prefix
	// sets name the ipsets that must stand in for long lists.
	sets []string
}

// zoningOf returns what n needs. firewalld lets DNAT through by itself, and a
// subnet that is the LAN's must not become trusted.
func zoningOf(n *kernel.Network) zoning {
	z := zoning{network: n, zone: n.Firewall.Zone}
	bridged := n.OwnsLinks() && !n.HostRoutes
	if z.zone == "" || !n.Firewall.Backend.Allows(config.BackendFirewalld) || bridged || n.Lost.Has(config.PartFirewall) {
		return z
	}
	z.sources = slices.Concat(n.Openings(false), n.Openings(true))
	for _, ipv6 := range []bool{false, true} {
		if cluster := ClusterSources(n, ipv6); len(cluster) > mostClusterSources {
			z.sets = append(z.sets, clusterSet(ipv6))
		} else {
			z.sources = append(z.sources, cluster...)
		}
	}
	return z
}

// zonings returns what the networks need. A source is in one zone only, which
// the first network that lists it decides.
func zonings(networks []*kernel.Network) []zoning {
	var all []zoning
	taken := map[netip.Prefix]bool{}
	for _, n := range networks {
		z := zoningOf(n)
		listed := z.sources
		z.sources = nil
		for _, source := range listed {
			if !taken[source] {
				z.sources, taken[source] = append(z.sources, source), true
			}
		}
		if len(listed)+len(z.sets) > 0 {
			all = append(all, z)
		}
	}
	return all
}

// firewalldRules reports whether firewalld's rules are in force, on either of its back ends.
func firewalldRules(reader ruleset.Reader) bool {
	if table, _ := reader.Table(ruleset.Table{Family: unix.NFPROTO_INET, Name: "firewalld"}); table.Exists {
		return true
	}
	return slices.ContainsFunc(iptables.Tables(reader, "filter"), func(t *iptables.Table) bool {
		has, _ := t.Has("FORWARD_direct")
		return has
	})
}

// MayHaveFirewalld looks for traces of firewalld, so that other hosts never pay for D-Bus.
func MayHaveFirewalld(reader ruleset.Reader, networks []*kernel.Network) bool {
	_, err := os.Lstat("/run/firewalld")
	named := slices.ContainsFunc(networks, func(n *kernel.Network) bool { return n.Firewall.Backend == config.BackendFirewalld })
	return err == nil || named || firewalldRules(reader)
}

// NeedsZone reports whether n has sources to put in a zone, if firewalld runs.
func NeedsZone(n *kernel.Network) bool {
	z := zoningOf(n)
	return len(z.sources)+len(z.sets) > 0
}

// findFirewalld reports whether the host has a firewalld, and why it is out of reach if it is.
func findFirewalld(d *Firewalld, reader ruleset.Reader, networks []*kernel.Network) (bool, error) {
	if !MayHaveFirewalld(reader, networks) {
		return false, nil
	}
	switch err := d.ping(); {
	case errors.Is(err, errNoBus) && firewalldRules(reader):
		return true, cnierr.New(types.ErrPluginNotAvailable,
			`firewalld's rules are in force, but %w; give gangway the host's /run/dbus, or open the zone yourself and set "backend": "iptables"`, err)
	case Stopped(err):
		return false, nil
	default:
		return true, err
	}
}

// zones compares firewalld's runtime configuration, which a reload resets, with what networks need.
type zones struct {
	Firewalld
	// zoned holds the sources that gangway has added, and so may take out.
	zoned *[]kernel.ZoneSource
	depth Depth
	// began returns when the first of the clusterCIDRs was added.
	began func() time.Time
}

// VerifyFirewalld compares firewalld with what networks need. Its mends note in zoned what they add.
func VerifyFirewalld(reader ruleset.Reader, networks []*kernel.Network, zoned *[]kernel.ZoneSource, depth Depth) []drift.Fault {
	want := zonings(networks)
	if len(want)+len(*zoned) == 0 {
		return nil
	}
	z := &zones{zoned: zoned, depth: depth, began: sync.OnceValue(time.Now)}
	defer z.Close()
	present, unreachable := findFirewalld(&z.Firewalld, reader, networks)
	if !present {
		return nil
	}
	var faults []drift.Fault
	for _, w := range want {
		var found []drift.Fault
		err := unreachable
		if err == nil {
			found, err = z.verify(w)
		}
		if err != nil {
			found = append(found, zoneFault(w.network.Name, func() error { return err }, "firewalld zone %s could not be checked for network %s", w.zone, w.network.Name))
		}
		faults = append(faults, found...)
	}
	// These go last, since one of the new sources may stand for several of them.
	for _, s := range *zoned {
		if !slices.ContainsFunc(want, func(w zoning) bool { return slices.Contains(w.sources, s.Source) }) {
			f := zoneFault("", func() error { return z.remove(s) }, "firewalld zone %s has the source %s, which has no owner", s.Zone, s.Source)
			f.Minor, f.Done = true, fmt.Sprintf("took the source %s out of firewalld zone %s", s.Source, s.Zone)
			faults = append(faults, f)
		}
	}
	return faults
}

func zoneFault(network string, mend func() error, format string, args ...any) drift.Fault {
	return drift.Fault{Piece: drift.Firewall, Place: FirewalldPlace, Network: network, Text: fmt.Sprintf(format, args...), Mend: mend}
}

func (z *zones) verify(want zoning) ([]drift.Fault, error) {
	var bound []string
	var noZone error
	if err := z.call(&bound, "zone.getSources", want.zone); refused(err, "INVALID_ZONE") {
		noZone = cnierr.New(types.ErrInvalidNetworkConfig, "firewalldZone %q: firewalld has no such zone; pick one from `firewall-cmd --get-zones`", want.zone)
	} else if err != nil {
		return nil, err
	}
	var faults []drift.Fault
	own := slices.Concat(want.network.Openings(false), want.network.Openings(true))
	for _, source := range want.sources {
		if slices.Contains(bound, source.String()) {
			continue
		}
		current, err := z.ZoneOf(source)
		if err != nil {
			return faults, err
		}
		old := kernel.ZoneSource{Zone: current, Source: source}
		if current == want.zone || current != "" && !slices.Contains(*z.zoned, old) {
			continue // a source that the operator put in another zone stays there
		}
		// An ADD that failed for want of time would take back what it had added.
		mayWait := z.depth == Quick && !slices.Contains(own, source)
		f := zoneFault(want.network.Name, func() error {
			switch {
			case noZone != nil:
				return noZone
			case mayWait && time.Since(z.began()) > clusterTime:
				return errOutOfTime
			}
			return z.move(source, want.zone)
		}, "firewalld zone %s lacks the source %s", want.zone, source)
		f.Address, f.Minor = containerIn(want.network, source), mayWait && noZone == nil
		f.Done = fmt.Sprintf("added the sources of network %s to firewalld zone %s", want.network.Name, want.zone)
		faults = append(faults, f)
	}
	for _, set := range want.sets {
		if !slices.Contains(bound, "ipset:"+set) {
			remedy := cnierr.New(types.ErrInvalidNetworkConfig,
				"clusterCIDRs has over %d ranges of one family, the limit with firewalld; list fewer, or put them in that ipset as gangway's docs/firewall.md shows", mostClusterSources)
			faults = append(faults, zoneFault(want.network.Name, func() error { return remedy }, "firewalld zone %s lacks the source ipset:%s", want.zone, set))
		}
	}
	return faults, nil
}

// move binds a source to a zone, and takes it out of any where gangway had put it.
func (z *zones) move(source netip.Prefix, zone string) error {
	defer z.Close()
	if err := z.ping(); err != nil {
		return err
	}
	err := z.call(new(string), "zone.changeZoneOfSource", zone, source.String())
	if refused(err, "ZONE_ALREADY_SET") {
		err = nil
	}
	s := kernel.ZoneSource{Zone: zone, Source: source}
	switch {
	case err == nil:
		*z.zoned = append(slices.DeleteFunc(slices.Clone(*z.zoned), func(old kernel.ZoneSource) bool { return old.Source == source }), s)
	case errors.Is(err, errNoAnswer) && !slices.Contains(*z.zoned, s): // firewalld may yet get round to it
		*z.zoned = append(slices.Clone(*z.zoned), s)
	}
	return err
}

func (z *zones) remove(s kernel.ZoneSource) error {
	defer z.Close()
	err := z.call(new(string), "zone.removeSource", s.Zone, s.Source.String())
	if err != nil && !refused(err, "UNKNOWN_SOURCE", "NOT_ENABLED", "ZONE_CONFLICT", "INVALID_ZONE") {
		return err
	}
	*z.zoned = slices.DeleteFunc(slices.Clone(*z.zoned), func(old kernel.ZoneSource) bool { return old == s })
	return nil
}

// ReleaseAddresses takes a container's addresses out of the zones where another
// plugin put them one by one.
func ReleaseAddresses(reader ruleset.Reader, zoned []kernel.ZoneSource, addresses []netip.Addr) error {
	if len(addresses) == 0 {
		return nil
	}
	z := &zones{zoned: &zoned}
	defer z.Close()
	// With no bus in reach, that plugin cannot have put them there.
	if present, err := findFirewalld(&z.Firewalld, reader, nil); !present || Stopped(err) {
		return nil
	} else if err != nil {
		return err
	}
	for _, addr := range addresses {
		source := ipconv.Single(addr)
		zone, err := z.ZoneOf(source)
		if s := (kernel.ZoneSource{Zone: zone, Source: source}); zone != "" && !slices.Contains(zoned, s) {
			err = z.remove(s)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
