//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// A flow is a connection between two of the story's pods, by their names.
type flow struct {
	from, to string
	port     int
	tcp      bool
}

// A truthTable is one NetworkPolicy, and what it should let through.
type truthTable struct {
	name, namespace string
	// spec has $b4 and $b6 for pod b's addresses, as CIDRs.
	spec   string
	allows func(flow) bool
}

var (
	noPolicy  = truthTable{name: "no policy", allows: func(flow) bool { return true }}
	onlyCAndD = truthTable{"either of two peers", "default", `podSelector: {matchLabels: {app: a}}, ingress: [{from: [
		{podSelector: {matchLabels: {app: c}}},
		{namespaceSelector: {matchLabels: {team: blue}}, podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [b]}]}}]}]`,
		func(f flow) bool { return f.to != "a" || f.from != "b" }}
)

func (s *kubeStory) truthTables() {
	inOther := func(name string) bool { return name == "b" || name == "d" }
	for _, table := range []truthTable{
		{"nothing in or out", "other", `podSelector: {}, policyTypes: [Ingress, Egress]`,
			func(f flow) bool { return !inOther(f.from) && !inOther(f.to) }},
		onlyCAndD,
		{"a named port", "default", `podSelector: {}, ingress: [{ports: [{port: web}]}]`,
			func(f flow) bool { return inOther(f.to) || f.tcp && f.port == kubePodPort }},
		{"egress to a peer's named port, and to a range", "other", `podSelector: {}, policyTypes: [Egress], egress: [
			{to: [{namespaceSelector: {}, podSelector: {matchLabels: {app: a}}}], ports: [{port: web}]},
			{to: [{podSelector: {}}], ports: [{protocol: UDP, port: 9001, endPort: 9100}, {protocol: SCTP}]}]`,
			func(f flow) bool {
				return !inOther(f.from) || f.to == "a" && f.tcp && f.port == kubePodPort || inOther(f.to) && !f.tcp && f.port == kubeOtherPort
			}},
		{"an ipBlock with an exception", "default", `podSelector: {}, ingress: [{from: [
			{ipBlock: {cidr: 10.244.0.0/16, except: [$b4]}}, {ipBlock: {cidr: "fd00:244::/48", except: ["$b6"]}}]}]`,
			func(f flow) bool { return inOther(f.to) || f.from != "b" }},
	} {
		s.enforce(table)
		s.node1.ReachesAll(s.a.Port(kubePodPort), "a") // as kubelet's probes must
	}

	s.enforce(onlyCAndD)
	s.node1.Diagnose().Want("note", "policy", "7001/tcp")
	s.node1.Diagnose("--port", "7001").Want("note", "network-policy", "default/a")
	s.node1.Sh("ip link add kube-ipvs0 type bridge")
	s.node1.awaitAgentSays("/readyz", "kube-proxy in ipvs mode")
	s.node1.Sh("ip link del kube-ipvs0")
	s.node1.awaitAgentSays("/readyz", "ok\n")
	withoutD := truthTable{name: "pod d is not selected", allows: func(f flow) bool { return f.to != "a" || f.from == "c" }}
	var ofC, ofD []*rig.Conn
	for _, target := range slices.Concat(s.a.Port(kubePodPort), s.service) {
		ofC, ofD = append(ofC, s.c.Dial(target)), append(ofD, s.d.Dial(target))
	}
	s.wantAnswers(true, slices.Concat(ofC, ofD))
	s.kubectl("", "label", "--overwrite", "-n", "other", "pod", "d", "app=b")
	s.awaitTruth(withoutD)
	s.wantAnswers(true, ofC)
	s.wantAnswers(false, ofD)
	s.kubectl("", "label", "--overwrite", "-n", "other", "pod", "d", "app=d")
	s.awaitTruth(onlyCAndD)
	s.kubectl("", "label", "--overwrite", "namespace", "other", "team=red")
	s.awaitTruth(withoutD)
	s.kubectl("", "label", "--overwrite", "namespace", "other", "team=blue")
	s.enforce(noPolicy)
}

// wantAnswers checks whether open connections still work.
func (s *kubeStory) wantAnswers(want bool, conns []*rig.Conn) {
	s.t.Helper()
	timeout := 200 * time.Millisecond
	if want {
		timeout = kubePatience
	}
	for _, conn := range conns {
		if _, err := conn.Ask(timeout); (err == nil) != want {
			s.t.Errorf("the open connection from %v to %v: want an answer %t, got %v", conn.LocalAddr(), conn.RemoteAddr(), want, err)
		}
	}
}

func (table truthTable) manifest(s *kubeStory) string {
	spec := strings.NewReplacer("$b4", s.b.IPv4.String()+"/32", "$b6", s.b.IPv6.String()+"/128", "\t", " ").Replace(table.spec)
	return fmt.Sprintf("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: test, namespace: %s}\nspec: {%s}\n", table.namespace, spec)
}

// enforce makes table's the cluster's only policy, and waits until it holds.
func (s *kubeStory) enforce(table truthTable) {
	s.t.Helper()
	s.kubectl("", "delete", "networkpolicies", "-A", "--all")
	if table.spec != "" {
		s.create(table.manifest(s))
	}
	s.awaitTruth(table)
}

