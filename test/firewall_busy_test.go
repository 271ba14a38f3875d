package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// addBlocklist has the IPv4 FORWARD jump to a chain of count drops, and then one
// for UDP to the internet.
func (s *site) addBlocklist(count int) {
	s.t.Helper()
	var rules strings.Builder
	for i := range count {
		fmt.Fprintf(&rules, "-A BLOCKLIST -s 198.18.%d.%d -j DROP\n", i/250, i%250)
	}
	s.host.WriteFile("/run/blocklist", fmt.Sprintf("*filter\n:BLOCKLIST - [0:0]\n%s-A BLOCKLIST -p udp -d %s -j DROP\n-A FORWARD -j BLOCKLIST\nCOMMIT\n", &rules, s.internet.IPv4))
	s.host.Sh("iptables-nft-restore --noflush </run/blocklist")
}

func (s *site) wantBlocklistHolds(c *rig.Container) {
	s.t.Helper()
	c.Reaches(rig.TCP(s.internet.IPv4, 443), "internet")
	c.Blocked(rig.UDP(s.internet.IPv4, 443))
}

func TestBusyHostWithALongBlocklist(t *testing.T) {
	s := newSite(t)
	useReference(t, s.host)
	chain := withoutSpoofCheck(oldChain("iptables", 9))
	old := s.attach("old", chain, rig.Publish(7070, 80))
	useNames(t, s.host)

	s.addBlocklist(30000)
	s.host.Sh(`{ echo '*nat'; echo ':SERVICES - [0:0]'; seq -f '-A SERVICES -p tcp --dport %%g -j RETURN' 10000; echo COMMIT; } | iptables-nft-restore --noflush`)
	s.host.KeepCommitting("BLOCKLIST")

	// The list is long enough for gangway's own sets to take many reads.
	conflist := numbered(24, `"ingressCIDRs": `+scatteredCIDRs(4000))
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	web.MustCheck(conflist)
	s.host.MustGangway("repair")
	s.wantBlocklistHolds(web)
	s.wantPublished(web, 8080)

	_, err := s.host.Container("rival").Add(conflist, rig.Publish(7070, 80))
	wantCNIError(t, err, "7070", "reference plugins")
	old.MustDel(chain, rig.Publish(7070, 80))
	s.wantPublished(s.attach("heir", conflist, rig.Publish(7070, 80)), 7070)
}

func TestAddLeavesALongChainUnreadOnlyAheadOfItsAccepts(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet)
	wantPlace := func(want string) {
		t.Helper()
		wantText(t, strings.ReplaceAll(s.host.Run("iptables-nft", "-S", "FORWARD"), "\n-A FORWARD -j ", " "), want)
	}
	s.addBlocklist(300)
	web.Reaches(rig.UDP(s.internet.IPv4, 443), "internet")
	s.attach("after-the-list", mynet)
	s.wantBlocklistHolds(web)

	s.host.Sh("iptables-nft -A FORWARD -p tcp -j DROP")
	s.attach("after-a-drop", mynet)
	web.Blocked(rig.TCP(s.internet.IPv4, 443))
	s.host.Sh("iptables-nft -D FORWARD -p tcp -j DROP")

	// Only repair sees that the chain has become a catch-all.
	s.host.Sh("iptables-nft -A BLOCKLIST -j DROP")
	s.attach("after-a-catch-all", mynet)
	wantPlace("BLOCKLIST GANGWAY-FORWARD")
	s.host.MustGangway("repair")
	s.attach("after-the-repair", mynet)
	wantPlace("GANGWAY-FORWARD BLOCKLIST")

	// ADD sees that it no longer is one.
	s.host.Sh("iptables-nft -D BLOCKLIST -j DROP")
	s.attach("last", mynet)
	s.wantBlocklistHolds(web)
}
