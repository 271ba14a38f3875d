package test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// useReleased makes release 0.1.0 the plugin that the host's calls find.
func (s *site) useReleased() { s.host.CNIPath = []string{filepath.Dir(rig.Released(s.t))} }

// restrictions holds settings that a repair must not lose, and whether 0.1.0's rules show them.
var restrictions = map[string]bool{
	`"ingressPolicy": "published"`:    true,
	`"ingressPolicy": "open"`:         true,
	`"ingressPolicy": "same-bridge"`:  true,
	`"ingressPolicy": "isolated"`:     true,
	`"portIsolation": true`:           true,
	`"macspoofchk": true`:             true,
	`"hairpinMode": false`:            true,
	`"ipMasq": false`:                 true,
	`"snat": false`:                   true,
	`"masqAll": true`:                 true,
	`"iptablesAdminChainName": "OPS"`: true,
	`"ingressCIDRs": ["10.0.0.0/8", "192.0.2.7/32", "fd44::/20"]`:          true,
	`"clusterCIDRs": ["172.16.0.0/12", "fd00::/16"]`:                       true,
	`"clusterCIDRs": ["10.244.0.0/16"], "ingressCIDRs": ["192.0.2.64/26"]`: true,

	`"backend": "none"`:  false,
	`"isGateway": false`: false,
	`"nonMasqueradeCIDRs": ["10.8.0.0/24", "::/0"], "snatAddresses": ["192.0.2.10"]`:                   false,
	`"conditionsV4": ["-s", "10.0.0.0/8", "!", "-d", "127.0.0.1"], "conditionsV6": ["!", "-i", "wg+"]`: false,
}

func TestSettingsOutliveBothStateFolders(t *testing.T) {
	t.Parallel()
	// rulesAndLinks is what a host has after a repair, with or without a loss before it.
	rulesAndLinks := func(s *site) rig.Snapshot {
		s.host.MustGangway("repair")
		return s.host.Snapshot().Without("file ")
	}
	const loss = "rm -r /run/gangway /var/lib/cni/*"
	options := sending(rig.Publish(8080, 80), tcpOn("127.0.0.1", 8081), rig.Capability("mac", "02:00:00:00:22:02"))
	for keys, released := range restrictions {
		t.Run(keys, func(t *testing.T) {
			s := newSite(t)
			conflist := mynetWith(ipamDual, keys)
			web := s.attach("web", conflist, options...)
			want := rulesAndLinks(s)
			s.host.Sh(loss)
			if diff := want.Diff(rulesAndLinks(s)); diff != "" {
				t.Errorf("the repair changed the host:\n%s", diff)
			}
			if !released {
				return
			}

			// The old rules, as nft saves and loads them, must lead to the same new ones.
			web.MustDel(conflist)
			s.host.Sh("nft delete table inet gangway; ip link del %s; %s", mynetBridge, loss)
			s.useReleased()
			web.MustAdd(conflist, options...)
			s.host.Sh("nft list table inet gangway >/run/saved; nft delete table inet gangway; nft -f /run/saved; %s", loss)
			// The settings chain has more than the old rules can tell, and new chains are listed last.
			rules := func(all rig.Snapshot) rig.Snapshot {
				return slices.Sorted(slices.Values(all.Matching("nft ", "iptables ", "ip6tables ").Without("continue comment")))
			}
			if diff := rules(want).Diff(rules(rulesAndLinks(s))); diff != "" {
				t.Errorf("from the rules of 0.1.0, the repair made others:\n%s", diff)
			}
		})
	}
}
