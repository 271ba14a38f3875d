// Package link makes and checks bridges, veths, addresses, routes and sysctls.
package link

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// skipStatistics is RTEXT_FILTER_SKIP_STATS, from linux/rtnetlink.h.
const skipStatistics = 1 << 3

// namespace is the sockets of one network namespace.
type namespace struct {
	nl *netlink.Handle
	// raw serves the requests that the library would make in several calls, or
	// without a filter.
	raw *nlquery.Conn
}

// enter opens the calling thread's namespace.
func enter() (namespace, error) {
	raw, err := nlquery.Dial(unix.NETLINK_ROUTE)
	if err != nil {
		return namespace{}, err
	}
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		raw.Close()
		return namespace{}, fmt.Errorf("open netlink: %w", err)
	}
	n := namespace{handle, raw}
	if err := handle.SetSocketTimeout(nlquery.Timeout); err != nil {
		n.close()
		return namespace{}, fmt.Errorf("open netlink: %w", err)
	}
	return n, nil
}

func (n namespace) close() {
	n.nl.Close()
	n.raw.Close()
}

// Link returns the link called name, or nil if there is none.
func (n namespace) Link(name string) (netlink.Link, error) {
	reply, err := n.describe(name)
	if errors.Is(err, unix.ENODEV) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return netlink.LinkDeserialize(nil, reply)
}

// describe returns the kernel's message about a link, less its counters, which
// take the longest to gather.
func (n namespace) describe(name string) ([]byte, error) {
	kind := uint16(unix.IFLA_IFNAME)
	if len(name) >= unix.IFNAMSIZ {
		kind = unix.IFLA_ALT_IFNAME
	}
	request := nlquery.Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).PutNative(unix.IFLA_EXT_MASK, skipStatistics).PutText(kind, name)
	reply, err := n.raw.Get(unix.RTM_GETLINK, request)
	if err == nil && len(reply) < unix.SizeofIfInfomsg {
		err = unix.ENODEV
	}
	if err != nil {
		return nil, fmt.Errorf("look up %s: %w", name, err)
	}
	return reply, nil
}

// Links returns every link.
func (n namespace) Links() ([]netlink.Link, error) {
	links, err := nlquery.Whole(n.nl.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list links: %w", err)
	}
	return links, nil
}

// Exists reports whether there is a link called name. It takes no kernel lock.
//
// Binding looks the name up, and has no effect on a netlink socket. SIOCGIFINDEX
// would have the kernel run modprobe, twice, for a name that it does not find.
func (n namespace) Exists(name string) bool {
	return name != "" && len(name) < unix.IFNAMSIZ && !errors.Is(unix.BindToDevice(n.raw.Fd(), name), unix.ENODEV)
}

// Address is an address on a link.
type Address struct {
	Index  int
	Prefix netip.Prefix
	flags  uint8
}

// Secondary reports whether a comes and goes beside another, as a floating IPv4 address or a temporary IPv6 one does.
func (a Address) Secondary() bool { return a.flags&unix.IFA_F_SECONDARY != 0 }

// Addresses returns those of one link, or of all if index is 0.
func (n namespace) Addresses(index int) ([]Address, error) { return n.addressesIn(index, nil) }

// addressesIn is Addresses in the namespace that target names, if it names one.
func (n namespace) addressesIn(index int, target nlquery.Attrs) ([]Address, error) {
	request := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	request.Index = uint32(index)
	replies, err := n.raw.Dump(unix.RTM_GETADDR, append(request.Serialize(), target...))
	if err != nil {
		return nil, fmt.Errorf("list addresses: %w", err)
	}
	var addresses []Address
	for _, reply := range replies {
		header, attrs := nl.DeserializeIfAddrmsg(reply), nlquery.Attrs(reply[unix.SizeofIfAddrmsg:])
		if target != nil && attrs.Get(unix.IFA_TARGET_NETNSID) == nil {
			continue // an old kernel answers for this namespace
		}
		local := attrs.Get(unix.IFA_LOCAL)
		if local == nil {
			local = attrs.Get(unix.IFA_ADDRESS)
		}
		if addr, ok := netip.AddrFromSlice(local); ok && (index == 0 || int(header.Index) == index) {
			addresses = append(addresses, Address{int(header.Index), netip.PrefixFrom(addr, int(header.Prefixlen)), header.Flags})
		}
	}
	return addresses, nil
}

// change sets attributes of a link, and brings it up if asked, in one call.
func (n namespace) change(index int, up bool, attrs nlquery.Attrs) error {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	if up {
		header.Change, header.Flags = unix.IFF_UP, unix.IFF_UP
	}
	return n.raw.Change(unix.RTM_NEWLINK, append(header.Serialize(), attrs...))
}

// Host is the namespace that gangway runs in.
type Host struct {
	namespace
	// Origin identifies this namespace in this boot.
	Origin    kernel.Origin
	deletions sync.WaitGroup
}

// Open connects to the host's namespace.
func Open() (*Host, error) {
	n, err := enter()
	if err != nil {
		return nil, err
	}
	origin, err := kernel.Here(n.raw.Fd())
	if err != nil {
		n.close()
		return nil, err
	}
	return &Host{namespace: n, Origin: origin}, nil
}

// Close waits for the deletions under way.
func (h *Host) Close() {
	h.deletions.Wait()
	h.close()
}

// Delete removes a link, if it exists, and returns once it is gone from view.
// The kernel then takes tens of milliseconds to free it, which only Close waits for.
func (h *Host) Delete(name string) error {
	if !h.Exists(name) {
		return nil
	}
	conn, err := nlquery.Dial(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	done := make(chan error, 1)
	h.deletions.Go(func() {
		defer conn.Close()
		done <- conn.Change(unix.RTM_DELLINK, nlquery.Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).PutText(unix.IFLA_IFNAME, name))
	})
	for pause := 200 * time.Microsecond; h.Exists(name); pause = min(pause*3/2, 5*time.Millisecond) {
		select {
		case err := <-done:
			if err != nil && !errors.Is(err, unix.ENODEV) {
				return fmt.Errorf("delete %s: %w", name, err)
			}
			return nil
		case <-time.After(pause):
		}
	}
	return nil
}

// await polls until ready, and reports whether that came within limit.
func await(limit time.Duration, ready func() (bool, error)) (bool, error) {
	deadline := time.Now().Add(limit)
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		if ok, err := ready(); ok || err != nil || time.Now().After(deadline) {
			return ok, err
		}
		// time.Sleep would round this up to a millisecond.
		_ = unix.Nanosleep(new(unix.NsecToTimespec(pause.Nanoseconds())), nil)
	}
}

// Name returns the name of the link with an index, or "" if there is none.
func (n namespace) Name(index int) string {
	if found, err := n.nl.LinkByIndex(index); err == nil {
		return found.Attrs().Name
	}
	return ""
}
