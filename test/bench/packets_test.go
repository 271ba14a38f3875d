//go:build bench

package bench

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const burst = 300 * time.Millisecond

// A path leads from a client to one container.
type path struct {
	client *rig.Node
	to     *net.TCPAddr
}

// newPath leads from the LAN to the last of a container's ports.
func newPath(t *testing.T, p peer, ports int) path {
	s := newStation(t, p)
	b := s.box(ports, "tcp")
	s.timed("ADD", b)
	s.discard(b)
	return path{s.client, net.TCPAddrFromAddrPort(netip.AddrPortFrom(s.host.IPv4, uint16(b.ports[ports-1].HostPort)))}
}

// discard has b read and drop what is sent to its port 80.
func (s *station) discard(b *box) {
	var listener net.Listener
	b.MustDo(func() (err error) { listener, err = net.Listen("tcp4", ":80"); return err })
	s.t.Cleanup(func() { listener.Close() })
	go func() {
		buffer := make([]byte, 1<<20)
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			// Hiding the types keeps CopyBuffer to this buffer.
			_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{conn}, buffer)
			conn.Close()
		}
	}()
	// A closed connection must leave conntrack at once, or its port comes round first.
	s.host.SetSysctl("netfilter/nf_conntrack_tcp_timeout_close", "0")
}

// rate repeats step from the client for a burst, and returns its yield a second.
func (p path) rate(step func() (int, error)) float64 {
	var total int
	var took time.Duration
	p.client.MustDo(func() error {
		for began := time.Now(); took < burst; took = time.Since(began) {
			n, err := step()
			if err != nil {
				return err
			}
			total += n
		}
		return nil
	})
	return float64(total) / took.Seconds()
}

func (p path) connections() float64 {
	return p.rate(func() (int, error) {
		conn, err := net.DialTCP("tcp4", nil, p.to)
		if err != nil {
			return 0, err
		}
		_ = conn.SetLinger(0)
		return 1, conn.Close()
	})
}

func (p path) bytes() float64 {
	var conn net.Conn
	p.client.MustDo(func() (err error) { conn, err = net.DialTCP("tcp4", nil, p.to); return err })
	defer conn.Close()
	block := make([]byte, 1<<20)
	return p.rate(func() (int, error) { return conn.Write(block) })
}

func TestConnectionRate(t *testing.T) {
	one, many := newPath(t, ours, 1), newPath(t, ours, 5000)
	var throughOne, throughMany samples
	for range *rounds/2 + 1 {
		throughOne, throughMany = append(throughOne, one.connections()), append(throughMany, many.connections())
	}
	other("New connections through the last of 5,000 ports", "%.0f a second", throughMany.median()).
		atLeast(0.9, throughMany.median()/throughOne.median(), "one port")
}

func TestThroughput(t *testing.T) {
	paths := []path{newPath(t, ours, 1), newPath(t, peers[1], 1), newPath(t, peers[2], 1)}
	rates := make([]samples, len(paths))
	// The gaps are small, so there are more rounds, and each starts with another peer.
	for round := range 3 * *rounds {
		for turn := range paths {
			i := (round + turn) % len(paths)
			rates[i] = append(rates[i], paths[i].bytes()*8/1e9)
		}
	}
	faster := 1
	if rates[2].median() > rates[1].median() {
		faster = 2
	}
	got, theirs := rates[0].median(), rates[faster].median()
	report("TCP through a published port", fmt.Sprintf("%.1f Gbit/s", got), fmt.Sprintf("%.1f Gbit/s %.3s", theirs, peers[faster].backend)).
		atLeast(1, got/theirs, "the reference")
}
