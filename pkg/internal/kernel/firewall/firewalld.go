package firewall

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/godbus/dbus/v5"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

const (
	systemBus     = "unix:path=/var/run/dbus/system_bus_socket;unix:path=/run/dbus/system_bus_socket"
	firewalldName = "org.fedoraproject.FirewallD1"
	firewalldPath = "/org/fedoraproject/FirewallD1"
	// firewalld answers a question at once. A change takes it longer the more
	// sources it has: seconds, from release 2.0 on.
	questionTimeout = 4 * time.Second
	changeTimeout   = 20 * time.Second
)

var (
	errNoBus      = errors.New("no D-Bus system bus is in reach")
	errNotRunning = errors.New("firewalld is not running")
	errNoAnswer   = cnierr.New(types.ErrTryAgainLater, "firewalld did not answer in time; try again, or restart it if it is not reloading")
)

// refusal is an error of firewalld's own. Its protocol puts a code first, such as INVALID_ZONE.
type refusal struct{ code, text string }

func (r refusal) Error() string { return "firewalld says " + r.text }

// refused reports whether firewalld refused with one of codes.
func refused(err error, codes ...string) bool {
	r, ok := errors.AsType[refusal](err)
	return ok && slices.Contains(codes, r.code)
}

// Firewalld talks to firewalld. It connects on first use, and again after Close.
// Once a call has had no answer, every call fails at once. The zero value is ready.
type Firewalld struct {
	bus    *dbus.Conn
	hangUp context.CancelFunc
	silent bool
}

// Close ends the connection.
func (d *Firewalld) Close() {
	if d.hangUp != nil {
		d.hangUp() // which closes the bus
	}
	d.bus, d.hangUp = nil, nil
}

// use runs an exchange on the bus, and hangs up if that takes too long.
func (d *Firewalld) use(timeout time.Duration, exchange func() error) error {
	if d.silent {
		return errNoAnswer
	}
	var connection context.Context
	if d.bus == nil {
		d.Close()
		connection, d.hangUp = context.WithCancel(context.Background())
	}
	timer := time.AfterFunc(timeout, d.hangUp)
	var err error
	if d.bus == nil {
		err = d.connect(connection)
	}
	if err == nil {
		err = exchange()
	}
	d.silent = !timer.Stop()
	if err != nil && d.silent {
		return errNoAnswer
	}
	return err
}

func (d *Firewalld) connect(ctx context.Context) error {
	// The library's own search says in plain text only that it found no socket.
	bus, err := dbus.Connect(cmp.Or(os.Getenv("DBUS_SYSTEM_BUS_ADDRESS"), systemBus), dbus.WithContext(ctx))
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ECONNREFUSED) {
		return errNoBus
	}
	var running bool
	if err == nil {
		err = bus.BusObject().Call("org.freedesktop.DBus.NameHasOwner", 0, firewalldName).Store(&running)
	}
	switch {
	case err != nil:
		return fmt.Errorf("ask D-Bus for firewalld: %w", err)
	case !running:
		return errNotRunning
	}
	d.bus = bus
	return nil
}

// ping fails unless the bus says that firewalld runs.
func (d *Firewalld) ping() error { return d.use(questionTimeout, func() error { return nil }) }

// call calls one of firewalld's methods, such as zone.getSources.
func (d *Firewalld) call(result any, method string, args ...any) error {
	timeout := changeTimeout
	if strings.Contains(method, ".get") {
		timeout = questionTimeout
	}
	return d.use(timeout, func() error {
		err := d.bus.Object(firewalldName, firewalldPath).Call(firewalldName+"."+method, dbus.FlagNoAutoStart, args...).Store(result)
		if e, ok := errors.AsType[dbus.Error](err); ok && e.Name == firewalldName+".Exception" {
			code, _, _ := strings.Cut(e.Error(), ":")
			return refusal{code, e.Error()}
		} else if err != nil {
			return fmt.Errorf("call firewalld's %s: %w", method, err)
		}
		return nil
	})
}

// ZoneOf returns the zone that a source is bound to, or "".
func (d *Firewalld) ZoneOf(source netip.Prefix) (zone string, err error) {
	err = d.call(&zone, "zone.getZoneOfSource", source.String())
	return zone, err
}

// Binding is a source of a zone, as firewall-cmd spells it.
type Binding struct{ Zone, Source string }

// Overlapping returns the sources that hold some of subnet's addresses, in every zone but one.
// firewalld gives a packet to the first zone that has its source, by priority and
// then by name, and not to the one whose source is narrowest.
func (d *Firewalld) Overlapping(subnet netip.Prefix, but string) ([]Binding, error) {
	var active map[string]map[string][]string
	if err := d.call(&active, "zone.getActiveZones"); err != nil {
		return nil, err
	}
	delete(active, but)
	var found []Binding
	for _, zone := range slices.Sorted(maps.Keys(active)) {
		for _, source := range active[zone]["sources"] {
			entries := []string{source}
			if set, ok := strings.CutPrefix(source, "ipset:"); ok {
				// firewalld refuses to list a set whose entries time out.
				if err := d.call(&entries, "ipset.getEntries", set); err != nil && !refused(err, "IPSET_WITH_TIMEOUT") {
					return nil, err
				}
			}
			if slices.ContainsFunc(entries, func(entry string) bool { return overlaps(entry, subnet) }) {
				found = append(found, Binding{zone, source})
			}
		}
	}
	return found, nil
}

func overlaps(source string, subnet netip.Prefix) bool {
	if addr, err := netip.ParseAddr(source); err == nil {
		return subnet.Contains(addr)
	}
	prefix, _ := netip.ParsePrefix(source) // a MAC overlaps nothing
	return prefix.Overlaps(subnet)
}

// Stopped reports whether an error of a Firewalld says that the host runs no firewalld.
func Stopped(err error) bool { return errors.Is(err, errNoBus) || errors.Is(err, errNotRunning) }

func requireFirewalld() error {
	var d Firewalld
	defer d.Close()
	err := d.ping()
	switch {
	case errors.Is(err, errNoBus):
		return cnierr.New(types.ErrInvalidNetworkConfig, `backend "firewalld": firewalld is not running, or %w; start it, or remove the key`, err)
	case errors.Is(err, errNotRunning):
		return cnierr.New(types.ErrInvalidNetworkConfig, `backend "firewalld": %w; start it, or remove the key`, err)
	}
	return err
}
