//go:build e2e

package test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// A placed party is a container with its client, a client itself, or a machine that is on none.
type placed struct {
	party
	on *rig.ClusterClient
}

// seenFrom returns p as the policies on a client see it: any other client is outside.
func (p placed) seenFrom(client *rig.ClusterClient) party {
	p.host = p.host && p.on == client
	return p.party
}

func clusterProbes(policies []plainPolicy, parties []placed) (probes []*policyProbe) {
	for _, client := range parties {
		for _, server := range parties {
			if client.Node == server.Node || client.container == nil && server.container == nil {
				continue
			}
			for _, target := range slices.Concat(server.Port(80), server.Port(81)) {
				family := target.Addr().BitLen() / 128
				out := permits(policies, false, client.party, server.seenFrom(client.on), target.Addr(), target)
				in := client.seenFrom(server.on).host || permits(policies, true, server.party, client.seenFrom(server.on), client.Addrs()[family], target)
				probe := policyProbe{client: client.party, server: server.party, target: target, want: out && in}
				direct := probe
				direct.want = probe.want && client.on != nil // only the cluster reaches an allocation's own address
				probes = append(probes, &direct)
				if server.container != nil && target.Port() == 80 {
					probe.target.AddrPort = netip.AddrPortFrom(server.on.Addrs()[family], uint16(server.hostPort))
					probes = append(probes, &probe)
				}
			}
		}
	}
	return probes
}

// TestModelOfClusterPolicy is TestModelOfPolicy for three clients on two LANs, with real agents and a real server.
func TestModelOfClusterPolicy(t *testing.T) {
	lan := rig.NewLAN(t)
	server := lan.Host("server").StartNomadServer()
	clients := []*rig.ClusterClient{server.Client(lan.Host("n1")), server.Client(lan.Host("n2")), server.Client(lan.RemoteHost("n3"))}
	parties := []placed{{party: party{Node: lan.Client("stranger")}}}
	for _, n := range clients {
		n.RunAgent()
		parties = append(parties, placed{party{Node: n.Node, host: true}, n})
	}
	for _, p := range parties {
		p.Serve(80, 81)
	}
	d, machines, started := policyDraw{rand.New(rand.NewPCG(*firstSeed, 24))}, len(parties), 0
	start := func() {
		started++
		n := clients[started%len(clients)]
		p := party{network: "cluster", namespace: d.of("team-a", "team-a", "team-b", "ci"), job: d.of("web", "db"), hostPort: 8000 + started}
		p.container = n.Allocation(fmt.Sprint("c", started), p.namespace, p.job, rig.Publish(p.hostPort, 80))
		p.Node = p.container.Node
		p.Serve(81)
		parties = append(parties, placed{p, n})
	}
	for range 5 {
		start()
	}
	// The draw's words, for this cluster's network and addresses.
	words := strings.NewReplacer("mynet", "cluster", "*net", "*ter", "172.22.0.0/15", "10.46.0.0/16", "172.22.0.0/30", "10.46.1.0/30",
		"172.23.0.0/24", "203.0.113.0/24", "fd00:22::/126", "2001:db8:3::/64")
	outcomes := map[bool]int{}
	for round := range 4 * *modelRuns {
		policies := make([]plainPolicy, 1+d.IntN(4))
		for i := range policies {
			policies[i] = plainPolicy{Name: fmt.Sprintf("r%dp%d", round, i), Select: d.selector(), Ingress: d.rules(true), Egress: d.rules(false)}
		}
		drawn, err := json.Marshal(policies)
		text := words.Replace(string(drawn))
		if policies = nil; err != nil || json.Unmarshal([]byte(text), &policies) != nil {
			t.Fatal(err, text)
		}
		server.PutPolicy("drawn", `{"policies": `+text+`}`)
		for range 2 {
			i := machines + d.IntN(len(parties)-machines)
			parties[i].container.MustDel(parties[i].on.Conflist())
			parties = slices.Delete(parties, i, i+1)
			start()
		}
		for _, n := range clients {
			awaitCluster(t, n, policies[0].Name, parties[machines:])
		}
		probes := clusterProbes(policies, parties)
		runPolicyProbes(probes)
		for _, p := range probes {
			if outcomes[p.want]++; p.got != p.want {
				t.Fatalf("-seed %d, round %d: %s (%s/%s) to %s (%s/%s) at %v: got through: %t, want %t, under\n%s", *firstSeed, round,
					p.client.Name, p.client.namespace, p.client.job, p.server.Name, p.server.namespace, p.server.job, p.target, p.got, p.want, text)
			}
		}
	}
	for _, n := range clients {
		if log := n.AgentLog() + n.MustGangway("repair"); strings.Contains(log, "msg=mended") || strings.Contains(log, "gangway_") {
			t.Errorf("-seed %d: changes left rules on %s to be mended:\n%s", *firstSeed, n.Name, log)
		}
	}
	t.Logf("%d connections got through, and %d were dropped", outcomes[true], outcomes[false])
	if outcomes[true] == 0 || outcomes[false] == 0 {
		t.Error("the draw tested only one outcome")
	}
}

// awaitCluster waits until a client has a policy in force, and has heard of some containers.
func awaitCluster(t *testing.T, n *rig.ClusterClient, policy string, containers []placed) {
	t.Helper()
	rig.Eventually(t, time.Minute, func() error {
		known := n.Try("cat", rig.StateDir+"/gangway/policy.json").Stdout + n.MustGangway("ls", "--json")
		for _, p := range containers {
			if !strings.Contains(known, `"`+p.Name+`"`) || !strings.Contains(known, policy) {
				return fmt.Errorf("%s lacks %s or %s:\n%s", n.Name, policy, p.Name, n.AgentLog())
			}
		}
		return nil
	})
	n.MustGangway("ls") // which waits for the lock, and so for a change that has begun
}
