package link

import (
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// The settings that pass every bridge's traffic to netfilter. They exist while
// br_netfilter is loaded.
const (
	filterAll4 Sysctl = "bridge/bridge-nf-call-iptables"
	filterAll6 Sysctl = "bridge/bridge-nf-call-ip6tables"
)

// HasBridgeNetfilter reports whether br_netfilter is loaded.
func HasBridgeNetfilter() bool { return filterAll4.Get() != "" }

// VerifyNetfilter checks that traffic within a bridge passes the IP forward hook.
// The mend sets the bridge's own switches, which hold whatever the sysctls say.
//
// Two faults have no mend, since it would put other programs' bridged traffic
// under the host's FORWARD chain: loading br_netfilter, which turns the sysctls
// on, and switching a bridge that is shared with the LAN.
func (h *Host) VerifyNetfilter(bridge string, lan bool) ([]drift.Fault, error) {
	fault := drift.Fault{Piece: drift.Sysctl}
	if !HasBridgeNetfilter() {
		fault.Text = "policy needs the kernel module br_netfilter; load it with `modprobe br_netfilter`, and list it in /etc/modules-load.d"
		return []drift.Fault{fault}, nil
	}
	options, err := h.bridgeOptions(bridge)
	if err != nil || options == nil {
		return nil, err // a missing bridge is the bridge's own fault
	}
	on := func(option uint16, all Sysctl) bool {
		return options.Get(option).Number() == 1 || lan && all.Get() == "1"
	}
	if on(unix.IFLA_BR_NF_CALL_IPTABLES, filterAll4) && on(unix.IFLA_BR_NF_CALL_IP6TABLES, filterAll6) {
		return nil, nil
	}
	fault.Text = fmt.Sprintf("bridge %s does not pass its traffic to netfilter, which policy needs", bridge)
	if lan {
		fault.Text += fmt.Sprintf("; if FORWARD admits its other users, run `ip link set %s type bridge nf_call_iptables 1 nf_call_ip6tables 1`", bridge)
		return []drift.Fault{fault}, nil
	}
	fault.Done = fmt.Sprintf("had bridge %s pass its traffic to netfilter", bridge)
	fault.Mend = func() error {
		switches := nlquery.Attrs{}.Put(unix.IFLA_BR_NF_CALL_IPTABLES, 1).Put(unix.IFLA_BR_NF_CALL_IP6TABLES, 1)
		info := nlquery.Attrs{}.PutText(unix.IFLA_INFO_KIND, "bridge").Nest(unix.IFLA_INFO_DATA, switches)
		return h.raw.Change(unix.RTM_NEWLINK, linkRequest(bridge).Nest(unix.IFLA_LINKINFO, info))
	}
	return []drift.Fault{fault}, nil
}

// Filters reports whether what only crosses a bridge passes the IP hooks, by the
// bridge's own switch or by the one for all bridges.
func (h *Host) Filters(bridge string, ipv6 bool) (bool, error) {
	option, all := uint16(unix.IFLA_BR_NF_CALL_IPTABLES), filterAll4
	if ipv6 {
		option, all = unix.IFLA_BR_NF_CALL_IP6TABLES, filterAll6
	}
	options, err := h.bridgeOptions(bridge)
	return HasBridgeNetfilter() && (options.Get(option).Number() == 1 || all.Get() == "1"), err
}

func linkRequest(name string) nlquery.Attrs {
	return nlquery.Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).PutText(unix.IFLA_IFNAME, name)
}

// bridgeOptions returns nil if there is no such bridge.
func (h *Host) bridgeOptions(bridge string) (nlquery.Attrs, error) {
	if !h.Exists(bridge) {
		return nil, nil
	}
	reply, err := h.raw.Get(unix.RTM_GETLINK, linkRequest(bridge))
	if err != nil || reply == nil {
		return nil, err
	}
	return nlquery.Attrs(reply[unix.SizeofIfInfomsg:]).Get(unix.IFLA_LINKINFO, unix.IFLA_INFO_DATA), nil
}
