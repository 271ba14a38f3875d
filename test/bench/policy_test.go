//go:build bench

package bench

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
)

const (
	policyCount    = 200
	policyJobs     = 250
	policyTenants  = 50
	policyJobNames = (policyCount - policyTenants) / policyTenants
)

// manyPolicies has one policy for each namespace, and one for each job in it.
// Every job is limited in both directions.
func manyPolicies() string {
	var policies []string
	for tenant := range policyTenants {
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
	stations[1].host.WritePolicy("jobs.json", manyPolicies())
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
