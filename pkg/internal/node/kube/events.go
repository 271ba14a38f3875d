package kube

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// listen has the agent redo whatever the kernel's events may concern, until ctx ends.
func (a *agent) listen(ctx context.Context) error {
	program, err := os.ReadFile("/proc/self/comm")
	if err != nil {
		return err
	}
	tables := &tableEvents{self: strings.TrimSpace(string(program))}
	return errors.Join(
		a.subscribe(ctx, unix.NETLINK_NETFILTER, tables.concern, unix.NFNLGRP_NFTABLES),
		a.subscribe(ctx, unix.NETLINK_ROUTE, routingConcern, unix.RTNLGRP_LINK,
			unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV6_ROUTE))
}

func (a *agent) subscribe(ctx context.Context, protocol int, concern func(kind uint16, body []byte) tasks, groups ...uint32) error {
	conn, err := netlink.Dial(protocol, nil)
	for _, group := range groups {
		if err == nil {
			err = conn.JoinGroup(group)
		}
	}
	if err != nil {
		return fmt.Errorf("subscribe to the kernel's events: %w; run the agent as root, in a privileged container", err)
	}
	// A smaller buffer only means that lost events cost a look at everything more often.
	_ = conn.SetReadBuffer(8 << 20)
	context.AfterFunc(ctx, func() { conn.Close() })
	go func() {
		for ctx.Err() == nil {
			messages, err := conn.Receive()
			if err != nil {
				a.request(allTasks)
			}
			for _, m := range messages {
				a.request(concern(uint16(m.Header.Type), m.Data))
			}
		}
	}()
	return nil
}

// tableEvents tells other programs' changes to the agent's tables from its own,
// each of which would otherwise cost a reading of every set.
type tableEvents struct {
	self    string
	touched tasks
}

func (e *tableEvents) concern(kind uint16, body []byte) tasks {
	attrs := nlquery.NetfilterAttrs(body)
	if kind == ruleset.Message(unix.NFT_MSG_NEWGEN) { // which ends a transaction, and names its writer
		touched := e.touched
		e.touched = 0
		if attrs.Get(unix.NFTA_GEN_PROC_NAME).Text() == e.self {
			return 0
		}
		return touched
	}
	switch attrs.Get(unix.NFTA_TABLE_NAME).Text() {
	case overlay.GuardTable.Name:
		e.touched |= taskGuard
	case overlay.PolicyTable:
		e.touched |= taskPolicy | rereadPolicy
	}
	return 0
}

// routingConcern keeps a pod's coming and going from costing a reading of every route.
func routingConcern(kind uint16, body []byte) tasks {
	switch {
	case (kind == unix.RTM_NEWLINK || kind == unix.RTM_DELLINK) && len(body) >= unix.SizeofIfInfomsg:
		attrs := nlquery.Attrs(body[unix.SizeofIfInfomsg:])
		switch name := attrs.Get(unix.IFLA_IFNAME).Text(); {
		case store.IsName(name):
			// The runtime may have made that ADD with the conflist before the latest.
			return taskPolicy | rereadVeths | taskNetwork
		case name == bridgeName:
			return taskNetwork
		case name == ipvsLink:
			return taskProxy
		case attrs.Get(unix.IFLA_LINKINFO, unix.IFLA_INFO_KIND).Text() != "ifb":
			return taskRoutes
		}
	case (kind == unix.RTM_NEWADDR || kind == unix.RTM_DELADDR) && len(body) >= unix.SizeofIfAddrmsg:
		if nl.DeserializeIfAddrmsg(body).Scope == unix.RT_SCOPE_UNIVERSE {
			return taskRoutes
		}
	case kind == unix.RTM_DELROUTE && len(body) >= unix.SizeofRtMsg:
		if nl.DeserializeRtMsg(body).Protocol == overlay.Protocol {
			return taskRoutes
		}
	}
	return 0
}
