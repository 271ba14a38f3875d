package config

import "path/filepath"

// Defaults returns a network as the shortest conflist would have it, and the
// folder of its leases.
func Defaults(name, bridge string) (network Network, leaseDir string) {
	p := parser{role: RoleGangway}
	none := fields{}
	return Network{Name: name, Bridge: bridge, Parts: AllParts, Link: p.link(none), Firewall: p.firewall(none), Publish: p.publish(none)},
		filepath.Join(DefaultDataDir, name)
}
