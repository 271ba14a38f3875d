package node

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Event is a change that the kernel has reported. It has one of the types below.
type Event any

type (
	// Lost says that events were dropped, so that anything may have changed.
	Lost struct{}
	// Commit is one transaction of nftables.
	Commit struct {
		// Tables has the names of those that it changed, but for what Owners covers.
		// The value says that it deleted the table.
		Tables map[string]bool
		// Owners has the owners of the elements that it changed in gangway's main table.
		Owners map[string]bool
		// Own says that a program of this one's name made it.
		Own bool
	}
	// LegacyCommit is a change to the tables of iptables-legacy.
	LegacyCommit struct{}
	// Link is news of a link.
	Link struct {
		Name, Kind string
		// FlagsChanged is false for a change of carrier.
		Created, Removed, FlagsChanged bool
	}
	// Address is an address that was added or removed.
	Address struct {
		Scope   uint8
		Removed bool
	}
	// Route is a route that was added or removed.
	Route struct {
		Protocol, Table uint8
		Removed         bool
	}
	// Sysctl is a change to a setting of all links, such as forwarding. One of lo's may be the only sign of that.
	Sysctl struct{}
	// Mount is a change to the mounts.
	Mount struct{}
)

// From linux/netconf.h.
const (
	netconfHeader = 4
	netconfIndex  = 1
	netconfAll    = -1
)

// commitDecoder collects the messages of a transaction.
type commitDecoder struct {
	program string
	commit  Commit
}

// decode returns nil but for the message that ends a transaction.
func (d *commitDecoder) decode(kind uint16, body []byte) Event {
	if d.commit.Tables == nil {
		d.commit = Commit{Tables: map[string]bool{}, Owners: map[string]bool{}}
	}
	attrs := nlquery.NetfilterAttrs(body)
	table := attrs.Get(unix.NFTA_TABLE_NAME).Text()
	switch kind {
	case ruleset.Message(unix.NFT_MSG_NEWGEN):
		commit := d.commit
		commit.Own, d.commit = attrs.Get(unix.NFTA_GEN_PROC_NAME).Text() == d.program, Commit{}
		return commit
	case ruleset.Message(unix.NFT_MSG_NEWSETELEM), ruleset.Message(unix.NFT_MSG_DELSETELEM):
		if table == nat.Inet.Name {
			for _, owner := range nat.Owners(body) {
				d.commit.Owners[owner] = true
			}
			return nil
		}
	}
	d.commit.Tables[table] = d.commit.Tables[table] || kind == ruleset.Message(unix.NFT_MSG_DELTABLE)
	return nil
}

// Changed reports whether c changed a table of that name.
func (c Commit) Changed(table string) bool {
	_, changed := c.Tables[table]
	return changed
}

// decodeRouting returns nil for a message that is of no interest, or is cut short.
func decodeRouting(kind uint16, body []byte) Event {
	switch kind {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		if len(body) >= unix.SizeofIfInfomsg {
			header, attrs := nl.DeserializeIfInfomsg(body), nlquery.Attrs(body[unix.SizeofIfInfomsg:])
			return Link{
				Name: attrs.Get(unix.IFLA_IFNAME).Text(), Kind: attrs.Get(unix.IFLA_LINKINFO, unix.IFLA_INFO_KIND).Text(),
				Created: kind == unix.RTM_NEWLINK && header.Change == math.MaxUint32, Removed: kind == unix.RTM_DELLINK, FlagsChanged: header.Change != 0,
			}
		}
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		if len(body) >= unix.SizeofIfAddrmsg {
			return Address{nl.DeserializeIfAddrmsg(body).Scope, kind == unix.RTM_DELADDR}
		}
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		if len(body) >= unix.SizeofRtMsg {
			route := nl.DeserializeRtMsg(body)
			return Route{route.Protocol, route.Table, kind == unix.RTM_DELROUTE}
		}
	case unix.RTM_NEWNETCONF:
		index := nlquery.Attrs(body[min(netconfHeader, len(body)):]).Get(netconfIndex)
		if len(index) == 4 && slices.Contains([]int32{netconfAll, link.LoopbackIndex}, int32(binary.NativeEndian.Uint32(index))) {
			return Sysctl{}
		}
	}
	return nil
}
