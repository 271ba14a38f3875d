package config

import "net/netip"

// Network holds the settings that all containers of a network share. Records
// store it, so its JSON form only ever gains fields.
type Network struct {
	Name string `json:"name"`
	// Bridge is empty under a role that makes no link.
	Bridge string `json:"bridge,omitzero"`
	// Parts says which of the sections below are set.
	Parts    Parts    `json:"parts"`
	Link     Link     `json:"link,omitzero"`
	Egress   Egress   `json:"egress,omitzero"`
	Firewall Firewall `json:"firewall,omitzero"`
	Publish  Publish  `json:"publish,omitzero"`
	// Lost says which sections only stand in for settings that were lost with gangway's state.
	Lost Parts `json:"lost,omitzero"`
}

// Link holds the settings of PartLink.
type Link struct {
	// Gateway puts each subnet's gateway address on the bridge.
	Gateway       bool `json:"gateway,omitzero"`
	Masquerade    bool `json:"masquerade,omitzero"`
	Hairpin       bool `json:"hairpin,omitzero"`
	Promisc       bool `json:"promisc,omitzero"`
	PortIsolation bool `json:"portIsolation,omitzero"`
	ForceAddress  bool `json:"forceAddress,omitzero"`
	// DHCP says that the addresses come from a server on the bridge.
	DHCP bool `json:"dhcp,omitzero"`
	// GatewayVLAN is the VLAN that the gateway is on, or 0 for the bridge's own.
	GatewayVLAN uint16 `json:"gatewayVLAN,omitzero"`
	// Deliberate says that no default of gangway's decides isGateway, ipMasq
	// or ingressPolicy, so that the bridge may be the LAN.
	Deliberate bool `json:"deliberate,omitzero"`
}

// Egress holds the settings of PartLink that refine Masquerade.
type Egress struct {
	// NonMasqueradeCIDRs are destinations that see the containers' own addresses.
	NonMasqueradeCIDRs []netip.Prefix `json:"nonMasqueradeCIDRs,omitempty"`
	// SNATAddresses has at most one address a family, which replaces the masquerade.
	SNATAddresses []netip.Addr `json:"snatAddresses,omitempty"`
}

// Firewall holds the settings of PartFirewall. Where another plugin has that job it is
// zero, and so names no chain, no zone and no policy.
type Firewall struct {
	Backend    Backend `json:"backend,omitzero"`
	AdminChain string  `json:"adminChain,omitzero"`
	// NeedsIptables says that the conflist asks for iptables by name, through
	// backend or iptablesAdminChainName.
	NeedsIptables bool           `json:"needsIptables,omitzero"`
	Zone          string         `json:"zone,omitzero"`
	Policy        Policy         `json:"policy,omitzero"`
	ClusterCIDRs  []netip.Prefix `json:"clusterCIDRs,omitempty"`
	// IngressCIDRs is 0.0.0.0/0 and ::/0 where a cluster leaves it out.
	IngressCIDRs []netip.Prefix `json:"ingressCIDRs,omitempty"`
	// AcceptFirst accepts egress and its replies at the head of FORWARD, as
	// the reference firewall plugin does.
	AcceptFirst bool `json:"acceptFirst,omitzero"`
}

// Publish holds the settings of PartPorts.
type Publish struct {
	SNAT         bool       `json:"snat,omitzero"`
	MasqAll      bool       `json:"masqAll,omitzero"`
	ConditionsV4 Conditions `json:"conditionsV4,omitzero"`
	ConditionsV6 Conditions `json:"conditionsV6,omitzero"`
}

// Conditions returns the conditions of one family.
func (p Publish) Conditions(ipv6 bool) Conditions {
	if ipv6 {
		return p.ConditionsV6
	}
	return p.ConditionsV4
}

// Conditions says which packets a published port takes. Each part that is set must hold.
type Conditions struct {
	Source      AddressMatch `json:"source,omitzero"`
	Destination AddressMatch `json:"destination,omitzero"`
	// Link is the link that a packet came in by. A final + stands for any ending.
	Link    string `json:"link,omitzero"`
	NotLink bool   `json:"notLink,omitzero"`
}

// Any reports whether c has a condition.
func (c Conditions) Any() bool {
	return c.Link != "" || len(c.Source.CIDRs)+len(c.Destination.CIDRs) > 0
}

// AddressMatch holds for an address in one of CIDRs, or with Not in none.
type AddressMatch struct {
	CIDRs []netip.Prefix `json:"cidrs,omitempty"`
	Not   bool           `json:"not,omitzero"`
}

// Backend says which of the host's firewalls gangway opens.
type Backend string

// The values of the backend key.
const (
	BackendAll       Backend = ""
	BackendIptables  Backend = "iptables"
	BackendFirewalld Backend = "firewalld"
	BackendNone      Backend = "none"
)

// Allows reports whether b includes the firewall named.
func (b Backend) Allows(firewall Backend) bool { return b == BackendAll || b == firewall }

// Policy says who may open a connection to a container.
type Policy string

// The values of ingressPolicy.
const (
	PolicyPublished  Policy = "published"
	PolicyOpen       Policy = "open"
	PolicySameBridge Policy = "same-bridge"
	PolicyIsolated   Policy = "isolated"
)

// Restricts reports whether p keeps anyone out.
func (p Policy) Restricts() bool { return p != "" && p != PolicyOpen }

// OwnsLinks reports whether gangway makes the veths of n's containers.
func (n Network) OwnsLinks() bool { return n.Parts.Has(PartLink) }

// Isolated reports whether n's containers are kept from their neighbours.
func (n Network) Isolated() bool {
	return n.Link.PortIsolation || n.Firewall.Policy == PolicyIsolated
}

// Closed reports whether n's policy keeps other bridges out, as in the reference.
func (n Network) Closed() bool {
	return n.Firewall.Policy == PolicySameBridge || n.Firewall.Policy == PolicyIsolated
}

// Merge returns n with the sections that newer sets replaced by newer's.
func (n Network) Merge(newer Network) Network {
	n.Parts |= newer.Parts
	n.Lost = n.Lost&^newer.Parts | newer.Lost&newer.Parts
	if newer.Parts.Has(PartLink) {
		n.Link, n.Egress = newer.Link, newer.Egress
	}
	if newer.Parts.Has(PartFirewall) {
		n.Firewall = newer.Firewall
	}
	if newer.Parts.Has(PartPorts) {
		n.Publish = newer.Publish
	}
	return n
}