// awaitTruth waits for one round of probes, between all the pods and through a's
// Service, in which just those get through that table allows. Each round waits
// longer for its answers, as a busy machine is slow to give them.
func (s *kubeStory) awaitTruth(table truthTable) {
	s.t.Helper()
	var timeout time.Duration
	rig.Eventually(s.t, kubePatience, func() error {
		timeout += 500 * time.Millisecond
		var mu sync.Mutex
		var wrong []error
		var probes sync.WaitGroup
		probe := func(from, to *rig.Node, target rig.Target, port int) {
			want := from == to || table.allows(flow{from.Name, to.Name, port, target.Protocol == "tcp"})
			probes.Go(func() {
				if answer, _ := from.Ask(target, timeout); (answer.Name == to.Name) != want {
					mu.Lock()
					defer mu.Unlock()
					wrong = append(wrong, fmt.Errorf("%s: %s to %s at %v: want through %t", table.name, from.Name, to.Name, target, want))
				}
			})
		}
		pods := []*rig.Node{s.a, s.b, s.c, s.d}
		for _, from := range pods {
			for _, to := range pods {
				for _, target := range slices.Concat(to.Port(kubePodPort), to.Port(kubeOtherPort)) {
					probe(from, to, target, int(target.Port()))
				}
			}
			for _, target := range s.service {
				probe(from, s.a, target, kubePodPort)
			}
		}
		probes.Wait()
		return errors.Join(wrong...)
	})
}

// newPods runs pods whose first act is one connection, to a pod on their own node or another.
func (s *kubeStory) newPods() {
	const template = `---
apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {app: %s}}
spec:
  nodeName: %s
  restartPolicy: Never
  automountServiceAccountToken: false
  containers: [{name: once, image: %s, command: [nc, -w, "%d", "%s", "%d", -e, "true"]}]
`
	s.node1.Run("rm", kubeBinDir+"/gangway") // which the agent must put back
	s.enforce(onlyCAndD)
	s.create("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: mute}\nspec: {podSelector: {matchLabels: {app: mute}}, policyTypes: [Egress]}\n")
	s.node1.awaitAgentSays("/metrics", `{kind="networkpolicy"} 2`)
	pods := []struct {
		name, app string
		node      *kubeNode
		to        *rig.Node
		seconds   int
		phase     string
	}{
		{"near", "c", s.node1, s.a, 60, "Succeeded"},
		{"far", "c", s.node3, s.a, 60, "Succeeded"},
		{"unselected", "x", s.node1, s.a, 2, "Failed"},
		{"mute", "mute", s.node1, s.b, 2, "Failed"},
		{"free", "x", s.node1, s.b, 60, "Succeeded"},
	}
	manifest := ""
	for _, p := range pods {
		manifest += fmt.Sprintf(template, p.name, p.app, p.node.Name, busyboxImage, p.seconds, p.to.IPv4, kubePodPort)
	}
	s.create(manifest)
	for _, p := range pods {
		// Both of the last phases end in "ed".
		if phase := s.await("ed", "get", "pod", p.name, "-o", "jsonpath={.status.phase}"); phase != p.phase {
			s.t.Errorf("pod %s has %s, want %s", p.name, phase, p.phase)
		}
	}
}

// postStart runs a pod whose hook waits for a server on another node. It keeps the policy that newPods left.
func (s *kubeStory) postStart() {
	s.create(fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: hooked, labels: {app: c}}
spec:
  nodeName: node3
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 1
  containers:
    - name: idle
      image: %s
      lifecycle: {postStart: {exec: {command: [sh, -c, "until nc -w 1 %s %d -e true; do sleep 0.1; done"]}}}
`, busyboxImage, s.a.IPv4, kubePodPort))
	s.await("Running", "get", "pod", "hooked", "-o", "jsonpath={.status.phase}")
}

func (s *kubeStory) agentDown() {
	s.enforce(onlyCAndD)
	s.node1.Run("grep", "needsAgent", kubeConfDir+"/10-gangway.conflist")
	// The node has its own processes, so this finds no other agent.
	agent := strings.TrimSpace(s.node1.Run("busybox", "pidof", "gangway-agent"))
	// Stopped in the middle of a task, it would hold the host's lock.
	s.node1.Sh("flock /run/gangway/lock kill -STOP %s", agent)
	s.createPod("unseen", s.node1, 0)
	s.await("until gangway-agent gives it its rules", "get", "events", "--field-selector", "involvedObject.name=unseen")
	s.awaitTruth(onlyCAndD)

	s.node1.Sh("ip route del %s", kubeSubnets(2)[0])
	s.node1.Diagnose().Want("fault", "node-route", "node2", kubeSubnets(2)[0].String())

	s.node1.Sh("kill -KILL %s", agent) // and kubelet starts it again
	unseen := s.awaitPod("unseen", s.node1)
	defer unseen.Release()
	s.meet(unseen, s.b, s.c)
	s.enforce(noPolicy)
}
