package link

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// The switches that make the host a router.
const (
	Forwarding4 Sysctl = "ipv4/ip_forward"
	Forwarding6 Sysctl = "ipv6/conf/all/forwarding"
)

// forContainers is what gangway sets forwarding to. The kernel takes any number but 0
// to mean on. Whoever wants a router writes 1, or for IPv6 sometimes 2. So each setting
// shows whose it is, with no state to lose, and a program that reads before it writes
// does not take gangway's for its own.
const forContainers = "3"

// raisedAcceptRA stands for forContainers on a link whose accept_ra gangway changed from 1 to 2.
const raisedAcceptRA = "4"

// forOthers reports whether someone other than gangway has turned s on.
func (s Sysctl) forOthers() bool {
	return !slices.Contains([]string{"", "0", forContainers, raisedAcceptRA}, s.Get())
}

// ForwardingOn returns the value that turns a link's IPv4 forwarding on, and has the
// host route for nobody new.
func ForwardingOn() string {
	if ipv4("default", "forwarding").Get() == forContainers {
		return forContainers
	}
	return "1"
}

// ReadTransit returns what the host routes for others in one family. It looks at
// single links only if eachLink says so.
func ReadTransit(isIPv6, eachLink bool) (t kernel.Transit, err error) {
	global, family, ofLink := Forwarding4, "ipv4", func(name string) Sysctl { return ipv4(name, "forwarding") }
	if isIPv6 {
		global, family, ofLink = Forwarding6, "ipv6", func(name string) Sysctl { return ipv6(name, "force_forwarding") }
	}
	if t.All = global.forOthers(); t.All || !eachLink {
		return t, nil
	}
	names, err := linksIn(family)
	t.Links = slices.DeleteFunc(names, func(name string) bool { return !ofLink(name).forOthers() })
	return t, err
}

// linksIn names the links that have settings in a family, but for lo and containers' veths.
func linksIn(family string) (names []string, err error) {
	entries, err := os.ReadDir(sysctlRoot + family + "/conf")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list the links' settings: %w", err)
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "all" && name != "default" && name != "lo" && !kernel.IsName(name) {
			names = append(names, name)
		}
	}
	return names, nil
}

// VerifyRouting checks that the host forwards for n. Mend that only once n's rules
// are in place, since they are what keeps the host from routing for others.
func VerifyRouting(n *kernel.Network) (faults []drift.Fault) {
	off := func(s Sysctl, mend func() error) {
		faults = append(faults, drift.Fault{Piece: drift.Sysctl, Network: n.Name, Text: fmt.Sprintf("sysctl %s is 0, so the host does not forward", s), Mend: mend})
	}
	switch bridge := ipv4(n.HostLink(), "forwarding"); {
	case !n.Forwards(false):
	case !n.Transit4.All && Forwarding4.Get() == "0" && !everyLinkForwards():
		off(Forwarding4, forwardIPv4)
	case n.Bridge != "" && bridge.Get() == "0":
		off(bridge, func() error { return bridge.set(ForwardingOn()) })
	}
	if n.Forwards(true) && !n.Transit6.All && Forwarding6.Get() == "0" {
		off(Forwarding6, forwardIPv6)
	}
	return faults
}

// Forwards reports whether the host forwards what comes in by a link, in one family.
func Forwards(link string, isIPv6 bool) bool {
	if isIPv6 {
		return Forwarding6.Get() != "0"
	}
	return ipv4(link, "forwarding").Get() != "0"
}

// everyLinkForwards goes by the first and the last setting that forwardIPv4 makes.
func everyLinkForwards() bool {
	return ipv4("default", "forwarding").Get() != "0" && ipv4("lo", "forwarding").Get() != "0"
}

// forwardIPv4 turns forwarding on link by link. ip_forward stays 0, so that Docker,
// say, still finds a host that is no router.
func forwardIPv4() error {
	turnOn := func(name string) error { return ipv4(name, "forwarding").replace("0", forContainers) }
	if err := turnOn("default"); err != nil {
		return err
	}
	names, err := linksIn("ipv4")
	if err != nil {
		return err
	}
	for _, name := range append(names, "lo") {
		if err := turnOn(name); err != nil {
			return err
		}
	}
	return nil
}

// forwardIPv6 has only the switch for all links to work with.
func forwardIPv6() error {
	names, err := linksIn("ipv6")
	if err != nil {
		return err
	}
	// With accept_ra at 1, forwarding would purge the routes that a link has learned.
	raised := having(having(names, "forwarding", "0"), "accept_ra", "1")
	if err := replaceOn(raised, "accept_ra", "1", "2"); err != nil {
		return err
	}
	if err := switchIPv6(names, "0", forContainers); err != nil {
		return err
	}
	// A link's own setting does not decide what is forwarded. With 0, a link that comes later hears its router.
	if err := ipv6("default", "forwarding").replace(forContainers, "0"); err != nil {
		return err
	}
	// The kernel reports only a change to or from 0. So lo's tells the watcher when someone asks for a router.
	if err := ipv6("lo", "forwarding").replace(forContainers, "0"); err != nil {
		return err
	}
	return replaceOn(raised, "forwarding", forContainers, raisedAcceptRA)
}

// having returns those of links that have an IPv6 setting at value.
func having(links []string, key, value string) []string {
	return slices.DeleteFunc(slices.Clone(links), func(name string) bool { return ipv6(name, key).Get() != value })
}

// replaceOn replaces an IPv6 setting of each of links.
func replaceOn(links []string, key, from, to string) (errs error) {
	for _, name := range links {
		errs = errors.Join(errs, ipv6(name, key).replace(from, to))
	}
	return errs
}

// switchIPv6 changes the switch for all links, and puts back what others had set on single ones.
func switchIPv6(links []string, from, to string) error {
	var theirs []setting
	for _, name := range links {
		for _, s := range []Sysctl{ipv6(name, "forwarding"), ipv6(name, "force_forwarding")} {
			if s.forOthers() {
				theirs = append(theirs, setting{s, s.Get()})
			}
		}
	}
	err := Forwarding6.replace(from, to)
	for _, s := range theirs {
		err = errors.Join(err, s.set(s.value))
	}
	return err
}

// StopForwarding turns off what VerifyRouting turned on in one family, unless someone
// has made the host a router since.
func StopForwarding(isIPv6 bool) error {
	if isIPv6 {
		if Forwarding6.Get() != forContainers {
			return nil
		}
		names, err := linksIn("ipv6")
		if err != nil {
			return err
		}
		raised := having(names, "forwarding", raisedAcceptRA)
		if err := switchIPv6(names, forContainers, "0"); err != nil {
			return err
		}
		return replaceOn(raised, "accept_ra", "2", "1")
	}
	if Forwarding4.forOthers() {
		return nil
	}
	turnOff := func(name string) error { return ipv4(name, "forwarding").replace(forContainers, "0") }
	errs := turnOff("default")
	names, err := linksIn("ipv4")
	for _, name := range append(names, "lo") {
		errs = errors.Join(errs, turnOff(name))
	}
	return errors.Join(errs, err)
}

// replace sets s if it has the value from.
func (s Sysctl) replace(from, to string) error {
	if s.Get() != from {
		return nil
	}
	return s.set(to)
}
