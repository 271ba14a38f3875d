package watch

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// From linux/netconf.h.
const (
	netconfHeader = 4
	netconfIndex  = 1
	netconfAll    = -1
)

// doubt is what some events may have damaged.
type doubt struct {
	attach.Suspects
	// everything says that events were lost, or that only a repair can judge them.
	everything bool
}

func (d *doubt) any() bool { return d.everything || d.Links || d.Rules || len(d.Attachments) > 0 }

func (d *doubt) suspect(name string) {
	if d.Attachments == nil {
		d.Attachments = map[string]bool{}
	}
	d.Attachments[name] = true
}

// noteNftables passes over the tables that gangway does not depend on, such as
// kube-proxy's. firewalld's changes with its zones, so a reload shows there.
func (d *doubt) noteNftables(kind uint16, body []byte) {
	attrs := nlquery.NetfilterAttrs(body)
	table := attrs.Get(unix.NFTA_TABLE_NAME).Text()
	switch elements := kind == ruleset.Message(unix.NFT_MSG_NEWSETELEM) || kind == ruleset.Message(unix.NFT_MSG_DELSETELEM); {
	case kind == ruleset.Message(unix.NFT_MSG_NEWGEN):
	case elements && table == nat.Inet.Name:
		for _, owner := range nat.Owners(body) {
			if state.IsName(owner) {
				d.suspect(owner)
			} else {
				d.everything = true
			}
		}
	case table == nat.Inet.Name, table == "filter", table == "firewalld":
		d.Rules = true
	}
}

func (d *doubt) noteRouting(kind uint16, body []byte) {
	switch {
	case (kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK) && len(body) >= unix.SizeofIfInfomsg:
		header, attrs := nl.DeserializeIfInfomsg(body), nlquery.Attrs(body[unix.SizeofIfInfomsg:])
		if name := attrs.Get(unix.IFLA_IFNAME).Text(); state.IsName(name) {
			d.suspect(name)
		} else if attrs.Get(unix.IFLA_LINKINFO, unix.IFLA_INFO_KIND).Text() == "bridge" {
			// A bridge's carrier comes and goes with its ports, and changes no flag.
			d.Links = d.Links || kind == unix.RTM_DELLINK || header.Change != 0
		}
	case kind == unix.RTM_DELADDR && len(body) >= unix.SizeofIfAddrmsg:
		d.Links = d.Links || nl.DeserializeIfAddrmsg(body).Scope != unix.RT_SCOPE_LINK
	case kind == unix.RTM_DELROUTE && len(body) >= unix.SizeofRtMsg:
		// A gateway's route is the kernel's own, unlike a routing daemon's many.
		route := nl.DeserializeRtMsg(body)
		d.Links = d.Links || route.Protocol == unix.RTPROT_KERNEL && route.Table == unix.RT_TABLE_MAIN
	case kind == unix.RTM_NEWNETCONF && len(body) >= netconfHeader:
		index := nlquery.Attrs(body[netconfHeader:]).Get(netconfIndex)
		d.Links = d.Links || len(index) == 4 && int32(binary.NativeEndian.Uint32(index)) == netconfAll
	}
}
