package model

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func memberWith(resolvers ...store.Resolver) *store.Member {
	m := &store.Member{DNS: &store.DNS{Resolvers: resolvers}, Ranges: []netip.Prefix{netip.MustParsePrefix("10.46.0.0/16")}}
	m.Subnets = []netip.Prefix{netip.MustParsePrefix("10.46.1.0/24")}
	return m
}

func clusterJob(namespace string) *store.Record {
	r := &store.Record{}
	r.Network.Name, r.Network.Bridge, r.Workload.Namespace, r.Workload.Name = ClusterNetwork, ClusterBridge, namespace, "web"
	return r
}

func TestOnlyPort53ToTheHostOrItsResolverAllowsOtherNames(t *testing.T) {
	resolvers := [][]store.Resolver{
		{{Addr: netip.MustParseAddr("192.0.2.1")}},
		{{Addr: netip.MustParseAddr("127.0.0.1"), Local: true}},
		{{Addr: netip.MustParseAddr("127.0.0.1"), Local: true}, {Addr: netip.MustParseAddr("10.46.2.9")}},
		{},
	}
	// Each of want's letters is for one of resolvers: yes, no, or audited.
	for rules, want := range map[string]string{
		`"ingress": []`:               "yyyy",
		`"egress": []`:                "nnnn",
		`"egress": [], "audit": true`: "aaaa",
		`"egress": [{"to": [{"outside": true}]}], "audit": true`:                                     "yaaa",
		`"ingress": [], "audit": true`:                                                               "yyyy",
		`"egress": [{"ports": ["53"]}]`:                                                              "yyyy",
		`"egress": [{"ports": ["50-60"]}]`:                                                           "yyyy",
		`"egress": [{"ports": ["53/tcp", "54"]}]`:                                                    "nnnn",
		`"egress": [{"to": [{"host": true}]}]`:                                                       "yyyy",
		`"egress": [{"to": [{"outside": true}]}]`:                                                    "ynnn",
		`"egress": [{"to": [{"sameNamespace": true}]}]`:                                              "nnnn",
		`"egress": [{"to": [{"cidr": "0.0.0.0/0"}]}]`:                                                "ynyn",
		`"egress": [{"to": [{"cidr": "0.0.0.0/0", "except": ["192.0.2.0/24"]}]}]`:                    "nnyn",
		`"egress": [{"to": [{"host": true}], "ports": ["80"]}, {"to": [{"cidr": "198.18.0.0/24"}]}]`: "nnnn",
	} {
		set, err := files.Parse([]files.Source{{Path: "a.json", Data: []byte(`{"policies": [{"name": "p", "select": {"namespace": "a"}, ` + rules + `}]}`)}})
		must(t, err)
		for i, resolver := range resolvers {
			s := State{Policies: NewPolicies(set, "digest"), Cluster: Cluster{Member: memberWith(resolver...)}}
			if allowed, audited := mayForward(s, clusterJob("a")); allowed != (want[i] != 'n') || audited != (want[i] == 'a') {
				t.Errorf("with %s and the resolvers %v: allowed %v, audited %v", rules, resolver, allowed, audited)
			}
		}
	}
	if allowed, _ := mayForward(State{Policies: Policies{Lost: true}, Cluster: Cluster{Member: memberWith(resolvers[0]...)}}, clusterJob("a")); allowed {
		t.Error("lost policies allow other names")
	}
}

func TestAJobIsGivenTheAgentAlone(t *testing.T) {
	host := types.DNS{Nameservers: []string{"192.0.2.1"}, Search: []string{".", "corp"}, Options: []string{"edns0", "timeout:1", "ndots:0"}}
	for namespace, want := range map[string]string{
		"team-a":             "{[169.254.46.53]  [team-a.service.nomad corp] [edns0 timeout:10 attempts:4]}",
		"a\nnameserver evil": "{[169.254.46.53]  [corp] [edns0 timeout:10 attempts:4]}",
	} {
		if got := fmt.Sprint(Resolvers(memberWith(), clusterJob(namespace), host)); got != want {
			t.Errorf("in the namespace %q: %s, want %s", namespace, got, want)
		}
	}
}
