package names

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// asker is the socket of a container that is never answered.
type asker struct {
	dns.ResponseWriter
	addr string
}

func (a asker) RemoteAddr() net.Addr {
	return net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(a.addr), 4000))
}

func TestAFloodQueuesOnlySoManyLookupsInABusyAgent(t *testing.T) {
	reader, err := ruleset.Open()
	if err != nil {
		t.Fatal(err)
	}
	s := &Server{tables: nat.New(reader), underWay: quota{most: mostLookups}}
	s.mu.Lock() // so that the agent gets nothing done
	ended := make(chan string, 2*mostLookups)
	ask := func(from string) {
		s.serve(asker{addr: from}, new(dns.Msg).SetQuestion("example.test.", dns.TypeA), nil)
		ended <- from
	}
	const greedy, quiet = "192.0.2.2", "192.0.2.3"
	for range 2 * mostLookups {
		go ask(greedy)
	}
	for i := range mostLookups {
		select {
		case <-ended:
		case <-time.After(20 * time.Second):
			t.Fatalf("%d lookups of one container wait", 2*mostLookups-i)
		}
	}
	if !s.underWay.take(netip.MustParseAddr(quiet)) {
		t.Error("another container has no room")
	}
	s.mu.Unlock()
	for range mostLookups {
		<-ended
	}
	if reader.Close(); !s.underWay.take(netip.MustParseAddr(greedy)) {
		t.Error("the container has no room after its flood")
	}
}
