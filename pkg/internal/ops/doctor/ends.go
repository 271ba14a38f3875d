package doctor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// mostPairs bounds the connections that one question stands for, as a job may have many containers.
const mostPairs = 256

// EndError says that --from and --to name no connection that can be followed.
type EndError struct{ error }

// end is a container, with each of its attachments, or an address, or both.
type end struct {
	name        string
	attachments []attach.Attachment
	// addresses are all that it has, unless the question gave one as addr.
	addresses []netip.Addr
	addr      netip.Addr
	// remote says that it is an allocation on another client, and so has no attachments here.
	remote bool
}

// resolve returns the ends that text names. Containers that are alive hide those that are not.
func resolve(view attach.View, remotes []model.Remote, text string) ([]end, error) {
	matching := func(match func(attach.Attachment) bool) []attach.Attachment {
		found := slices.DeleteFunc(slices.Clone(view.Attachments), func(a attach.Attachment) bool { return !match(a) })
		if slices.ContainsFunc(found, func(a attach.Attachment) bool { return a.Life == attach.Alive }) {
			return slices.DeleteFunc(found, func(a attach.Attachment) bool { return a.Life != attach.Alive })
		}
		return found
	}
	if addr, err := netip.ParseAddr(text); err == nil {
		if addr = addr.Unmap(); addr.Zone() != "" || !addr.IsGlobalUnicast() && !addr.IsLoopback() && (addr.Is6() || !addr.IsLinkLocalUnicast()) {
			return nil, EndError{fmt.Errorf("doctor cannot follow %s; give one machine's address, and for IPv6 not a link-local one", text)}
		}
		e := end{name: addr.String(), attachments: matching(func(a attach.Attachment) bool { return a.Holds(addr) }), addresses: []netip.Addr{addr}, addr: addr}
		if len(e.attachments) > 0 {
			e.name = withGroup(e.attachments[0].Record)
		} else if r := remoteAt(remotes, addr); r != nil {
			e.name, e.remote = describeRemote(r), true
		}
		return []end{e}, nil
	}
	identified, err := view.Identify(text)
	if err != nil {
		return nil, EndError{err}
	}
	found := matching(func(a attach.Attachment) bool {
		return isCalled(a.Record, text) || len(identified) > 0 && a.ContainerID == identified[0].ContainerID
	})
	var ends []end
	for _, a := range found {
		at := slices.IndexFunc(ends, func(e end) bool { return e.attachments[0].ContainerID == a.ContainerID })
		if at < 0 {
			at, ends = len(ends), append(ends, end{name: withGroup(a.Record)})
		}
		ends[at].attachments, ends[at].addresses = append(ends[at].attachments, a), append(ends[at].addresses, kernel.Addrs(a.Addresses)...)
	}
	for _, r := range remotes {
		if isCalled(r.Record(), text) || len(found) == 0 && text != "" && strings.HasPrefix(r.ID, text) {
			ends = append(ends, end{name: describeRemote(&r), addresses: r.Addrs, remote: true})
		}
	}
	if ends == nil {
		return nil, EndError{fmt.Errorf("%q is no address, and no workload or container that `gangway ls` lists", text)}
	}
	return ends, nil
}

// addressFor returns the first of e's addresses in peer's family, if it has one.
func (e end) addressFor(peer netip.Addr) netip.Addr {
	if at := slices.IndexFunc(e.addresses, func(own netip.Addr) bool { return own.Is6() == peer.Is6() }); at >= 0 {
		return e.addresses[at]
	}
	return netip.Addr{}
}

// aim picks the address of to that from would use: one on a network that they
// share before any other, and IPv4 before IPv6.
func aim(from, to end) (netip.Addr, error) {
	usable := slices.DeleteFunc(slices.Clone(to.addresses), func(addr netip.Addr) bool { return from.addressFor(addr) == netip.Addr{} })
	if len(usable) == 0 {
		return netip.Addr{}, EndError{fmt.Errorf("%s and %s have no addresses of one family; see `gangway ls`", from.name, to.name)}
	}
	rank := func(addr netip.Addr) int {
		shared := slices.ContainsFunc(from.attachments, func(a attach.Attachment) bool {
			return slices.ContainsFunc(a.Addresses, func(held kernel.Address) bool { return held.Prefix.Contains(addr) })
		})
		if shared {
			return addr.BitLen() - 128
		}
		return addr.BitLen()
	}
	return slices.MinFunc(usable, func(a, b netip.Addr) int { return cmp.Compare(rank(a), rank(b)) }), nil
}

// isCalled reports whether text is r's workload, or that and its group, as in team-a/shop/db.
func isCalled(r *store.Record, text string) bool {
	name := attach.WorkloadName(r)
	return text == name || r.Workload.Group != "" && text == name+"/"+r.Workload.Group
}

// withGroup names r and its group.
func withGroup(r *store.Record) string {
	if r.Workload.Group == "" {
		return r.String()
	}
	return fmt.Sprintf("group %q of %s", r.Workload.Group, r)
}

func describeRemote(r *model.Remote) string { return withGroup(r.Record()) + " on client " + r.Client }

// remoteAt returns the allocation on another client that has an address, or nil.
func remoteAt(remotes []model.Remote, addr netip.Addr) *model.Remote {
	if at := slices.IndexFunc(remotes, func(r model.Remote) bool { return slices.Contains(r.Addrs, addr) }); at >= 0 {
		return &remotes[at]
	}
	return nil
}
