package link

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// readyLimit bounds each wait for a link or an address to come into service.
const readyLimit = 10 * time.Second

// Settle waits until the first packet will get through. With announce it tells
// the neighbours, whose caches may hold an address's last MAC. It needs no lock.
func (p *Pair) Settle(announce bool) error {
	r, s, h := p.record, p.sandbox, p.host
	if r.LeaveDown {
		return nil
	}
	// The kernel acts on a new carrier in the background. Asking for the link hurries it.
	if err := errors.Join(s.awaitCarrier(r.IfName), h.awaitCarrier(r.Name)); err != nil {
		return err
	}
	bridge := p.Bridge.Attrs()
	if p.wakesBridge {
		// Under STP the port will not forward for a while, and ADD cannot wait for that.
		if stp, _ := h.runsSTP(bridge.Index); !stp {
			if err := h.awaitCarrier(bridge.Name); err != nil {
				return err
			}
			if p.VLAN != nil {
				if err := h.awaitCarrier(p.VLAN.Attrs().Name); err != nil {
					return err
				}
			}
		}
		if fresh, err := h.Link(bridge.Name); err == nil && fresh != nil {
			p.Bridge = fresh // it may have taken the port's MTU
		}
	}
	if _, ok := r.Addr(true); ok {
		if err := p.awaitIPv6(); err != nil {
			return err
		}
	}
	if p.muted {
		if err := h.change(p.Outer.Attrs().Index, false, ofPort(nlquery.Attrs{}.Put(unix.IFLA_BRPORT_LOCKED, 0))); err != nil {
			return fmt.Errorf("open %s on bridge %s: %w", r.Name, bridge.Name, err)
		}
	}
	if !announce || len(r.Addresses) == 0 {
		return nil
	}
	// Setting the MAC, even to itself, sends a gratuitous ARP and a neighbour advertisement.
	if err := s.change(p.Inner.Attrs().Index, false, nlquery.Attrs{}.Put(unix.IFLA_ADDRESS, p.Inner.Attrs().HardwareAddr...)); err != nil {
		return fmt.Errorf("announce the container's addresses: %w", err)
	}
	return nil
}

// Commit marks the attachment as finished. It is the last act of an ADD.
//
// Hairpin mode starts only here. It would send the container its own
// announcements, and the kernel would log that someone "advertised our address".
func (p *Pair) Commit() error {
	// Any earlier, the entry would let the frames of a locked port through.
	if err := p.host.holdMAC(p.record, p.Outer); err != nil {
		return err
	}
	finished := alias(aliasDone, p.record)
	if p.hairpin {
		finished = append(finished, ofPort(nlquery.Attrs{}.Put(nl.IFLA_BRPORT_MODE, 1))...)
	}
	if err := p.host.change(p.Outer.Attrs().Index, false, finished); err != nil {
		return fmt.Errorf("label %s: %w", p.record.Name, err)
	}
	return nil
}

func (n namespace) awaitCarrier(name string) error {
	up, err := await(readyLimit, func() (bool, error) {
		reply, err := n.describe(name)
		return err == nil && nl.DeserializeIfInfomsg(reply).Flags&unix.IFF_RUNNING != 0, err
	})
	if err != nil {
		return fmt.Errorf("wait for %s to come up: %w", name, err)
	} else if !up {
		return fmt.Errorf("%s did not come up in %s", name, readyLimit)
	}
	return nil
}

// details returns a link's IFLA_LINKINFO, most of which the library does not parse.
func (n namespace) details(index int) (nlquery.Attrs, error) {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	reply, err := n.raw.Get(unix.RTM_GETLINK, header.Serialize())
	return nlquery.Attrs(reply[min(unix.SizeofIfInfomsg, len(reply)):]).Get(unix.IFLA_LINKINFO), err
}

func (h *Host) runsSTP(bridge int) (bool, error) {
	details, err := h.details(bridge)
	return details.Get(nl.IFLA_INFO_DATA, nl.IFLA_BR_STP_STATE).Number() != 0, err
}

// awaitIPv6 waits for the container's addresses, and for the bridge's: the host
// cannot solicit a neighbour before its own link-local address is ready.
func (p *Pair) awaitIPv6() error {
	r := p.record
	gateway := cmp.Or(p.VLAN, p.Bridge).Attrs()
	var waiting string
	ready, err := await(readyLimit, func() (bool, error) {
		inner, err := p.sandbox.Addresses(p.Inner.Attrs().Index)
		if err != nil {
			return false, err
		}
		outer, err := p.host.Addresses(gateway.Index)
		if err != nil {
			return false, err
		}
		waiting = ""
		for _, a := range inner {
			if addr := a.Prefix.Addr(); r.Holds(addr) && a.flags&unix.IFA_F_DADFAILED != 0 {
				return false, fmt.Errorf("address %s is in use by another host on bridge %s; free it, or leave it out of the range", addr, r.Network.Bridge)
			} else if addr.Is6() && (a.flags&unix.IFA_F_TENTATIVE != 0 || r.Holds(addr) && !p.sandbox.isLocal(addr)) {
				waiting = addr.String()
			}
		}
		for _, a := range outer {
			addr := a.Prefix.Addr()
			isGateway := slices.ContainsFunc(r.Addresses, func(own kernel.Address) bool { return own.Gateway == addr })
			pending := a.flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == unix.IFA_F_TENTATIVE
			if addr.Is6() && p.Bridge.Attrs().RawFlags&unix.IFF_RUNNING != 0 &&
				(pending && addr.IsLinkLocalUnicast() || isGateway && (pending || gateway.MasterIndex == 0 && !p.host.isLocal(addr))) {
				waiting = addr.String()
			}
		}
		return waiting == "", nil
	})
	if err == nil && !ready {
		return fmt.Errorf("IPv6 address %s was not ready in %s", waiting, readyLimit)
	}
	return err
}
