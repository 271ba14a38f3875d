package test

import (
	"fmt"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestRepairMendsTheTableInPlace(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ damage, said string }{
		"a lost chain":   {"delete chain inet gangway prerouting", "lacks the chain prerouting"},
		"a lost map":     {"flush chain inet gangway publish; delete map inet gangway udp_address_ports6", "lacks the set udp_address_ports6"},
		"an added chain": {"add chain inet gangway mine { type filter hook forward priority 5; policy drop; }", "has the chain mine"},
		"a policy":       {"add chain inet gangway forward { policy drop; }; flush chain inet gangway forward", "wrong hook or policy"},
		"dormant":        {"add table inet gangway { flags dormant; }", "is dormant"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			web := s.attach("web", mynet, rig.Publish(8080, 80))
			const handles = "nft -a list table inet gangway | grep -E '(table inet gangway|map ports[46]) .*handle'"
			before, rules := s.host.Sh(handles), s.host.Snapshot().Matching("nft ")
			s.host.Run("nft", tc.damage)
			s.wantPortBroken(8080)
			// This flow misses the port for as long as conntrack remembers it.
			sender := s.client.Dial(rig.UDP(s.host.IPv4, 8080))
			fmt.Fprintln(sender, "hello")
			wantCNIError(t, web.Check(mynet), tc.said)
			wantText(t, s.host.Gangway("doctor").String(), tc.said)

			wantText(t, s.repaired(), tc.said)
			s.wantWorking(web, 8080)
			rig.Eventually(t, 10*time.Second, func() error {
				_, err := sender.Ask(time.Second)
				return err
			})
			if after := s.host.Sh(handles); after != before {
				t.Errorf("the table or its maps were made anew:\n%swere\n%s", after, before)
			}
			if left := s.host.Snapshot().Matching("nft "); len(left) != len(rules) {
				t.Errorf("the ruleset differs:\n%s", rules.Diff(left))
			}
		})
	}
}
