package test

import (
	"bytes"
	"fmt"
	"net/netip"
	"sync"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const lanRanges = `"isGateway": false, "ipam": {"type": "host-local", "ranges": [
		[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.200", "rangeEnd": "192.0.2.220"}],
		[{"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::200", "rangeEnd": "2001:db8:1::220"}]]}`

func TestAddressesOfTheLANsMachinesAreLeftToThem(t *testing.T) {
	t.Parallel()
	for name, conflist := range map[string]string{
		"gangway": mynetWith(onTheLAN, lanRanges),
		"bridge":  chainOf(`{"type": "bridge", "bridge": "br0", ` + lanRanges + `}`),
	} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			s.bridgeTheLAN()
			s.client.Sh(`for n in 200 201 202 210; do ip addr add 192.0.2.$n/24 dev eth0; done
				for n in 200 210; do ip addr add 2001:db8:1::$n/64 dev eth0 nodad; done`)
			wantAddrs(t, s.attach("web", conflist), "192.0.2.203", "2001:db8:1::201")

			canary := s.host.Container("canary")
			for _, addr := range []string{"192.0.2.210", "2001:db8:1::210"} {
				s.wantRefused(canary, conflist, sending(rig.Arg("IP", addr)), addr+" belongs to the machine 02:00:00:00:00:0b")
			}
			canary.MustAdd(conflist, rig.Arg("IP", "192.0.2.211"))
		})
	}
}

func TestIPAMPluginsAddressIsAskedForToo(t *testing.T) {
	s := newNamesSite(t)
	s.bridgeTheLAN()
	static := func(addr netip.Addr) string {
		return mynetWith(onTheLAN, fmt.Sprintf(`"isGateway": false, "ipam": {"type": "static", "addresses": [{"address": "%s/24"}]}`, addr))
	}
	web := s.host.Container("web")
	_, err := web.Add(static(s.client.IPv4))
	wantCNIError(t, err, "belongs to the machine")
	web.MustAdd(static(netip.MustParseAddr("192.0.2.200")))
}

// The other machine asks for the address whenever it hears the host do so.
func TestOfTwoMachinesThatAskAtOnceTheHigherMACWins(t *testing.T) {
	t.Parallel()
	for first, want := range map[byte]string{0x00: "192.0.2.200", 0xfe: "192.0.2.201"} {
		t.Run(want, func(t *testing.T) {
			s := newSite(t)
			s.bridgeTheLAN()
			const sourceAt, senderAt = 6, 22
			rival, mac := newTap(t, s.client, "eth0"), []byte{first, 0, 0, 0, 0, 1}
			go func() {
				for frame := make([]byte, 42); ; {
					if _, err := rival.socket.Read(frame); err != nil {
						return
					}
					if bytes.HasSuffix(frame, []byte{10: 192, 0, 2, 200}) {
						copy(frame[sourceAt:], mac)
						copy(frame[senderAt:], mac)
						_, _ = rival.socket.Write(frame)
					}
				}
			}()
			wantAddrs(t, s.attach("web", mynetWith(onTheLAN, lanRanges)), want, "2001:db8:1::200")
		})
	}
}

func TestTwoHostsShareARangeOfTheLAN(t *testing.T) {
	s := newSite(t)
	second := &site{t: t, lan: s.lan, host: s.lan.Host("second"), internet: s.internet}
	conflist, given := mynetWith(onTheLAN, lanRanges), map[netip.Addr]bool{}
	for _, each := range []*site{s, second} {
		each.bridgeTheLAN()
		containers := []*rig.Container{each.host.Container("a"), each.host.Container("b"), each.host.Container("c")}
		var adding sync.WaitGroup
		for _, c := range containers {
			adding.Go(func() {
				if _, err := c.Add(conflist); err != nil {
					t.Error(err)
				}
			})
		}
		adding.Wait()
		for _, c := range containers {
			given[c.IPv4], given[c.IPv6] = true, true
		}
	}
	if len(given) != 12 {
		t.Errorf("six containers have the addresses %v", given)
	}
}
