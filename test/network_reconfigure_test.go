package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestSubnetChangesUnderRunningContainers(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ ipam, want4, want6 string }{
		"moved":       {`"ipam": {"ranges": [[{"subnet": "172.24.0.0/24"}], [{"subnet": "fd00:24::/64"}]]}`, "172.24.0.2", "fd00:24::2"},
		"widened":     {`"ipam": {"ranges": [[{"subnet": "172.22.0.0/16", "rangeStart": "172.22.1.2"}], [{"subnet": "fd00:22::/48", "rangeStart": "fd00:22:0:1::2"}]]}`, "172.22.1.2", "fd00:22:0:1::2"},
		"narrowed":    {`"ipam": {"ranges": [[{"subnet": "172.22.0.0/25"}], [{"subnet": "fd00:22::/80"}]]}`, "172.22.0.4", "fd00:22::4"},
		"new gateway": {`"ipam": {"ranges": [[{"subnet": "172.22.0.0/24", "gateway": "172.22.0.254"}], [{"subnet": "fd00:22::/64", "gateway": "fd00:22::fe"}]]}`, "172.22.0.4", "fd00:22::4"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			changed := mynetWith(tc.ipam)
			first, last := s.attach("first", mynet), s.attach("last", mynet, rig.Publish(8080, 80))
			fresh := s.attach("fresh", changed, rig.Publish(9090, 80))
			wantAddrs(t, fresh, tc.want4, tc.want6)

			first.MustDel(changed)
			for _, damage := range []string{"true", "nft flush ruleset; ip addr flush dev gw-mynet scope global"} {
				s.host.Sh("%s", damage)
				if s.host.DropForward(); damage != "true" {
					s.host.MustGangway("repair")
				}
				s.wantWorking(last, 8080)
				s.wantWorking(fresh, 9090)
				for _, pair := range [][2]*rig.Container{{last, fresh}, {fresh, last}} {
					for _, target := range pair[1].Port(80) {
						wantSeenAs(t, pair[0].Reaches(target, pair[1].Name), pair[0].Node)
					}
				}
			}

			last.MustDel(changed)
			s.wantWorking(fresh, 9090)
			fresh.MustDel(changed)
			got := s.host.Snapshot()
			s.host = s.lan.Host("pristine")
			s.host.DropForward()
			wantSameFacts(t, s.idleWith(changed), got)
		})
	}
}

func TestOldGatewayIsNotGivenOutWhileInUse(t *testing.T) {
	s := newSite(t)
	old := s.attach("old", mynetOfSize(1), rig.Publish(8080, 80))
	changed := mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "gateway": "172.22.0.4", "rangeEnd": "172.22.0.4"}`)
	wantAddrs(t, s.attach("fresh", changed), "172.22.0.3")
	late := s.reborn("late", "late")
	s.wantRefused(late, changed, nil, "is full")
	s.wantRefused(late, changed, sending(rig.Capability("ips", []string{"172.22.0.1"})), "172.22.0.1", "gateway")
	// Nor may the bridge take a container's address.
	s.wantRefused(late, mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "gateway": "172.22.0.2"}`), nil, "172.22.0.2", "container old")
	s.wantWorking(old, 8080)

	old.MustDel(changed)
	late.MustAdd(changed, rig.Capability("ips", []string{"172.22.0.1"}))
	s.wantEgress(late)
}

func TestChangedSettingsTakeEffectAtTheNextAdd(t *testing.T) {
	s := newSite(t)
	web, db := s.attach("web", mynet, rig.Publish(8080, 80)), s.attach("db", mynet)
	web.ReachesAll(db.Port(80), "db")
	s.wantEgress(web)

	s.host.Sh("iptables -N STRICT; iptables -A STRICT -p udp -j DROP")
	strict := mynetWith(ipamDual, `"portIsolation": true, "ipMasq": false, "mtu": 1400, "iptablesAdminChainName": "STRICT"`)
	wantText(t, s.attach("next", strict).Snapshot().String(), "mtu 1400")
	web.Blocked(append(db.Port(80), s.internet.Port(443)...)...)
	s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
	s.client.Blocked(rig.UDP(s.host.IPv4, 8080))

	s.attach("last", mynet)
	web.ReachesAll(db.Port(80), "db")
	s.wantWorking(web, 8080)
}

