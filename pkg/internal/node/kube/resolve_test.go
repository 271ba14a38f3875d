package kube

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

func parsePolicy(t *testing.T, k key, spec string) *networkPolicy {
	t.Helper()
	var np networkingv1.NetworkPolicy
	if err := yaml.UnmarshalStrict([]byte(spec), &np.Spec); err != nil {
		t.Fatal(err)
	}
	np.Namespace, np.Name = k.Namespace, k.Name
	return readPolicy(&np)
}

func TestReadPolicy(t *testing.T) {
	block := policy.Peer{Kind: policy.Block, CIDR: prefixes("10.0.0.0/8")[0], Except: prefixes("10.1.0.0/16")}
	host := block
	host.Kind = policy.Host
	group := func(name string) policy.Peer { return policy.Peer{Kind: policy.Group, Group: name} }
	for rule, want := range map[string][]policy.Rule{
		`{}`: {{}},
		`{from: [{ipBlock: {cidr: 010.0.0.1/8, except: [10.1.0.0/16]}}]}`: {{Peers: []policy.Peer{block, host}}},
		`{from: [{podSelector: {}}, {namespaceSelector: {}}]}`:            {{Peers: []policy.Peer{group("pods {} in x"), group("pods {} in {}")}}},
		`{ports: [{port: 80}, {protocol: SCTP, port: 1, endPort: 9}, {protocol: UDP}, {port: web}]}`: {{Ports: []policy.Port{
			{Protocol: policy.TCP, First: 80, Last: 80}, {Protocol: policy.SCTP, First: 1, Last: 9}, {Protocol: policy.UDP}, {Protocol: policy.TCP, Name: "web"},
		}}},
		`{from: [{ipBlock: {cidr: "::ffff:10.0.0.0/104", except: ["::ffff:a01:0/112"]}}]}`: {{Peers: []policy.Peer{block, host}}},
		// What cannot be read leaves the other peers and rules alone.
		`{from: [{ipBlock: {cidr: lan}}, {podSelector: {}}]}`: {{Peers: []policy.Peer{group("pods {} in x")}}},
		`{from: [{}]}, {}`: {{}},
		// What cannot be read must not turn into a rule that allows anyone.
		`{from: [{}]}`:                     nil,
		`{from: [{ipBlock: {cidr: lan}}]}`: nil,
		`{ports: [{protocol: QUIC}]}`:      nil,
		`{from: [{podSelector: {matchExpressions: [{key: a, operator: Like}]}}]}`: nil,
	} {
		p := parsePolicy(t, key{Namespace: "x"}, "policyTypes: [Ingress]\negress: [{}]\ningress: ["+rule+"]")
		if !reflect.DeepEqual(p.Rules, [2][]policy.Rule{want}) || p.Limits != [2]bool{true, false} {
			t.Errorf("%s: got %+v, want %+v", rule, p.Policy, want)
		}
	}
}

var testSpecs = []string{
	"policyTypes: [Ingress]\ningress: [{from: [{podSelector: {matchLabels: {app: p1}}}]}]",
	"policyTypes: [Ingress]\npodSelector: {matchLabels: {app: p0}}\ningress: [{from: [{namespaceSelector: {matchExpressions: [{key: team, operator: NotIn, values: [a]}]}}]}]",
	"policyTypes: [Egress]\negress: [{ports: [{port: web}]}]",
}

func TestAPodsChangeTouchesOnlyItsWorkload(t *testing.T) {
	c := newCluster("self")
	r := &resolver{cluster: c}
	local := []attachment{{veth: "vethga", addrs: addrs("10.0.1.2"), pod: key{Namespace: "x", Name: "p0"}}}
	c.setPolicy(key{Namespace: "x", Name: "in"}, parsePolicy(t, key{Namespace: "x", Name: "in"}, testSpecs[0]))
	r.refresh(local)
	if rules := r.ruleset(); !rules.CloseUnknown || len(rules.Workloads) > 0 {
		t.Errorf("a pod that the API server has not named is not closed: %+v", rules)
	}
	c.addPod("x", "p0", "self", "")
	if d := r.refresh(local); !d.policies || !slices.Equal(r.ruleset().Workloads[0].Policies, []string{"x/in"}) {
		t.Errorf("a pod with no address in its status is not selected: %+v", r.ruleset())
	}

	want := func(text string) {
		t.Helper()
		d := r.refresh(local)
		if got := fmt.Sprint(d.policies, len(d.before), len(d.after), d.released); got != text {
			t.Errorf("got %s from %+v, want %s", got, d, text)
		}
	}
	c.addPod("y", "p1", "b", "10.0.2.9")
	want("false 0 0 []")
	c.addPod("x", "p1", "b", "10.0.2.2")
	want("false 0 1 []")
	t.Log("its address is reused before it is deleted")
	c.addPod("x", "p2", "b", "10.0.2.2")
	want("false 1 0 [10.0.2.2]")
}

// The deltas of any history add up to what an agent that starts afresh would enforce.
func TestDeltasAgreeWithAFreshStart(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		pick := func(prefix string, n int) string { return fmt.Sprint(prefix, random.IntN(n)) }
		c := newCluster("n0")
		r, veths, kernel := &resolver{cluster: c}, map[string]attachment{}, map[string]policy.Workload{}
		for step := range 200 {
			k, addr, remove := key{Namespace: pick("ns", 2), Name: pick("p", 4)}, pick("10.0.0.", 6), random.IntN(4) == 0
			switch kind := random.IntN(8); {
			case kind == 0 && remove:
				c.setNamespace(key{Name: k.Namespace}, nil)
			case kind == 0:
				c.setNamespace(key{Name: k.Namespace}, &namespace{labels.Set{"team": string("ab"[random.IntN(2)])}})
			case kind == 1 && random.IntN(2) == 0:
				c.setPolicy(k, nil)
			case kind == 1:
				c.setPolicy(k, parsePolicy(t, k, testSpecs[random.IntN(len(testSpecs))]))
			case kind < 4 && remove:
				delete(veths, addr)
			case kind < 4:
				veths[addr] = attachment{veth: fmt.Sprint("vethg", step), addrs: addrs(addr), pod: k}
			case remove:
				c.setPod(k, nil)
			default:
				c.setPod(k, &pod{node: pick("n", 2), labels: labels.Set{"app": pick("p", 2)}, addrs: addrs(addr), ports: []policy.Port{{Name: "web"}}[:random.IntN(2)]})
			}
			local := slices.Collect(maps.Values(veths))
			d := r.refresh(local)
			for _, w := range d.before {
				delete(kernel, w.Name)
			}
			for _, w := range d.after {
				kernel[w.Name] = w
			}

			fresh, want, owners := &resolver{cluster: c}, map[string]policy.Workload{}, map[string]int{}
			fresh.refresh(local)
			maps.Copy(want, fresh.local)
			maps.Copy(want, fresh.remote)
			if !reflect.DeepEqual(kernel, want) || !reflect.DeepEqual(r.ruleset(), fresh.ruleset()) {
				t.Fatalf("seed %d, step %d: got\n%+v\nwant\n%+v", seed, step, kernel, want)
			}
			for _, w := range want {
				owners[fmt.Sprint(w.Addrs)]++
			}
			if len(owners) != len(want) {
				t.Fatalf("seed %d, step %d: workloads share an address: %+v", seed, step, want)
			}
		}
	}
}
