//go:build kernels

package kernels

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

// association is an SCTP association of which the test holds both ends.
type association struct {
	name            string
	speaker, hearer net.Conn
}

// sctpSocket returns a socket of n's in the family of to, and to as the kernel takes it.
func sctpSocket(n *rig.Node, to netip.AddrPort) (fd int, address unix.Sockaddr) {
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	n.MustDo(func() (err error) {
		fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	})
	return fd, address
}

func associate(t *testing.T, client, server *rig.Node, port uint16) (all []association) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	conn := func(fd int) net.Conn {
		file := os.NewFile(uintptr(fd), "sctp")
		defer file.Close()
		c, err := net.FileConn(file)
		must(err)
		t.Cleanup(func() { c.Close() })
		return c
	}
	for _, addr := range server.Addrs() {
		to := netip.AddrPortFrom(addr, port)
		listener, address := sctpSocket(server, to)
		must(errors.Join(unix.Bind(listener, address), unix.Listen(listener, 2)))
		for _, speaker := range []string{"client", "server"} {
			near, _ := sctpSocket(client, to)
			must(unix.Connect(near, address))
			far, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
			must(err)
			a := association{fmt.Sprintf("%v, where the %s speaks", to, speaker), conn(near), conn(far)}
			must(errors.Join(send(a.speaker, a.hearer, 5*time.Second), send(a.hearer, a.speaker, 5*time.Second)))
			if speaker == "server" {
				a.speaker, a.hearer = a.hearer, a.speaker
			}
			all = append(all, a)
		}
		must(unix.Close(listener))
	}
	return all
}

func send(from, to net.Conn, timeout time.Duration) error {
	_, err := from.Write([]byte{0})
	if err = errors.Join(err, to.SetReadDeadline(time.Now().Add(timeout))); err == nil {
		_, err = to.Read(make([]byte, 1))
	}
	return err
}

// It loads br_netfilter, so it runs after TestPolicy, in the same boot.
func TestPolicyEndsSCTP(t *testing.T) {
	const only81 = `{"policies": [{"name": "db", "select": {"job": "db", "namespace": "shop"}, "ingress": [{"ports": ["81/sctp"]}]}]}`
	for name, c := range map[string]struct{ before, meanwhile string }{
		"a narrower policy": {`{"policies": [{"name": "all", "select": {}, "ingress": [{}]}]}`, "true"},
		"a flush's gap":     {only81, "nft flush ruleset"},
	} {
		t.Run(name, func(t *testing.T) {
			host := rig.NewHost(t, "host")
			host.Run("/modprobe", "-a", "br_netfilter", "sctp")
			host.WritePolicy("jobs.json", c.before)
			db, web := attach(host, "db", mynet, rig.Job("shop", "db")), attach(host, "web", mynet, rig.Job("shop", "web"))
			for _, n := range []*rig.Node{db.Node, web.Node} {
				n.SetSysctl("sctp/hb_interval", "200")
			}
			host.Sh("%s", c.meanwhile)
			allowed, forbidden := associate(t, web.Node, db.Node, 81), associate(t, web.Node, db.Node, 82)
			host.WritePolicy("jobs.json", only81)
			host.MustGangway("repair")
			// Heartbeats pass during the first round, and may bring an association back reversed.
			for round := range 2 {
				var probes sync.WaitGroup
				for _, a := range allowed {
					probes.Go(func() {
						if err := errors.Join(send(a.speaker, a.hearer, 5*time.Second), send(a.hearer, a.speaker, 5*time.Second)); err != nil {
							t.Errorf("round %d: %s was cut: %v", round, a.name, err)
						}
					})
				}
				for _, a := range forbidden {
					probes.Go(func() {
						if err := send(a.speaker, a.hearer, 3*time.Second); err == nil {
							t.Errorf("round %d: %s goes on", round, a.name)
						}
					})
				}
				probes.Wait()
			}
		})
	}
}
