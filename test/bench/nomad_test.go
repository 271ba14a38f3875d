//go:build bench

package bench

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	simulatedClients, allocationsEach, shards = 100, 50, 16

	clusterPolicy = `{"policies": [{"name": "tenants", "select": {}, "ingress": [{"from": [{"sameNamespace": true}, {"namespace": "ns0", "job": "job0"}]}]}]}`
)

// simulation is the other clients of a Nomad cluster. Each writes its Variable as
// docs/state.md describes it, and follows the others' as an agent does.
type simulation struct {
	t      *testing.T
	server *rig.NomadServer
	client http.Client
	// lists and reads count the answers that the clients have had.
	lists, reads atomic.Int64
}

// publish writes the Variable of client n, with some allocations.
func (s *simulation) publish(n, count int) {
	var allocations []any
	for i := range count {
		var ports []any
		for _, protocol := range []int{syscall.IPPROTO_TCP, syscall.IPPROTO_UDP} {
			ports = append(ports, map[string]any{"protocol": protocol, "hostPort": 20000 + 7*i, "containerPort": 80, "count": 1})
		}
		allocations = append(allocations, map[string]any{
			"id": fmt.Sprintf("%08x-0000-4000-8000-%012x", crc32.ChecksumIEEE([]byte{byte(n), byte(i)}), i), "network": "cluster", "ports": ports,
			"workload":  map[string]any{"kind": "job", "namespace": fmt.Sprint("ns", i%20), "name": fmt.Sprint("job", (n+i)%25), "group": "main"},
			"addresses": []string{fmt.Sprintf("10.46.%d.%d", n, 2+i), fmt.Sprintf("fd00:46:0:%x::%x", n, 2+i)},
		})
	}
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	must(s.t, json.NewEncoder(writer).Encode(allocations))
	must(s.t, writer.Close())
	key := fmt.Sprintf("10-46-%d-0", n)
	s.server.MustSend(http.MethodPut, fmt.Sprintf("var/gangway/subnets/%x/%s?namespace=gangway", crc32.ChecksumIEEE([]byte(key))%shards, key), map[string]any{
		"Items": map[string]string{"format": "1", "allocations": base64.StdEncoding.EncodeToString(packed.Bytes()), "client": fmt.Sprintf(
			`{"id": "id%[1]d", "name": "sim%[1]d", "subnets": ["10.46.%[1]d.0/24", "fd00:46:0:%[1]x::/64"], "addresses": ["198.18.0.%[1]d", "2001:db8:18::%[1]x"]}`, n)},
	})
}

// get returns the answer's index, or nothing once the test has ended.
func (s *simulation) get(path string, into any) string {
	request, _ := http.NewRequestWithContext(s.t.Context(), http.MethodGet, s.server.Address()+"/v1/"+path, nil) // the address is valid
	request.Header.Set("X-Nomad-Token", s.server.Token)
	response, err := s.client.Do(request)
	if err != nil {
		return ""
	}
	defer response.Body.Close()
	_ = json.NewDecoder(response.Body).Decode(into) // a failure leaves the counts short
	return response.Header.Get("X-Nomad-Index")
}

// follow reads each Variable of a shard that changes after its first list.
func (s *simulation) follow(shard int) {
	for after := 0; s.t.Context().Err() == nil; s.lists.Add(1) {
		var listed []struct {
			Path        string
			ModifyIndex int
		}
		index := s.get(fmt.Sprintf("vars?namespace=gangway&prefix=gangway/subnets/%x/&index=%d", shard, after), &listed)
		for _, v := range listed {
			if after > 0 && v.ModifyIndex > after && s.get("var/"+v.Path+"?namespace=gangway", new(any)) != "" {
				s.reads.Add(1)
			}
		}
		after, _ = strconv.Atoi(index)
	}
}

func (s *simulation) await(count *atomic.Int64, want int) {
	rig.Eventually(s.t, agentPatience, func() error {
		if got := count.Load(); got < int64(want) {
			return fmt.Errorf("the simulated clients have had %d answers of %d", got, want)
		}
		return nil
	})
}

func procFile(t *testing.T, p *rig.Process, name string) string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.Cmd.Process.Pid, name))
	must(t, err)
	return string(text)
}

// processorSeconds returns what a process has used, in user and system mode.
func processorSeconds(t *testing.T, p *rig.Process) float64 {
	const ticksPerSecond = 100
	fields := strings.Fields(procFile(t, p, "stat"))
	return (numberAfter("", fields[13]) + numberAfter("", fields[14])) / ticksPerSecond
}

