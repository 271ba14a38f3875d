package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// numbered returns a dual-stack network, on 172.n.0.0/24 and fd00:n::/64, with further keys.
func numbered(n int, keys ...string) string {
	ipam := fmt.Sprintf(`"ipam": {"ranges": [[{"subnet": "172.%[1]d.0.0/24"}], [{"subnet": "fd00:%[1]d::/64"}]]}`, n)
	return rig.Conflist(fmt.Sprint("net", n), strings.Join(append(keys, ipam), ", "))
}

func TestAdminChainRegainsFirstPlace(t *testing.T) {
	eachCure(t, func(s *site, cure func()) {
		web := s.attach("web", mynet, rig.Publish(8080, 80))
		for _, f := range []flavour{viaNft, viaLegacy} {
			f.run(s.host, "-P FORWARD DROP")
			cure()
			f.run(s.host, "-A CNI-ADMIN -j DROP", "-N LATECOMER", "-A LATECOMER -j ACCEPT", "-I FORWARD -j LATECOMER")
			s.wantThrough(web, 8080)
			cure()
			s.wantCutOff(web, 8080)
			s.wantForward(f, "GANGWAY-ADMIN", "LATECOMER", "GANGWAY-FORWARD")
			f.run(s.host, "-D CNI-ADMIN -j DROP")
		}
	})
}

// iptables places a rule by number, and kube-proxy or Docker may start during an ADD.
func TestJumpsFindTheirPlaceWhileAnotherProgramWrites(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		meanwhile string
		want      []string
	}{
		"inserts": {"-I FORWARD -p sctp -j ACCEPT", []string{"GANGWAY-ADMIN", "ACCEPT", "LOG", "DROP", "GANGWAY-FORWARD"}},
		"deletes": {"-D FORWARD -p sctp -j LOG", []string{"GANGWAY-ADMIN", "DROP", "GANGWAY-FORWARD"}},
	} {
		for _, f := range []flavour{viaNft, viaLegacy} {
			t.Run(name+" in "+string(f), func(t *testing.T) {
				s := newOpenSite(t)
				f.run(s.host, "-P FORWARD DROP", "-A FORWARD -p sctp -j LOG", "-A FORWARD -p udp -j DROP")
				for _, program := range []string{"iptables", "ip6tables"} {
					real := strings.TrimSpace(s.host.Sh("command -v %s-%s", program, f))
					s.host.WriteFile("/run/racing/"+program, fmt.Sprintf("#!/bin/sh\nexec %s \"$@\"", real))
					s.host.WriteFile(fmt.Sprintf("/run/racing/%s-%s-restore", program, f), fmt.Sprintf(`#!/bin/sh
						lines=$(cat)
						case "$lines" in *"-j GANGWAY-FORWARD"*) mkdir "$0.done" 2>/dev/null && %[1]s %[2]s; esac
						echo "$lines" | %[1]s-restore "$@"`, real, c.meanwhile))
				}
				s.host.Sh("chmod +x /run/racing/*")
				s.attachWithPath("/run/racing:/usr/bin:/bin", "web", mynet, rig.Publish(8080, 80))
				s.wantForward(f, c.want...)
				s.client.Reaches(rig.TCP(s.host.IPv4, 8080), "web")
				s.client.Blocked(rig.UDP(s.host.IPv4, 8080))
			})
		}
	}
}

func TestAdminChainOutlastsTheLossOfAllState(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynetWith(ipamDual, `"iptablesAdminChainName": "NOMAD-ADMIN"`), rig.Publish(8080, 80))
	viaNft.run(s.host, "-A NOMAD-ADMIN -j DROP")
	s.host.Sh("%s /run/gangway", wipeState)
	s.host.MustGangway("repair")
	s.wantCutOff(web, 8080)
	viaNft.run(s.host, "-F NOMAD-ADMIN")
	s.wantThrough(web, 8080)
}

func TestTrafficBetweenNetworksPassesBothAdminChains(t *testing.T) {
	s := newSite(t)
	a := s.attach("a", numbered(24, `"iptablesAdminChainName": "A-ADMIN"`), rig.Publish(8080, 80))
	b := s.attach("b", numbered(25, `"iptablesAdminChainName": "B-ADMIN"`), rig.Publish(9090, 80))
	for _, way := range []struct {
		from, to      *rig.Container
		port          int
		first, second string
	}{{a, b, 9090, "A-ADMIN", "B-ADMIN"}, {b, a, 8080, "B-ADMIN", "A-ADMIN"}} {
		const request = " -m conntrack --ctdir ORIGINAL -j "
		targets := s.host.Port(way.port)
		way.from.ReachesAll(targets, way.to.Name)
		for _, chain := range []string{way.first, way.second} {
			viaNft.run(s.host, "-F A-ADMIN", "-F B-ADMIN", "-A "+chain+request+"DROP")
			way.from.Blocked(targets...)
		}
		// The source's chain has the first say, and its verdict is final.
		viaNft.run(s.host, "-A "+way.first+request+"ACCEPT")
		way.from.ReachesAll(targets, way.to.Name)
		viaNft.run(s.host, "-F A-ADMIN", "-F B-ADMIN")
	}
}

