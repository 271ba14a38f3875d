//go:build bench

package bench

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/test/rig"
)

// TestNames counts the requests that a stand-in for Nomad gets, since only requests cost the servers.
func TestNames(t *testing.T) {
	const services = 20
	lan := rig.NewLAN(t)
	nomad := lan.Host("server").StartNomadStandIn()
	client := nomad.Client(lan.Host("client"))
	client.RunAgent()
	web, db := client.Allocation("web", "team-a", "web"), client.Allocation("db", "team-a", "db")
	// Like a C library, each lookup opens a socket of its own.
	lookUp := func(name string) (time.Duration, error) {
		conn, err := web.DialDNS("udp", netip.MustParseAddrPort("169.254.46.53:53"), time.Second)
		if err != nil {
			return 0, err
		}
		defer conn.Close()
		time.Sleep(time.Millisecond) // a job may send only 2,000 a second
		start := time.Now()
		m, err := rig.Exchange(conn, name+".team-a.service.nomad", dns.TypeA, 10*time.Second)
		if err == nil && len(m.Answer) != 1 {
			err = fmt.Errorf("%s has the answer %v", name, m)
		}
		return time.Since(start), err
	}
	register := func(name string) {
		nomad.Register("team-a", name, api.ServiceRegistration{AllocID: db.ID, Address: db.IPv4.String()})
	}
	register("first")
	rig.Eventually(t, time.Minute, func() error { _, err := lookUp("first"); return err })

	var times samples
	// requests is for so many lookups of each of some services that nobody has asked for.
	requests := func(each int) int {
		time.Sleep(time.Second)
		before := nomad.ServiceRequests()
		for i := range services {
			name := fmt.Sprintf("s%d-%d", each, i)
			register(name)
			for n := range each {
				took, err := lookUp(name)
				if err != nil {
					t.Fatal(err)
				}
				if n > 0 {
					times = append(times, ms(took))
				}
			}
		}
		time.Sleep(time.Second)
		return nomad.ServiceRequests() - before
	}
	few, many := requests(*rounds+1), requests(10*(*rounds+1))
	other("Lookup of a cached name, ms", "%.2f (%.2f)", times.median(), times.quantile(0.99)).under(1, times.median(), "ms")
	other(fmt.Sprintf("Requests to Nomad for %d lookups of %d services", 10*(*rounds+1)*services, services), "%d", many).
		atMost(1, float64(many)/float64(few), "a tenth of the lookups")

	// The first change comes while a query blocks, and each later one in the pause after it.
	var slowest float64
	for i := range 10 {
		start := time.Now()
		if i%2 == 0 {
			nomad.Register("team-a", "first")
		} else {
			register("first")
		}
		for _, err := lookUp("first"); (err == nil) == (i%2 == 0); _, err = lookUp("first") {
			if time.Since(start) > time.Minute {
				t.Fatal("the name does not follow its service")
			}
		}
		slowest = max(slowest, time.Since(start).Seconds())
	}
	other("From a service's change until its name follows, slowest of 10", "%.2f s", slowest).under(2, slowest, "s")
}
