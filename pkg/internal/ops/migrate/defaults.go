package migrate

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// keep writes out the value that key had by the reference's default. A key that
// is there already may hold "" or 0, which ask for the default too.
func (m *migration) keep(key, raw, advice string) {
	if i := m.entry.index(key); i >= 0 && m.entry[i].raw != `""` && m.entry[i].raw != "0" {
		return
	}
	m.entry.set(key, raw)
	if advice != "" {
		m.kept = append(m.kept, fmt.Sprintf("kept %q: %s, the reference's default; %s", key, raw, advice))
	}
}

// when returns advice if it applies.
func when(applies bool, advice string) string {
	if applies {
		return advice
	}
	return ""
}

// keepDefaults writes out each default of the reference's that is not gangway's.
func (m *migration) keepDefaults() {
	bridge := m.request(config.RoleBridge)
	link, routed := bridge.Network.Link, !layer2(bridge)
	// On a LAN with a DHCP server, the router is the gateway.
	viaHost := routed && !link.DHCP
	hasDefaultRoute := bridge.IPAM.Delegate != nil ||
		slices.ContainsFunc(bridge.IPAM.Routes, func(r config.Route) bool { return r.Dst.Bits() == 0 })

	m.keep("bridge", quote(bridge.Network.Bridge), "remove it while no container runs, and the network gets a bridge of its own")
	m.keep("isGateway", strconv.FormatBool(link.Gateway), when(viaHost && !link.Gateway, "set it to true to route through the host"))
	m.keep("isDefaultGateway", "false", when(routed && !hasDefaultRoute, "set it to true to give containers a default route"))
	m.keep("ipMasq", "false", when(viaHost, "set it to true unless the subnet is routed to this host"))
	m.keep("hairpinMode", "false", when(!link.Promisc, "remove it to let a container reach its own published ports"))
	m.keep("mtu", strconv.Itoa(bridge.Interface.MTU), "remove it to follow the uplink's")
	m.keep("ingressPolicy", quote(string(config.PolicyOpen)),
		when(routed, `"published" lets other machines in by published ports only (in a cluster, set clusterCIDRs with it)`))
	if routed && m.request(config.RolePortmap) != nil {
		m.keep("takeOverHostPorts", "true", "remove it to refuse a port that a host process listens on, unless the runtime holds its ports open, as podman does")
	}
	// For --ip and "network reload", podman replaces the capabilities of a first entry that lacks ips.
	// With none declared there is none to lose, and a runtimeConfig in the file must not be replaced.
	if routed && (len(m.capabilities) > 0 || len(m.runtimeConfig) == 0) {
		m.capabilities.set("ips", "true")
	}
	if !routed {
		m.keep("ipam", "{}", "that is layer 2 only: give it a subnet if containers should get addresses")
	} else if !m.capabilities.has("portMappings") {
		m.kept = append(m.kept, `no port is published, as before; add "portMappings": true to the capabilities to publish ports`)
	}
}

// addressOrder speaks up if an IPv6 address came before an IPv4 one, or may have.
func (m *migration) addressOrder() string {
	const change = "the result lists IPv4 addresses before IPv6 ones, so a runtime that takes the first address now takes an IPv4 one"
	bridge := m.file.Find(config.RoleBridge)[0]
	var ipv6 []bool
	for _, set := range bridge.Request.IPAM.Ranges {
		ipv6 = append(ipv6, set[0].Subnet.Addr().Is6())
	}
	if first := slices.Index(ipv6, true); first >= 0 && slices.Contains(ipv6[first:], false) {
		return change
	}
	unknown := bridge.Request.IPAM.Delegate != nil && !bridge.Request.Network.Link.DHCP || m.capabilities.has("ipRanges")
	return when(unknown, "if IPv6 comes first in what the IPAM plugin or the runtime gives, "+change)
}

// differences lists what no key keeps as it was.
func (m *migration) differences() []string {
	bridge, firewall := m.request(config.RoleBridge), m.request(config.RoleFirewall)
	routed, ports := !layer2(bridge), !layer2(bridge) && m.request(config.RolePortmap) != nil
	notes := []string{
		when(firewall == nil && routed,
			`gangway opens the host's firewall for this network, which had no firewall entry; add "backend": "none" to leave it closed`),
		when(firewall != nil, "gangway's accepts come after the host's own FORWARD rules, not before them, so a DROP there now holds"),
		when(firewall != nil && firewall.Network.Firewall.Backend == config.BackendAll,
			`gangway opens both iptables and firewalld where it finds both; set "backend" to choose one`),
		when(m.entry.has("iptablesAdminChainName") && !m.entry.has("backend"), "iptablesAdminChainName now requires iptables on the host"),
		when(ports, "published ports answer from other machines even where FORWARD drops; a DROP in the admin chain narrows that"),
		when(ports, "a port that another container holds is refused, and on loopback a port answers on 127.0.0.1 and 127.0.1.1 alone"),
		when(ports || bridge.Network.Link.Masquerade, "an ACCEPT or RETURN in iptables' nat table no longer spares traffic the port mapping or the masquerade"),
		when(routed, "containers take no IPv6 router advertisements, unless the bridge is the LAN and isGateway is false"),
		m.addressOrder(),
		when(bridge.Network.Link.ForceAddress, "forceAddress removes only those addresses of the bridge that no live container uses"),
		when(len(m.file.Find(config.RoleLoopback)) == 0, "lo is brought up in the container"),
	}
	notes = slices.DeleteFunc(notes, func(note string) bool { return note == "" })
	for i, note := range notes {
		notes[i] = "differs: " + note
	}
	return notes
}