func TestNomadCluster(t *testing.T) {
	lan := rig.NewLAN(t)
	server := lan.Host("server").StartNomadServer()
	server.PutPolicy("site", clusterPolicy)
	member, lone := server.Client(lan.Host("member")), server.Client(lan.Host("lone"))
	lone.WritePolicy("site.json", clusterPolicy)
	member.RunAgent()
	conflists := map[*rig.ClusterClient]string{
		lone: rig.Conflist("mynet", `"iptablesAdminChainName": "NOMAD-ADMIN", "capabilities": {"portMappings": true},
			"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]], "resolvConf": "/etc/resolv.conf"}`),
	}
	// Every client has a connection to its server. With none, an ADD would skip its walk of conntrack.
	lone.Container("first").MustAdd(conflists[lone])
	server.Serve(9000)
	lone.Dial(rig.TCP(server.IPv4, 9000))
	made := 0
	timeAdds := func() (inCluster, alone float64) {
		times := map[*rig.ClusterClient]samples{}
		conflists[member] = member.Conflist()
		for range *rounds + 1 {
			for _, n := range []*rig.ClusterClient{member, lone} {
				made++
				c := n.Container(fmt.Sprint("c", made))
				out := n.StartCall(c.Call("ADD", conflists[n], rig.Job("ns1", "job1"), rig.Publish(3000+made, 80))).Wait()
				must(t, out.CNIError())
				times[n] = append(times[n], ms(out.Elapsed))
				c.MustDel(conflists[n])
				time.Sleep(100 * time.Millisecond) // for the agent to tell the server
			}
		}
		return times[member][1:].median(), times[lone][1:].median()
	}
	small, smallAlone := timeAdds()

	member.StopAgent()
	transport := server.Transport()
	transport.MaxIdleConnsPerHost = simulatedClients * shards
	s := &simulation{t: t, server: server, client: http.Client{Transport: transport}}
	for n := range simulatedClients {
		s.publish(1+n, allocationsEach)
	}
	began := time.Now()
	member.StartAgent()
	member.AwaitPage("/metrics", fmt.Sprintf(`gangway_agent_routes{via="tunnel"} %d`, 2*simulatedClients))
	member.AwaitPage("/readyz", "ok\n")
	took := time.Since(began).Seconds()
	other("The Nomad agent, with 100 clients and 5,000 allocations: from its start until it is in step", "%.1f s", took).under(10, took, "s")
	if listed := strings.Count(member.MustGangway("ls"), " sim"); listed != simulatedClients*allocationsEach {
		t.Fatalf("the client knows %d allocations on the others", listed)
	}

	large, alone := timeAdds()
	other("The same: ADD under a policy, and ADD on a lone client", "%.1f ms, %.1f ms", large, alone).atMost(1.5, large/alone, "a lone client")
	other("The same: ADD in a cluster of one", "%.1f ms", small).atMost(1.2, large/alone/(small/smallAlone), "a cluster of one")

	caller, callee := member.Allocation("caller", "ns1", "job1"), member.Allocation("callee", "ns2", "job1")
	caller.Blocked(rig.TCP(callee.IPv4, 80))
	began = time.Now()
	server.PutPolicy("more", `{"policies": [{"name": "more", "select": {}, "ingress": [{"from": [{"namespace": "ns1*"}]}]}]}`)
	rig.Eventually(t, agentPatience, func() error {
		_, err := caller.Ask(rig.TCP(callee.IPv4, 80), 20*time.Millisecond)
		return err
	})
	took = time.Since(began).Seconds()
	other("The same: a new policy until its first connection", "%.2f s", took).under(2, took, "s")

	for i := range simulatedClients * shards {
		go s.follow(i % shards)
	}
	s.await(&s.lists, simulatedClients*shards)
	before := processorSeconds(t, server.Process)
	for i := range *rounds {
		s.publish(1+i%simulatedClients, allocationsEach+1+i/simulatedClients)
		s.await(&s.reads, (i+1)*simulatedClients)
	}
	cost := (processorSeconds(t, server.Process) - before) / float64(*rounds)
	other("The same: the server's processor time for one allocation's start", "%.2f s", cost).under(0.25, cost, "s")
	status := procFile(t, member.Agent, "status")
	highest := numberAfter("VmHWM:", status) * 1024 / 1e6
	other("The same: the agent's resident memory, at the end and at its highest", "%.1f MB, %.1f MB", numberAfter("VmRSS:", status)*1024/1e6, highest).under(50, highest, "MB")
}
