package test

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	hostLocalDual = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]],
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}`
	bridgeEntry    = `{"type": "bridge", "isGateway": true, "ipMasq": true, ` + hostLocalDual + `}`
	ptpEntry       = `{"type": "ptp", "ipMasq": true, ` + hostLocalDual + `}`
	firewallEntry  = `{"type": "firewall"}`
	portmapEntry   = `{"type": "portmap", "capabilities": {"portMappings": true}}`
	bandwidthEntry = `{"type": "bandwidth", "ingressRate": 80000000, "ingressBurst": 8000000, "egressRate": 80000000, "egressBurst": 8000000}`
)

func chainOf(entries ...string) string { return rig.Chain("1.1.0", "mynet", entries...) }

var namesChain = chainOf(bridgeEntry, firewallEntry, portmapEntry)

func newNamesSite(t *testing.T, names ...string) *site {
	s := newSite(t)
	s.host.SetSysctl("ipv6/conf/default/accept_dad", "0") // or the reference's links are slow to start
	useNames(t, s.host, names...)
	return s
}

func TestEachNamePrintsTheReferenceRelease(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	useNames(t, host)
	firstVersion := regexp.MustCompile(`v?\d+\.\d+\S*`)
	for _, name := range referenceNames {
		out := host.Run(filepath.Join(host.CNIPath[0], name))
		if got := firstVersion.FindString(out); !regexp.MustCompile(`^v1\.10\.0\+gangway\.\d`).MatchString(got) {
			t.Errorf("%s: the first version is %q in %s", name, got, out)
		}
	}
}

func TestNamesBesideTheReference(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		conflist string
		names    []string
		// closed says that the reference's portmap leaves its ports behind FORWARD DROP.
		closed bool
	}{
		"all five":                {conflist: chainOf(`{"type": "loopback"}`, bridgeEntry, firewallEntry, portmapEntry)},
		"portmap before firewall": {conflist: chainOf(bridgeEntry, portmapEntry, firewallEntry)},
		"before bandwidth":        {conflist: chainOf(bridgeEntry, bandwidthEntry, firewallEntry, portmapEntry)},
		"all under ptp":           {conflist: chainOf(ptpEntry, firewallEntry, portmapEntry)},
		"portmap after ptp":       {conflist: chainOf(ptpEntry, portmapEntry, firewallEntry), names: []string{"portmap"}},
		"host-local under ptp":    {conflist: chainOf(ptpEntry, firewallEntry, portmapEntry), names: []string{"host-local"}, closed: true},
		"only host-local":         {conflist: namesChain, names: []string{"host-local"}, closed: true},
		"only bridge":             {conflist: namesChain, names: []string{"bridge"}, closed: true},
		"only firewall":           {conflist: namesChain, names: []string{"firewall"}},
		"only portmap":            {conflist: namesChain, names: []string{"portmap"}},
		"portmap's backend":       {conflist: strings.Replace(namesChain, `"portmap",`, `"portmap", "backend": "nftables",`, 1)},
	} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t, tc.names...)
			for _, name := range []string{"web-1", "web-2"} {
				web := s.attach(name, tc.conflist, rig.Publish(8080, 80))
				s.wantEgress(web)
				s.wantServed(web, 8080)
				if !tc.closed {
					s.wantPublished(web, 8080)
				}
				s.client.Sh("ip route replace 172.22.0.0/24 via %s", s.host.IPv4)
				s.client.Blocked(rig.Targets(80, web.IPv4)...)
				web.MustCheck(tc.conflist, rig.Publish(8080, 80))
				if strings.Contains(tc.conflist, "bandwidth") {
					wantText(t, s.host.Run("tc", "qdisc"), "tbf")
				}
				for range 2 {
					web.MustDel(tc.conflist, rig.Publish(8080, 80))
				}
				s.wantNoTraces(web)
			}
		})
	}
}

func TestNamesReclaimOnlyTheirOwnLinks(t *testing.T) {
	t.Parallel()
	t.Run("bridge", func(t *testing.T) {
		s := newNamesSite(t)
		conflist := oldChain("iptables", 2)
		s.attach("lost", conflist, rig.Publish(8080, 80)).Destroy()
		s.wantPublished(s.attach("heir", conflist, rig.Publish(8080, 80)), 8080)
	})
	t.Run("ptp", func(t *testing.T) {
		s := newNamesSite(t)
		conflist := chainOf(ptpEntry, portmapEntry)
		lost := s.attach("lost", conflist, rig.Publish(8080, 80))
		lost.Destroy()
		s.host.MustGangway("gc")
		wantText(t, s.host.ReadFile(mynetLeases+lost.IPv4.String()), "lost")
		heir := s.host.Container("heir")
		heir.Serve(80)
		_, err := heir.Add(conflist, rig.Publish(8080, 80))
		wantCNIError(t, err, "gangway detach lost")
		heir.MustDel(conflist)

		s.host.MustGangway("detach", "lost")
		heir.MustAdd(conflist, rig.Publish(8080, 80))
		s.wantPublished(heir, 8080)
	})
}

func TestNamesMendOnCHECK(t *testing.T) {
	s := newNamesSite(t)
	web := s.attach("web", namesChain, rig.Publish(8080, 80))
	s.host.Sh("nft flush ruleset; ip link del cni0")
	s.host.DropForward()
	s.client.Blocked(s.host.Port(8080)...)
	web.MustCheck(namesChain)
	s.wantPublished(web, 8080)
	s.wantEgress(web)
}

func TestNamesDELByID(t *testing.T) {
	s := newNamesSite(t)
	web := s.attach("web", namesChain, rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	if _, err := s.host.Invoke(rig.Call{Plugin: "bridge", Command: "DEL", ContainerID: "web", IfName: "eth0", Stdin: "{}"}); err != nil {
		t.Fatal(err)
	}
	s.wantNoTraces(web)
}

func TestNamesPublishOverAHostListener(t *testing.T) {
	s := newNamesSite(t)
	s.host.Serve(8080)
	s.client.ReachesAll(s.host.Port(8080), "host")
	s.wantPublished(s.attach("web", namesChain, rig.Publish(8080, 80)), 8080)
}

func TestNamesAcceptAtTheHeadOfFORWARD(t *testing.T) {
	s := newNamesSite(t)
	s.host.Sh(beARouter)
	s.host.Sh("for t in iptables ip6tables; do $t -A FORWARD -p tcp -j REJECT; $t -A FORWARD -p udp -j DROP; done")
	web := s.attach("web", namesChain)
	s.wantEgress(web)
	s.host.Sh("iptables -A CNI-ADMIN -s %s -j DROP", web.IPv4)
	web.Blocked(rig.Targets(443, s.internet.IPv4)...)

	t.Log("the admin chain also sees what is forwarded for others")
	s.client.Sh("ip route add %s via %s", s.internet.IPv4, s.host.IPv4)
	s.host.SetSysctl("ipv4/conf/all/send_redirects", "0")
	s.host.SetSysctl("ipv4/conf/"+rig.Uplink+"/send_redirects", "0")
	s.client.Blocked(rig.Targets(443, s.internet.IPv4)...)
	s.host.Sh("iptables -A CNI-ADMIN -s %s -j ACCEPT", s.client.IPv4)
	s.client.ReachesAll(rig.Targets(443, s.internet.IPv4), "internet")
}

func TestNamesGuardTheHostsLoopback(t *testing.T) {
	t.Parallel()
	for name, guarded := range map[string]bool{"reference": false, "names": true} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			if !guarded {
				useReference(t, s.host)
			}
			secret := rig.UDP(netip.MustParseAddr("127.0.0.9"), 53)
			s.host.ServeOn(secret)
			web := s.attach("web", namesChain, rig.Publish(8080, 80))
			s.wantServed(web, 8080)
			web.SetSysctl("ipv4/conf/eth0/route_localnet", "1")
			web.Sh("ip link set lo down; ip addr flush dev lo; ip route add 127.0.0.9 via 172.22.0.1")
			if guarded {
				web.Blocked(secret)
			} else {
				web.Reaches(secret, "host")
			}
		})
	}
}

func TestChainedNamesNeedAnEarlierPlugin(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	useNames(t, host)
	web := host.Container("web")
	for _, entry := range []string{firewallEntry, portmapEntry} {
		_, err := web.Add(chainOf(entry), rig.Publish(8080, 80))
		wantCNIError(t, err, "prevResult")
	}
}

// The reference's shared chains stay after its last container, and a host may
// have a legacy nat table for reasons of its own.
func TestNamesStartNoProcessOnceTheReferenceHasGone(t *testing.T) {
	s := newNamesSite(t)
	useReference(t, s.host)
	// A bridge of another name may be shared with VMs, so each ADD there has rules to write.
	onCNI0 := func(backend string) string { return strings.Replace(oldChain(backend, 9), "old0", "cni0", 1) }
	for _, backend := range []string{"iptables", "nftables"} {
		s.attach(backend, onCNI0(backend), rig.Publish(8080, 80)).MustDel(onCNI0(backend), rig.Publish(8080, 80))
	}
	s.host.Sh("iptables-legacy -t nat -N CNI-HOSTPORT-DNAT; ip6tables-legacy -t nat -N CNI-HOSTPORT-DNAT")

	// Each name becomes a script that traces it.
	real := t.TempDir()
	useNames(t, s.host)
	s.host.Sh(`cd %s; for name in *; do mv $name %s
		printf '#!/bin/sh\nexec strace -f -qq --signal=none --trace=execve -A -o /run/trace %[2]s/%%s\n' $name >$name; chmod +x $name; done`, s.host.CNIPath[0], real)
	others := func() rig.Snapshot {
		defer s.host.Sh("rm /run/trace")
		return rig.Snapshot(strings.Split(s.host.ReadFile("/run/trace"), "\n")).Matching("execve(").Without(real)
	}
	conflist := onCNI0("iptables")
	s.attach("first", conflist, rig.Publish(8080, 80))
	wantText(t, others().String(), "iptables")

	web := s.attach("web", conflist, rig.Publish(8081, 80))
	web.MustDel(conflist, rig.Publish(8081, 80))
	if run := others(); len(run) > 0 {
		t.Errorf("want gangway alone, got:\n%s", run)
	}
}

func TestHostLocalForALaterPlugin(t *testing.T) {
	t.Parallel()
	const second = `{"cniVersion": "1.0.0", "name": "egress", "ipam": {"type": "host-local", "subnet": "169.254.172.0/24"}}`
	for name, conflist := range map[string]string{"bridge": namesChain, "ptp": chainOf(ptpEntry, firewallEntry)} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			web := s.attach("web", conflist)
			before := s.host.Snapshot()
			call := func(command string) {
				t.Helper()
				if _, err := s.host.Invoke(rig.Call{Plugin: "host-local", Command: command, ContainerID: "web", NetNS: web.NetNS, IfName: "eth0", Stdin: second}); err != nil {
					t.Fatal(err)
				}
			}
			call("ADD")
			call("CHECK")
			for _, lease := range []string{mynetLeases + "172.22.0.2", "/var/lib/cni/networks/egress/169.254.172.2"} {
				wantText(t, s.host.ReadFile(lease), "web")
			}
			call("DEL")
			s.host.Unchanged(before)
			s.wantEgress(web)
		})
	}
}

func TestHostLocalBehindAnotherIPAMPlugin(t *testing.T) {
	s := newNamesSite(t)
	wrapper := filepath.Join(s.host.CNIPath[0], "wrapper")
	s.host.WriteFile(wrapper, "#!/bin/sh\nexec \"${0%/*}/host-local\"\n")
	s.host.Run("chmod", "+x", wrapper)
	conflist := strings.Replace(namesChain, "host-local", "wrapper", 1)
	web := s.attach("web", conflist, rig.Publish(8080, 80))
	s.wantPublished(web, 8080)
	s.host.MustGangway("repair")
	web.MustCheck(conflist)
	web.MustDel(conflist)
	s.wantNoTraces(web)

	lost := s.attach("lost", conflist, rig.Publish(8080, 80))
	lost.Destroy()
	s.host.MustGangway("detach", lost.ID)
	s.wantNoTraces(lost)
}

func TestHostLocalDELByID(t *testing.T) {
	s := newNamesSite(t)
	conflist := chainOf(`{"type": "ptp", ` + hostLocalDual + `}`)
	web := s.attach("web", conflist)
	web.MustDel(strings.Replace(conflist, "mynet", "renamed", 1))
	s.wantNoTraces(web)
}

// Calico and others give each pod one address, routed by a link of its own.
func TestPortmapAfterARoutedPlugin(t *testing.T) {
	s := newNamesSite(t)
	s.host.SetSysctl("ipv4/ip_forward", "1")
	var pods []*rig.Container
	call := func(command string, i int) {
		t.Helper()
		entry := fmt.Sprintf(`{"type": "portmap", "capabilities": {"portMappings": true}, "prevResult": {"ips": [{"address": "%s/32"}]}}`, pods[i].IPv4)
		if _, err := s.host.Invoke(pods[i].Call(command, chainOf(entry), rig.Publish(8080+i, 80))); err != nil {
			t.Fatal(err)
		}
	}
	for i := range 2 {
		pod := s.host.Container(fmt.Sprint("pod", i))
		pod.Serve(80)
		pod.IPv4, pods = netip.AddrFrom4([4]byte{172, 22, 0, byte(2 + i)}), append(pods, pod)
		s.host.Sh(`ip link add to-%[1]s up type veth peer name eth0 netns %[1]s; ip addr add 169.254.1.1/32 dev to-%[1]s; ip route add %[2]s dev to-%[1]s`, pod.Name, pod.IPv4)
		pod.Sh("ip link set eth0 up; ip addr add %s/32 dev eth0; ip route add default via 169.254.1.1 dev eth0 onlink", pod.IPv4)
		call("ADD", i)
	}
	for i, pod := range pods {
		s.wantPublished(pod, 8080+i)
		s.host.ReachesAll(rig.Targets(8080+i, s.host.IPv4, rig.Localhost4), pod.Name)
		for _, from := range pods {
			from.ReachesAll(rig.Targets(8080+i, s.host.IPv4), pod.Name)
		}
		call("CHECK", i)
		call("DEL", i)
		s.client.Blocked(rig.Targets(8080+i, s.host.IPv4)...)
	}
}
