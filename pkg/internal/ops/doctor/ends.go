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
	attachments []attach.Attachment
	addr        netip.Addr
	// remote is set in place of attachments for an allocation on another client.
	remote *model.Remote
}

// WorkloadName returns what `gangway ls` calls the workload of r.
func WorkloadName(r *store.Record) string {
	return cmp.Or(strings.Trim(r.Workload.Namespace+"/"+r.Workload.Name, "/"), r.ShortID(), r.Name)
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
		return []end{{matching(func(a attach.Attachment) bool { return a.Holds(addr) }), addr, remoteAt(remotes, addr)}}, nil
	}
	identified, err := view.Identify(text)
	if err != nil {
		return nil, EndError{err}
	}
	found := matching(func(a attach.Attachment) bool {
		return WorkloadName(a.Record) == text || isCalled(a.Record, text) || len(identified) > 0 && a.ContainerID == identified[0].ContainerID
	})
	var ends []end
	for _, a := range found {
		at := slices.IndexFunc(ends, func(e end) bool { return e.attachments[0].ContainerID == a.ContainerID })
		if at < 0 {
			at, ends = len(ends), append(ends, end{})
		}
		ends[at].attachments = append(ends[at].attachments, a)
	}
	if ends = append(ends, remoteEnds(remotes, text, ends == nil)...); ends == nil {
		return nil, EndError{fmt.Errorf("%q is no address, and no workload or container that `gangway ls` lists", text)}
	}
	return ends, nil
}

func (e end) String() string {
	if len(e.attachments) > 0 {
		return withGroup(e.attachments[0].Record)
	}
	if e.remote != nil {
		return describeRemote(e.remote)
	}
	return e.addr.String()
}

func (e end) addresses() []netip.Addr {
	if e.addr.IsValid() {
		return []netip.Addr{e.addr}
	}
	if e.remote != nil {
		return slices.Clone(e.remote.Addrs)
	}
	var all []netip.Addr
	for _, a := range e.attachments {
		for _, held := range a.Addresses {
			all = append(all, held.Prefix.Addr())
		}
	}
	return all
}

// aim picks the address of to that from would use: one on a network that they
// share before any other, and IPv4 before IPv6.
func aim(from, to end) (netip.Addr, error) {
	usable := slices.DeleteFunc(to.addresses(), func(addr netip.Addr) bool {
		return !slices.ContainsFunc(from.addresses(), func(own netip.Addr) bool { return own.Is6() == addr.Is6() })
	})
	if len(usable) == 0 {
		return netip.Addr{}, EndError{fmt.Errorf("%s and %s have no addresses of one family; see `gangway ls`", from, to)}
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
