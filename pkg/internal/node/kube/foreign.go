package kube

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// findForeignPods finds this node's pods that an earlier plugin attached. The route
// to a pod tells, as the API server keeps the addresses of sandboxes that have gone.
func (a *agent) findForeignPods() error {
	c := a.cluster
	var found []attachment
	var names []string
	for _, k := range slices.SortedFunc(maps.Keys(c.localPods), func(a, b key) int { return cmp.Compare(a.String(), b.String()) }) {
		addrs := slices.DeleteFunc(slices.Clone(c.pods[k].addrs), func(addr netip.Addr) bool { return c.owner(addr) != k || !a.isOnOtherLink(addr) })
		if len(addrs) > 0 {
			found, names = append(found, attachment{pod: k, addrs: addrs}), append(names, k.String())
		}
	}
	if !reflect.DeepEqual(found, a.enforcer.foreign) {
		a.enforcer.foreign = found
		a.loop.Request(taskPolicy)
	}
	a.figures.foreignPods.Store(int64(len(found)))
	var warning *daemon.Warning
	if found != nil {
		warning = &daemon.Warning{
			Message: "another network plugin attached these pods: " + strings.Join(names, ", "),
			Effect:  "this node's new pods may not reach them, and NetworkPolicy holds only for what the node routes from their own addresses",
			Remedy:  "delete them, so that they start again on gangway's network",
		}
	}
	a.loop.Warn("foreign-pods", warning)
	return nil
}

func (a *agent) isOnOtherLink(addr netip.Addr) bool {
	l := a.links.LinkTo(addr)
	return l != nil && l.Attrs().Name != bridgeName
}

// withForeign adds the foreign pods to attachments, less any address that one of those has.
func withForeign(attachments, foreign []attachment) []attachment {
	all := slices.Clip(attachments)
	for _, f := range foreign {
		f.addrs = slices.DeleteFunc(slices.Clone(f.addrs), func(addr netip.Addr) bool {
			return slices.ContainsFunc(attachments, func(a attachment) bool { return slices.Contains(a.addrs, addr) })
		})
		all = append(all, f)
	}
	return all
}

// refuseLeftoverLink fails if another link has one of this node's pod CIDRs, as flannel's cni0 does.
func refuseLeftoverLink(subnets []netip.Prefix) error {
	addrs, _ := netlinksafe.AddrList(nil, netlink.FAMILY_ALL) // it only explains another error
	for _, addr := range addrs {
		held := ipconv.Prefix(*addr.IPNet)
		if !slices.Contains(subnets, held.Masked()) {
			continue
		}
		if l, err := netlink.LinkByIndex(addr.LinkIndex); err == nil && l.Attrs().Name != bridgeName {
			return fmt.Errorf("the link %[1]s has %[2]s, in this node's pod CIDR; if an earlier network plugin left it, "+
				"drain the node and run `ip link delete %[1]s` there, or reboot it", l.Attrs().Name, held)
		}
	}
	return nil
}
