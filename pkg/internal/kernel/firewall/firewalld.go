package firewall

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

const (
	firewalldName = "org.fedoraproject.FirewallD1"
	firewalldPath = "/org/fedoraproject/FirewallD1"
	// A reload keeps firewalld from answering for some seconds.
	firewalldTimeout = 20 * time.Second
)

// Firewalld is a connection to a running firewalld.
type Firewalld struct {
	bus    *dbus.Conn
	cancel context.CancelFunc
}

// ConnectFirewalld returns nil if firewalld is not running.
func ConnectFirewalld() *Firewalld {
	ctx, cancel := context.WithTimeout(context.Background(), firewalldTimeout)
	bus, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		cancel()
		return nil
	}
	d := &Firewalld{bus, cancel}
	var running bool
	if bus.BusObject().Call("org.freedesktop.DBus.NameHasOwner", 0, firewalldName).Store(&running) != nil || !running {
		d.Close()
		return nil
	}
	return d
}

// Close ends the connection.
func (d *Firewalld) Close() {
	_ = d.bus.Close()
	d.cancel()
}

func (d *Firewalld) zone(method string, args ...any) (string, error) {
	var zone string
	err := d.bus.Object(firewalldName, firewalldPath).Call(firewalldName+".zone."+method, dbus.FlagNoAutoStart, args...).Store(&zone)
	if err != nil {
		return "", fmt.Errorf("firewalld: %s: %w", method, err)
	}
	return zone, nil
}

// ZoneOf returns the zone that a source is bound to, or "".
func (d *Firewalld) ZoneOf(source netip.Prefix) (string, error) {
	return d.zone("getZoneOfSource", source.String())
}

func requireFirewalld() error {
	d := ConnectFirewalld()
	if d == nil {
		return cnierr.New(types.ErrInvalidNetworkConfig, `backend "firewalld": firewalld is not running; start it, or remove the key`)
	}
	d.Close()
	return nil
}

// firewalldNearby looks for firewalld's traces, so that other hosts never pay for D-Bus.
func firewalldNearby(reader ruleset.Reader) bool {
	if _, err := os.Lstat("/run/firewalld"); err == nil {
		return true
	}
	table, _ := reader.Table(ruleset.Table{Family: unix.NFPROTO_INET, Name: "firewalld"})
	return table.Exists
}

// zoneSources returns what n needs in its zone. firewalld lets DNAT through by
// itself, and a subnet that is the LAN's must not become trusted.
func zoneSources(n *state.Network) []state.ZoneSource {
	bridged := n.LAN || n.Parts.Has(config.PartLink) && !n.Link.Gateway
	if !n.Parts.Has(config.PartFirewall) || !n.Firewall.Backend.Allows(config.BackendFirewalld) || bridged {
		return nil
	}
	var sources []state.ZoneSource
	for _, prefix := range slices.Concat(n.Prefixes(false), n.Prefixes(true), n.Firewall.ClusterCIDRs) {
		sources = append(sources, state.ZoneSource{Zone: n.Firewall.Zone, Source: prefix})
	}
	return sources
}

// verifyFirewalld checks firewalld's runtime configuration, which a reload resets.
func verifyFirewalld(reader ruleset.Reader, plan *state.Plan) ([]drift.Fault, error) {
	var want []state.ZoneSource
	owners := map[state.ZoneSource]string{}
	for _, n := range plan.Networks {
		for _, s := range zoneSources(n) {
			if !slices.ContainsFunc(want, func(w state.ZoneSource) bool { return w.Source == s.Source }) {
				want, owners[s] = append(want, s), n.Name
			}
		}
	}
	if len(want)+len(plan.Zoned) == 0 || !firewalldNearby(reader) {
		return nil, nil
	}
	d := ConnectFirewalld()
	if d == nil {
		return nil, nil
	}
	defer d.Close()

	var faults []drift.Fault
	for _, s := range plan.Zoned {
		if !slices.Contains(want, s) {
			faults = append(faults, drift.Fault{
				Piece: drift.Firewall, Minor: true, Text: fmt.Sprintf("firewalld zone %s has the source %s, which has no owner", s.Zone, s.Source),
				Mend: func() error { return changeZone(plan, s, false) },
			})
		}
	}
	for _, s := range want {
		zone, err := d.ZoneOf(s.Source)
		if err != nil {
			return nil, err
		}
		// A source that the operator put in another zone stays there.
		if zone == "" || zone != s.Zone && slices.Contains(plan.Zoned, state.ZoneSource{Zone: zone, Source: s.Source}) {
			faults = append(faults, drift.Fault{
				Piece: drift.Firewall, Network: owners[s], Text: fmt.Sprintf("firewalld zone %s lacks the source %s", s.Zone, s.Source),
				Mend: func() error { return changeZone(plan, s, true) },
			})
		}
	}
	return faults, nil
}

// ReleaseAddresses takes a container's addresses out of the zones where another
// plugin put them one by one.
func ReleaseAddresses(reader ruleset.Reader, plan *state.Plan, addresses []netip.Addr) error {
	if len(addresses) == 0 || !firewalldNearby(reader) {
		return nil
	}
	d := ConnectFirewalld()
	if d == nil {
		return nil
	}
	defer d.Close()
	for _, addr := range addresses {
		s := state.ZoneSource{Source: netip.PrefixFrom(addr, addr.BitLen())}
		var err error
		if s.Zone, err = d.zone("getZoneOfSource", s.Source.String()); s.Zone != "" && !slices.Contains(plan.Zoned, s) {
			err = changeZone(plan, s, false)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func changeZone(plan *state.Plan, s state.ZoneSource, add bool) error {
	d := ConnectFirewalld()
	if d == nil {
		return errors.New("firewalld has stopped")
	}
	defer d.Close()
	method, alreadyDone := "removeSource", []string{"UNKNOWN_SOURCE", "NOT_ENABLED", "ZONE_CONFLICT", "INVALID_ZONE"}
	if add {
		method, alreadyDone = "addSource", []string{"ZONE_ALREADY_SET"}
	}
	_, err := d.zone(method, s.Zone, s.Source.String())
	switch {
	case err == nil, slices.ContainsFunc(alreadyDone, func(code string) bool { return strings.Contains(err.Error(), code) }):
	case strings.Contains(err.Error(), "INVALID_ZONE"):
		return cnierr.New(types.ErrInvalidNetworkConfig, "firewalldZone %q: firewalld has no such zone; pick one from `firewall-cmd --get-zones`", s.Zone)
	default:
		return err
	}
	plan.Zoned = slices.DeleteFunc(slices.Clone(plan.Zoned), func(z state.ZoneSource) bool { return z == s })
	if add {
		plan.Zoned = append(plan.Zoned, s)
	}
	return nil
}