func TestAdminChainNarrowsButCannotWiden(t *testing.T) {
	s := newSite(t)
	friend := s.lan.Client("friend")
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	routeVia(s.client, s.host.Node, web.Addrs()...)

	// A published port does not pass INPUT.
	viaNft.run(s.host, "-A INPUT -p tcp -j DROP", "-A INPUT -p udp -j DROP")
	s.wantPublished(web, 8080)

	// The recipes in docs/firewall.md.
	for i, program := range viaNft.programs() {
		s.host.Sh("%s -A CNI-ADMIN -m conntrack --ctstate DNAT --ctdir ORIGINAL --ctorigdstport 8080 ! -s %s -j DROP", program, friend.Addrs()[i])
	}
	friend.ReachesAll(s.host.Port(8080), "web")
	s.client.Blocked(s.host.Port(8080)...)
	s.wantEgress(web)
	for i, program := range viaNft.programs() {
		s.host.Sh("%s -A CNI-ADMIN -i gw-mynet -d %s -m conntrack --ctstate NEW -j REJECT", program, s.internet.Addrs()[i])
	}
	web.Blocked(s.internet.Port(443)...)
	friend.ReachesAll(s.host.Port(8080), "web")

	viaNft.run(s.host, "-I CNI-ADMIN -j ACCEPT")
	s.wantThrough(web, 8080)
	s.client.Blocked(web.Port(80)...)
}

func TestDropsWrittenOnPurposeHold(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		rules []string
		want  []string
	}{
		"DOCKER-USER": {
			[]string{"-N DOCKER-USER", "-A DOCKER-USER -p udp -j DROP", "-A DOCKER-USER -j RETURN", "-A FORWARD -j DOCKER-USER"},
			[]string{"DOCKER-USER", "GANGWAY-FORWARD"},
		},
		"DOCKER-USER as an allow list": {
			[]string{"-N DOCKER-USER", "-A DOCKER-USER -p tcp -j ACCEPT", "-A DOCKER-USER -j DROP", "-A FORWARD -j DOCKER-USER"},
			[]string{"DOCKER-USER", "GANGWAY-FORWARD"},
		},
		"a NetworkPolicy controller": {
			[]string{"-N POD", "-A POD -p tcp -j MARK --or-mark 0x10000", "-A POD -m mark ! --mark 0x10000/0x10000 -j REJECT",
				"-N NETPOL", "-A NETPOL -i gw-mynet -j POD", "-A NETPOL -o gw-mynet -j POD", "-A FORWARD -j NETPOL"},
			[]string{"NETPOL", "GANGWAY-FORWARD"},
		},
		"ahead of a closing log and reject": {
			[]string{"-A FORWARD -p udp -j DROP", "-A FORWARD -m limit --limit 1/min -j LOG", "-N END", "-A END -j REJECT", "-A FORWARD -j END"},
			[]string{"DROP", "GANGWAY-FORWARD", "LOG", "END"},
		},
	} {
		for _, f := range []flavour{viaNft, viaLegacy} {
			t.Run(name+" in "+string(f), func(t *testing.T) {
				s := newOpenSite(t)
				wantOnlyTCP := func(web *rig.Container) {
					t.Helper()
					s.wantForward(f, append([]string{"GANGWAY-ADMIN"}, c.want...)...)
					for i := range 2 {
						web.Reaches(rig.TCP(s.internet.Addrs()[i], 443), "internet")
						s.client.Reaches(rig.TCP(s.host.Addrs()[i], 8080), "web")
					}
					web.Blocked(rig.UDP(s.internet.IPv4, 443), rig.UDP(s.internet.IPv6, 443))
					s.client.Blocked(rig.UDP(s.host.IPv4, 8080), rig.UDP(s.host.IPv6, 8080))
				}
				f.run(s.host, append([]string{"-P FORWARD DROP"}, c.rules...)...)
				web := s.attach("web", mynet, rig.Publish(8080, 80))
				wantOnlyTCP(web)

				// Rules that are appended behind gangway's jump hold from the next ADD.
				f.run(s.host, "-D FORWARD -j GANGWAY-FORWARD", "-I FORWARD 2 -j GANGWAY-FORWARD")
				s.wantThrough(web, 8080)
				s.attach("next", mynet)
				wantOnlyTCP(web)
			})
		}
	}
}
