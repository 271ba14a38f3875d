package names

import (
	"context"
	"net/netip"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/time/rate"
)

func TestAStoppingAgentLeavesANewNameToItsNextRun(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	stop()
	s := &Server{services: &services{ctx: ctx, entries: map[service]*entry{}, limits: map[netip.Addr]*rate.Limiter{}}}
	s.SetDirectory(NewDirectory(nil, nil))
	if reply, _ := s.resolve(query{Msg: new(dns.Msg).SetQuestion("db.team-a."+zone, dns.TypeA)}); reply != nil {
		t.Errorf("the lookup fails with:\n%v", reply)
	}
}
