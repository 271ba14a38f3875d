package node

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/attach/policies"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// From linux/netconf.h.
const (
	netconfHeader = 4
	netconfIndex  = 1
	netconfAll    = -1
)

// changes is what some events may have damaged.
type changes struct {
	attach.Changes
	// everything says that events were lost, or that only a repair can judge them.
	everything bool
	// newLink says that a bridge or a VLAN device has appeared.
	newLink bool
}

func (c *changes) any() bool { return c.everything || c.Links || c.Rules || len(c.Attachments) > 0 }

func (c *changes) noteAttachment(name string) {
	if c.Attachments == nil {
		c.Attachments = map[string]bool{}
	}
	c.Attachments[name] = true
}

// noteNftables passes over the tables that gangway does not depend on, such as
// kube-proxy's. firewalld's changes with its zones, so a reload shows there.
func (c *changes) noteNftables(kind uint16, body []byte) {
	attrs := nlquery.NetfilterAttrs(body)
	table := attrs.Get(unix.NFTA_TABLE_NAME).Text()
	switch elements := kind == ruleset.Message(unix.NFT_MSG_NEWSETELEM) || kind == ruleset.Message(unix.NFT_MSG_DELSETELEM); {
	case kind == ruleset.Message(unix.NFT_MSG_NEWGEN):
	case elements && table == nat.Inet.Name && !nat.AboutConditions(body):
		for _, owner := range nat.Owners(body) {
			if store.IsName(owner) {
				c.noteAttachment(owner)
			} else {
				c.everything = true
			}
		}
	case table == nat.Inet.Name, table == policies.Table, table == "filter", table == "firewalld":
		c.Rules = true
	}
}

func (c *changes) noteRouting(kind uint16, body []byte) {
	switch {
	case (kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK) && len(body) >= unix.SizeofIfInfomsg:
		header, attrs := nl.DeserializeIfInfomsg(body), nlquery.Attrs(body[unix.SizeofIfInfomsg:])
		name, linkKind := attrs.Get(unix.IFLA_IFNAME).Text(), attrs.Get(unix.IFLA_LINKINFO, unix.IFLA_INFO_KIND).Text()
		if veth := cmp.Or(link.IFBOwner(name), name); store.IsName(veth) {
			c.noteAttachment(veth)
		} else if linkKind == "bridge" || linkKind == "vlan" {
			c.newLink = c.newLink || kind == unix.RTM_NEWLINK && header.Change == math.MaxUint32
			// A bridge's carrier comes and goes with its ports, and changes no flag.
			c.Links = c.Links || kind == unix.RTM_DELLINK || header.Change != 0
		}
	case kind == unix.RTM_DELADDR && len(body) >= unix.SizeofIfAddrmsg:
		c.Links = c.Links || nl.DeserializeIfAddrmsg(body).Scope != unix.RT_SCOPE_LINK
	case kind == unix.RTM_DELROUTE && len(body) >= unix.SizeofRtMsg:
		// A gateway's route is the kernel's own, unlike a routing daemon's many.
		route := nl.DeserializeRtMsg(body)
		c.Links = c.Links || route.Protocol == unix.RTPROT_KERNEL && route.Table == unix.RT_TABLE_MAIN
	case kind == unix.RTM_NEWNETCONF && len(body) >= netconfHeader:
		index := nlquery.Attrs(body[netconfHeader:]).Get(netconfIndex)
		c.Links = c.Links || len(index) == 4 && int32(binary.NativeEndian.Uint32(index)) == netconfAll
	}
}
