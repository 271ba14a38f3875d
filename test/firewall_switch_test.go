package test

import (
	"fmt"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestNetworkWithOnlyTheReferencesContainersStaysClosed(t *testing.T) {
	t.Parallel()
	chain := func(n int, keys string) string {
		return rig.Chain("1.0.0", fmt.Sprint("net", n), fmt.Sprintf(`{"type": "bridge", "bridge": "br%[1]d", "isDefaultGateway": true, "ipMasq": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.%[1]d.0.0/24"}], [{"subnet": "fd00:%[1]d::/64"}]]}}`, n), `{"type": "firewall", `+keys+`}`)
	}
	const sameBridge = `"ingressPolicy": "same-bridge"`
	for _, f := range []flavour{viaNft, viaLegacy} {
		t.Run(string(f), func(t *testing.T) {
			s := newOpenSite(t)
			if f == viaLegacy {
				s.host.UseLegacyIptables()
			}
			useReference(t, s.host)
			old := s.attach("old", chain(22, sameBridge))
			useNames(t, s.host)
			// This network has no other use for iptables.
			unlisted := s.attach("unlisted", numbered(23, sameBridge, `"backend": "none"`))
			unlisted.Blocked(old.Port(80)...)
			named, own := s.attach("named", chain(24, sameBridge)), s.attach("own", numbered(25), rig.Publish(8080, 80))
			open := s.attach("open", chain(26, `"ingressPolicy": "open"`))
			f.run(s.host, "-I CNI-ADMIN -j ACCEPT")

			open.ReachesAll(old.Port(80), "old")
			old.ReachesAll(open.Port(80), "open")
			old.ReachesAll(s.host.Port(8080), "own")
			for _, c := range []*rig.Container{unlisted, named, own} {
				s.wantEgress(c)
				c.Blocked(old.Port(80)...)
				old.Blocked(c.Port(80)...)
			}

			// Once gangway serves the network, its conflist decides.
			s.attach("next", chain(22, `"ingressPolicy": "open"`))
			own.ReachesAll(old.Port(80), "old")
		})
	}
}
