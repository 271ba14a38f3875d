package link

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// A host veth's alias names its owner, so that a lost record can be rebuilt:
//
//	gangway eth0 172.22.0.2/16,fd00::2/64 <container ID> <network> job:default:web cache
//
// The first word is aliasPending until the ADD has done everything. After the
// network come the workload, which is "::" for none, and its group if it has one.
const (
	aliasDone    = "gangway"
	aliasPending = "gangway-pending"
	longestAlias = 255
)

func alias(first string, r *kernel.Attachment) nlquery.Attrs {
	var addresses []string
	for _, a := range r.Addresses {
		addresses = append(addresses, a.Prefix.String())
	}
	workload := url.QueryEscape(r.Workload.Kind) + ":" + url.QueryEscape(r.Workload.Namespace) + ":" + url.QueryEscape(r.Workload.Name)
	if r.Workload.Group != "" {
		workload += " " + url.QueryEscape(r.Workload.Group)
	}
	text := strings.Join([]string{first, r.IfName, cmp.Or(strings.Join(addresses, ","), "-"), r.ContainerID, r.Network.Name, workload}, " ")
	if len(text) > longestAlias { // part of an ID or an address would pass for another
		text = text[:strings.LastIndexAny(text[:longestAlias+1], " ,")]
	}
	return nlquery.Attrs{}.Put(unix.IFLA_IFALIAS, []byte(text)...)
}

// Alias is as much of an attachment as its host veth's alias holds.
type Alias struct {
	kernel.Attachment
	// WorkloadLost says that the container may have had a Workload.
	WorkloadLost bool
}

// Owner reads a host veth's alias. Whatever was cut off, or is no alias of
// gangway's, is left zero.
func Owner(veth netlink.Link) Alias {
	r := Alias{kernel.Attachment{Name: veth.Attrs().Name}, true}
	words := append(strings.Fields(veth.Attrs().Alias), "", "", "", "", "", "", "")
	if words[0] != aliasDone && words[0] != aliasPending {
		return r
	}
	r.IfName, r.ContainerID, r.Network.Name = words[1], words[3], words[4]
	if parts := strings.Split(words[5], ":"); len(parts) == 3 {
		kind, kindErr := url.QueryUnescape(parts[0])
		namespace, namespaceErr := url.QueryUnescape(parts[1])
		name, nameErr := url.QueryUnescape(parts[2])
		group, groupErr := url.QueryUnescape(words[6])
		if errors.Join(kindErr, namespaceErr, nameErr, groupErr) == nil {
			r.Workload, r.WorkloadLost = config.Workload{Kind: kind, Namespace: namespace, Name: name, Group: group}, false
		}
	}
	for text := range strings.SplitSeq(words[2], ",") {
		if prefix, err := netip.ParsePrefix(text); err == nil {
			r.Addresses = append(r.Addresses, kernel.Address{Prefix: prefix})
		}
	}
	return r
}

// Unfinished reports whether the ADD that made a host veth did not reach its end.
func Unfinished(veth netlink.Link) bool {
	attrs := veth.Attrs()
	return strings.HasPrefix(attrs.Alias, aliasPending) || attrs.Alias == "" && attrs.Flags&net.FlagUp == 0
}