func TestRenamedNetworkTakesOverItsSubnet(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		keys    string
		lostDel bool
	}{
		"own bridge":            {ipamDual, false},
		"own bridge, lost DEL":  {ipamDual, true},
		"same bridge":           {ipamDual + `, "bridge": "cni0"`, false},
		"same bridge, lost DEL": {ipamDual + `, "bridge": "cni0"`, true},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			before := mynetWith(tc.keys)
			after := strings.Replace(before, "mynet", "renamed", 1)
			old, next := s.attach("old", before, rig.Publish(8080, 80)), s.reborn("next", "next")
			s.wantRefused(next, after, nil, "172.22.0.0/24 belongs to network mynet", "container old")
			s.wantWorking(old, 8080)

			if tc.lostDel {
				s.lose(old)
			} else {
				old.MustDel(after)
			}
			next.MustAdd(after, rig.Publish(9090, 80))
			s.wantWorking(next, 9090)
			s.client.Blocked(s.host.Port(8080)...)
			old.MustDel(after)
			wantNoText(t, s.host.Snapshot().String(), "mynet")
			s.wantWorking(next, 9090)
		})
	}
}

const (
	ipamMoved  = `"ipam": {"subnet": "172.22.0.0/24", "dataDir": "/var/lib/cni/moved"}`
	ipamStatic = `"ipam": {"type": "static", "addresses": [{"address": "172.22.0.2/24", "gateway": "172.22.0.1"}]}`
)

func TestAnotherSourceOfAddressesGivesNoneTwice(t *testing.T) {
	s := newSite(t)
	var all []*rig.Container
	for i, ipam := range []string{ipamStatic, ipamV4, ipamMoved, ipamMoved, ipamV4, ipamV4, ipamMoved} {
		c := s.attach(fmt.Sprint("c", i), mynetWith(ipam))
		wantAddrs(t, c, fmt.Sprint("172.22.0.", 2+i))
		all = append(all, c)
	}
	late := s.host.Container("late")
	s.wantRefused(late, mynetWith(ipamStatic), nil, "172.22.0.2", "container c0")
	s.wantRefused(late, mynetWith(ipamMoved), sending(rig.Arg("IP", "172.22.0.3")), "172.22.0.3", "container c1")
	for _, c := range all {
		s.host.ReachesAll(c.Port(80), c.Name)
	}
}

func TestDeadContainersPortDoesNotFollowItsDelegatedAddress(t *testing.T) {
	s := newSite(t)
	conflist := mynetWith(ipamStatic)
	old := s.attach("old", conflist, rig.Publish(8080, 80))
	s.wantPublished(old, 8080)
	old.Run("ip", "link", "del", "eth0")

	s.wantPublished(s.attach("next", conflist, rig.Publish(9090, 80)), 9090)
	s.client.Blocked(rig.Targets(8080, s.host.IPv4)...)
}

func TestPoolKnowsOfAnotherNetworksAddressOnItsBridge(t *testing.T) {
	t.Parallel()
	pool := mynetWith(ipamV4, `"bridge": "br0"`)
	pinned := rig.Conflist("pinned", `"bridge": "br0", `+strings.Replace(ipamStatic, "0.2/", "0.3/", 1))
	fixed := sending(rig.Arg("IP", "172.22.0.3"))
	for name, then := range map[string]func(s *site, holder *rig.Container){
		"asked for": func(s *site, _ *rig.Container) {
			s.wantRefused(s.host.Container("late"), pool, fixed, "172.22.0.3", "container holder")
		},
		"next in turn": func(s *site, _ *rig.Container) {
			wantAddrs(s.t, s.attach("late", pool), "172.22.0.4")
		},
		"dead holder": func(s *site, holder *rig.Container) {
			s.lose(holder)
			s.wantPublished(s.attach("late", pool, append(fixed, rig.Publish(9090, 80))...), 9090)
			s.client.Blocked(rig.Targets(8080, s.host.IPv4)...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.attach("first", pool)
			holder := s.attach("holder", pinned, rig.Publish(8080, 80))
			s.wantPublished(holder, 8080)
			then(s, holder)
		})
	}
}

func TestNetworkSetUpAgainGivesNoAddressTwice(t *testing.T) {
	s := newSite(t)
	pool := mynetWith(ipamV4)
	s.attach("first", pool)
	s.attach("outside", mynetWith(`"ipam": {"subnet": "172.24.0.0/24", "dataDir": "/var/lib/cni/moved"}`))
	s.attach("holder", mynetWith(strings.Replace(ipamStatic, "0.2/", "0.3/", 1)))
	s.host.WriteFile("/run/mynet.conflist", pool)
	s.host.MustGangway("repair", "--conflist", "/run/mynet.conflist")
	wantAddrs(t, s.attach("late", pool), "172.22.0.4")
}
