//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	policyJobs     = 250
	policyTenants  = 50
	policyJobNames = 3
)

// manyPolicies has four policies for each tenant: one for its namespace, and one for each job in it.
// Every job is limited in both directions.
func manyPolicies(tenants int) string {
	var policies []string
	for tenant := range tenants {
		policies = append(policies, fmt.Sprintf(`{"name": "team-%[1]d", "select": {"namespace": "team-%[1]d"},
			"ingress": [{"from": [{"sameNamespace": true}, {"namespace": "infra", "job": "prometheus"}]}]}`, tenant))
		for job := range policyJobNames {
			policies = append(policies, fmt.Sprintf(`{"name": "team-%[1]d-job-%[2]d", "select": {"namespace": "team-%[1]d", "job": "job-%[2]d"},
				"ingress": [{"from": [{"cidr": "192.0.2.0/24"}], "ports": ["80/tcp"]}],
				"egress": [{"to": [{"namespace": "team-%[1]d", "job": "job-%[3]d"}], "ports": ["80"]},
					{"to": [{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}], "ports": ["443/tcp"]}]}`, tenant, job, (job+1)%policyJobNames))
		}
	}
	return `{"policies": [` + strings.Join(policies, ",\n") + `]}`
}

// job makes the container of one of the jobs that manyPolicies names.
func (s *station) job(tenant, job int) *box {
	b := s.box(1, "tcp")
	b.args = fmt.Sprintf("IgnoreUnknown=true;NOMAD_NAMESPACE=team-%d;NOMAD_JOB_ID=job-%d", tenant%policyTenants, job%policyJobNames)
	return b
}

// tenantStations returns two full hosts, the first with no policy.
func tenantStations(t *testing.T) []*station {
	stations := []*station{newStation(t, ours), newStation(t, ours)}
	stations[0].host.OwnEtc()
	stations[1].host.WritePolicy("jobs.json", manyPolicies(policyTenants))
	for _, s := range stations {
		for i := range policyJobs {
			s.run("ADD", s.job(i, i/policyTenants))
		}
	}
	return stations
}

func TestPolicyAdd(t *testing.T) {
	stations := tenantStations(t)
	add := []work{{}, {}}
	for round := range *rounds {
		for i, s := range stations {
			b := s.job(round, round)
			add[i].add(ours, s.timed("ADD", b))
			s.timed("DEL", b)
		}
	}
	add[1].report("ADD, with 200 policies and 250 containers").atMost(1.3, add[1].median(gangway)/add[0].median(gangway), "no policy")

	churning, s := work{}, stations[1]
	for round := range max(*rounds/3, 1) {
		b := s.job(round, round)
		s.host.Sh("nft add table inet churn; nft delete table inet churn")
		churning.add(ours, s.timed("ADD", b))
		s.timed("DEL", b)
	}
	churning.report("The same, after another program has changed nftables").atMost(3, churning.median(gangway)/add[1].median(gangway), "a quiet ADD")
}

// Ten times the policies may take ten times as long, both to write and to find in order.
func TestPolicyRepairIsLinear(t *testing.T) {
	var write, check [2]work
	for i, tenants := range []int{30, 300} {
		s := newStation(t, ours)
		s.host.WritePolicy("jobs.json", manyPolicies(tenants))
		s.timed("ADD", s.job(0, 0))
		repair := func(into work) {
			out := s.host.Gangway("repair")
			if out.ExitCode != 0 {
				t.Fatalf("repair: %v", out)
			}
			into.add(ours, out.Elapsed)
		}
		write[i], check[i] = work{}, work{}
		for range max(*rounds/6, 1) {
			s.host.Run("nft", "flush", "ruleset")
			repair(write[i])
			repair(check[i])
		}
	}
	write[1].report("`repair` after a flush, with 1,200 policies").atMost(10, write[1].median(gangway)/write[0].median(gangway), "120 policies")
	check[1].report("`repair` with nothing to mend, with 1,200 policies").atMost(10, check[1].median(gangway)/check[0].median(gangway), "120 policies")
}

func TestPolicyMemory(t *testing.T) {
	s := newStation(t, ours)
	s.host.OwnEtc()
	s.timed("ADD", s.job(0, 0))
	peak := func(title string, status int) {
		// A child of this process would inherit its peak.
		out := s.host.Try("time", "-f", "%M", "-o", "/run/peak", "-q", rig.Gangway(t), "repair")
		if out.ExitCode != status {
			t.Fatalf("%s: %v", title, out)
		}
		kilobytes, err := strconv.ParseFloat(strings.TrimSpace(s.host.ReadFile("/run/peak")), 64)
		must(t, err)
		other(title, "%.0f MB", kilobytes*1024/1e6).under(100, kilobytes*1024/1e6, "MB")
	}

	dice := rand.New(rand.NewPCG(1, 1))
	holes := make([]string, 10000)
	for i := range holes {
		holes[i] = fmt.Sprintf(`"2001:db8:%x:%x::%x/128"`, i, dice.IntN(1<<16), dice.IntN(1<<16))
	}
	s.host.WritePolicy("a.json", `{"policies": [{"name": "a", "select": {}, "egress": [{"to": [{"cidr": "::/0", "except": [`+strings.Join(holes, ",")+`]}]}]}]}`)
	peak("Peak memory of a `repair` with 10,000 IPv6 `except` entries", 0)

	for _, name := range []string{"a.json", "b.json"} {
		s.host.WritePolicy(name, `{"policies": [{}`+strings.Repeat(",{}", 1<<20/3-10)+`]}`)
	}
	peak("Peak memory of refusing 2 MiB of `{}` policies", 1)
}

// Each connection is between two containers, so it meets both their policies.
func TestPolicyConnectionRate(t *testing.T) {
	var paths []path
	for _, s := range tenantStations(t) {
		client, server := s.job(0, 0), s.job(0, 1)
		s.timed("ADD", client)
		s.timed("ADD", server)
		var result struct {
			IPs []struct{ Address netip.Prefix }
		}
		must(t, json.Unmarshal(server.result, &result))
		s.discard(server)
		paths = append(paths, path{client.Node, net.TCPAddrFromAddrPort(netip.AddrPortFrom(result.IPs[0].Address.Addr(), 80))})
	}
	var rates [2]samples
	for range *rounds {
		for i, p := range paths {
			rates[i] = append(rates[i], p.connections())
		}
	}
	other("New connections between two of 250 containers, with 200 policies", "%.0f a second", rates[1].median()).
		atLeast(0.85, rates[1].median()/rates[0].median(), "no policy")
}
