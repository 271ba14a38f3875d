package firewall

import (
	"cmp"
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
)

const (
	systemBus     = "unix:path=/var/run/dbus/system_bus_socket;unix:path=/run/dbus/system_bus_socket"
	firewalldName = "org.fedoraproject.FirewallD1"
	firewalldPath = "/org/fedoraproject/FirewallD1"
	// firewalldPatience is all the time that one Firewalld waits. Its callers hold
	// the host's lock, for which other calls wait.
	firewalldPatience = 4 * time.Second
)

var (
	errNoBus      = errors.New("no D-Bus system bus is in reach")
	errNotRunning = errors.New("firewalld is not running")
	errNoAnswer   = cnierr.New(types.ErrTryAgainLater, "firewalld did not answer within %v; try again, or restart it if it is not reloading", firewalldPatience)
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
// Once its patience is used up, every call fails at once. The zero value is ready.
type Firewalld struct {
	bus    *dbus.Conn
	hangUp context.CancelFunc
	waited time.Duration
}

// Close ends the connection.
func (d *Firewalld) Close() {
	if d.hangUp != nil {
		d.hangUp() // which closes the bus
	}
	d.bus, d.hangUp = nil, nil
}

// use runs an exchange on the bus, and hangs up if that takes too long.
func (d *Firewalld) use(exchange func() error) error {
	if d.waited >= firewalldPatience {
		return errNoAnswer
	}
	var connection context.Context
	if d.bus == nil {
		d.Close()
		connection, d.hangUp = context.WithCancel(context.Background())
	}
	began, timer := time.Now(), time.AfterFunc(firewalldPatience-d.waited, d.hangUp)
	var err error
	if d.bus == nil {
		err = d.connect(connection)
	}
	if err == nil {
		err = exchange()
	}
	timer.Stop()
	d.waited += time.Since(began)
	if err != nil && d.waited >= firewalldPatience {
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
func (d *Firewalld) ping() error { return d.use(func() error { return nil }) }

// call calls a method of firewalld's zones.
func (d *Firewalld) call(result any, method string, args ...any) error {
	return d.use(func() error {
		err := d.bus.Object(firewalldName, firewalldPath).Call(firewalldName+".zone."+method, dbus.FlagNoAutoStart, args...).Store(result)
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
	err = d.call(&zone, "getZoneOfSource", source.String())
	return zone, err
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
