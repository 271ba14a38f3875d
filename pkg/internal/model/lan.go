package model

import (
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// On the LAN, leases do not say which addresses are free. So Admit names the addresses
// to ask the LAN for, and its caller comes again with the answers.

// Answers has the MAC that has answered for each address that was asked for, or "" if none has.
type Answers map[netip.Addr]string

// mostAsked bounds how many spare addresses of one set are asked for at a time.
const mostAsked = 32

func (answers Answers) inUse() (addrs []netip.Addr) {
	for addr, mac := range answers {
		if mac != "" {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// canAskLAN reports whether the request is for a LAN that the host has a link to.
func (a *admission) canAskLAN() bool {
	n := a.Network
	if n == nil || !a.request.MakesLink() || a.facts.KindOf(n) != kernel.LANBridge {
		return false
	}
	onHostsVLAN := max(a.Record.VLANs.Native, 1) == max(n.Link.GatewayVLAN, 1)
	return onHostsVLAN && a.facts.Links[n.HostLink()].Type != ""
}

// unasked returns the addresses to ask for. Each round adds as many spare ones as have
// been asked for, so a crowded range or many ADDs at once take few rounds.
func (a *admission) unasked() (addrs []netip.Addr) {
	if !a.canAskLAN() {
		return nil
	}
	answers := a.request.Answers
	asked := func(addr netip.Addr) bool { _, known := answers[addr]; return known }
	addrs = slices.DeleteFunc(kernel.Addrs(a.Record.Addresses), asked)
	if a.Record.LeaseDir == "" {
		return addrs
	}
	for i, set := range a.request.IPAM.Ranges {
		if _, needed := firstIn(set, addrs); !needed {
			continue
		}
		if _, fixed := firstIn(set, a.request.IPAM.Fixed); fixed {
			continue
		}
		spare := min(len(answers), mostAsked)
		for addr := range round(set, a.facts.Leases.Cursors[i]) {
			if spare == 0 {
				break
			}
			if !asked(addr) && !a.facts.Leases.taken(addr) && !slices.Contains(addrs, addr) {
				addrs, spare = append(addrs, addr), spare-1
			}
		}
	}
	return addrs
}

// refuseAnswered returns the conflicts over addresses that are not gangway's to pick again.
func (a *admission) refuseAnswered(addrs []netip.Addr) (conflicts []Conflict) {
	for _, addr := range addrs {
		if mac := a.request.Answers[addr]; mac != "" {
			conflicts = append(conflicts, refuse(cnierr.New(types.ErrTryAgainLater,
				"address %s belongs to the machine %s on bridge %s; stop that, or ask for another", addr, mac, a.Record.Network.Bridge))...)
		}
	}
	return conflicts
}
