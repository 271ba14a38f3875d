package test

import (
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestRecipesForTheAdminChain(t *testing.T) {
	t.Parallel()
	nomadsBridge := chainOf(strings.Replace(bridgeEntry, "{", `{"bridge": "nomad", `, 1),
		`{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"}`, portmapEntry)
	for name, tc := range map[string]struct{ conflist, chain, bridge string }{
		"as gangway":    {mynet, "CNI-ADMIN", mynetBridge},
		"mode = bridge": {nomadsBridge, "NOMAD-ADMIN", "nomad"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			other, partner := s.lan.Client("other"), s.lan.Client("partner")
			partner.Serve(443)
			web := s.attach("web", tc.conflist, rig.Publish(8080, 80), rig.Publish(8081, 80))
			if tc.bridge == "nomad" { // Nomad's own rules
				s.host.Sh("iptables -A NOMAD-ADMIN -o nomad -d 172.22.0.0/24 -j ACCEPT; ip6tables -A NOMAD-ADMIN -o nomad -d fd00:22::/64 -j ACCEPT")
			}
			other.ReachesAll(s.host.Port(8080), "web")
			s.wantEgress(web)

			recipe := strings.NewReplacer("CNI-ADMIN", tc.chain, mynetBridge, tc.bridge).Replace(
				rig.Recipe(t, "firewall.md", "--ctorigdstport") + rig.Recipe(t, "firewall.md", "--ctstate NEW -j REJECT"))
			s.host.Run("sh", "-ec", recipe)
			s.host.Run("sh", "-ec", strings.NewReplacer("iptables", "ip6tables",
				s.client.IPv4.String(), s.client.IPv6.String(), s.internet.IPv4.String(), s.internet.IPv6.String()).Replace(recipe))
			s.wantPublished(web, 8080)
			other.Blocked(s.host.Port(8080)...)
			other.ReachesAll(s.host.Port(8081), "web")
			web.Blocked(s.internet.Port(443)...)
			web.ReachesAll(partner.Port(443), "partner")
		})
	}
}

func TestRecipeForAnotherTable(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.host.Run("nft", "table inet filter { chain forward { type filter hook forward priority 0; policy drop; counter drop; }; }")
	s.client.Blocked(s.host.Port(8080)...)
	s.host.Run("sh", "-ec", rig.Recipe(t, "firewall.md", "inet filter forward iifname"))
	s.wantPublished(web, 8080)
	s.wantEgress(web)
}
