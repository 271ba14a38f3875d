// Package reference finds and removes the rules that the reference plugins wrote
// for their containers. It alone knows their layout, on both of their back ends.
//
// On a host that has no such rules, looking takes a few system calls and starts
// no process. The chains and tables that containers share are left in place, as
// the reference leaves them.
package reference

import (
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"net/netip"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/iptables"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Group is the rules that one plugin wrote for one container in one table.
type Group struct {
	// Part is the plugin's job: PartLink for bridge's masquerade and macspoofchk.
	Part config.Parts
	// Network and ContainerID are empty where the rules do not say. The firewall
	// plugin's name only an address.
	Network, ContainerID string
	// Addr is the container's address, or the first of several.
	Addr netip.Addr
	// Link is the host veth, which only the rules of macspoofchk name.
	Link string
	// Ports lead to Addr.
	Ports []config.Port

	// label is the chain or comment that the reference made from the attachment's key.
	label   string
	removal removal
}

// removal is what ends a group: commands for an iptables table, or rules and
// chains of a native one.
type removal struct {
	iptables *iptables.Table
	commands []string

	table  ruleset.Table
	rules  []nativeRule
	chains []string
}

// Of reports whether g's rules name the attachment of key to network. Those of
// portmap's nftables back end never do, as they have the container's ID alone.
func (g Group) Of(network string, key kernel.Key) bool {
	switch g.label {
	case "":
		return false
	case chainName(masqueradePrefix, network, key), chainName(portsPrefix, network, key), masqueradeLabel(network, key), spoofLabel(key):
		return true
	default:
		return false
	}
}

// digest is how the reference shortens a name.
func digest(text string, length int) string {
	sum := sha512.Sum512([]byte(text))
	return hex.EncodeToString(sum[:])[:length]
}

// LimitLink names the ifb link by which the bandwidth plugin limits a container's egress.
func LimitLink(network, containerID string) string { return "bwp" + digest(network+containerID, 12) }

// Find returns the groups of some parts. With an error, it still returns
// those of the tables that it could read.
func Find(reader ruleset.Reader, parts config.Parts) ([]Group, error) {
	found, err := findNative(reader, parts)
	for _, t := range append(iptables.Tables(reader, "nat"), iptables.Tables(reader, "filter")...) {
		more, readErr := findIn(t, parts)
		found, err = append(found, more...), errors.Join(err, readErr)
	}
	return found, err
}

// Remove deletes groups that one call of Find returned, in one transaction
// for each iptables table and one for all the others. Each deletion on its own
// would wait many milliseconds for the kernel.
func Remove(groups ...Group) error {
	var native []removal
	commands := map[*iptables.Table][]string{}
	for _, g := range groups {
		if t := g.removal.iptables; t != nil {
			commands[t] = append(commands[t], g.removal.commands...)
		} else {
			native = append(native, g.removal)
		}
	}
	err := removeNative(native)
	for t, lines := range commands {
		err = errors.Join(err, t.Restore(lines))
	}
	return err
}
