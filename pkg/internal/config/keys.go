package config

import (
	"slices"
	"strings"
)

// The top-level keys: those of every plugin, and those of each part.
var (
	commonKeys = []string{
		"cniVersion", "name", "type", "capabilities", "runtimeConfig", "args", "prevResult",
		validKey, validKeyLibcni,
	}
	bridgeKeys = []string{
		"bridge", "isGateway", "isDefaultGateway", "forceAddress", "ipMasq", "ipMasqBackend", "mtu",
		"hairpinMode", "promiscMode", "portIsolation", "macspoofchk", "ipspoofchk", "enabledad",
		"disableContainerInterface", "vlan", "vlanTrunk", "preserveDefaultVlan", "dns", "ipam",
	}
	firewallKeys = []string{"backend", "iptablesAdminChainName", "firewalldZone", "ingressPolicy"}
	portmapKeys  = []string{
		"backend", "snat", "masqAll", "markMasqBit", "externalSetMarkChain", "conditionsV4", "conditionsV6",
	}
	ownKeys = []string{"clusterCIDRs", "ingressCIDRs", "nonMasqueradeCIDRs", "snatAddresses", "takeOverHostPorts", "repairOnCheck", "needsAgent"}

	// othersKeys belong to runtimes and to other reference plugins. However
	// close to a key of gangway's, they are not misspellings.
	othersKeys = []string{
		"cniVersions", "vlanId", "mac", "promisc", "gateways", "addresses", "aliases", "servers", "searches",
	}
)

const (
	validKey       = "cni.dev/valid-attachments"
	validKeyLibcni = "cni.dev/attachments"
)

// Keys returns the top-level keys that r reads, beside those of every plugin.
func (r Role) Keys() []string {
	switch r {
	case RoleGangway:
		return slices.Concat(bridgeKeys, firewallKeys, portmapKeys, ownKeys)
	case RoleBridge:
		return slices.Clone(bridgeKeys)
	case RoleHostLocal:
		return []string{"ipam"}
	case RoleFirewall:
		return slices.Clone(firewallKeys)
	case RolePortmap:
		return slices.Clone(portmapKeys)
	default:
		return nil
	}
}

// NearMiss returns the word of known that word is a misspelling of, or "".
// Case, _ and - aside, a misspelling is one slip away, or two in a word of
// eight letters or more.
func NearMiss(word string, known []string) string {
	if len(word) > maxShown || slices.ContainsFunc(othersKeys, func(k string) bool { return strings.EqualFold(k, word) }) {
		return ""
	}
	word = squash(word)
	for slips := range 3 {
		for _, k := range known {
			// The lengths are a cheap first test, and allow for one - in k.
			near := len(word)-slips <= len(k) && len(k) <= len(word)+slips+1
			if near && (slips < 2 || len(k) >= 8) && withinSlips(word, squash(k), slips) {
				return k
			}
		}
	}
	return ""
}

func squash(key string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || r == '-' || r == ' ' {
			return -1
		}
		return r
	}, strings.ToLower(key))
}

// withinSlips reports whether at most n letters added, dropped, changed or
// swapped with a neighbour turn a into b.
func withinSlips(a, b string, n int) bool {
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	if a == "" || b == "" {
		return len(a)+len(b) <= n
	}
	if n == 0 {
		return false
	}
	swapped := len(a) > 1 && len(b) > 1 && a[0] == b[1] && a[1] == b[0]
	return withinSlips(a[1:], b, n-1) || withinSlips(a, b[1:], n-1) || withinSlips(a[1:], b[1:], n-1) ||
		swapped && withinSlips(a[2:], b[2:], n-1)
}

// Capabilities lists the keys of runtimeConfig that gangway reads.
var Capabilities = []string{"portMappings", "ips", "ipRanges", "mac", "dns", "bandwidth"}
