package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
)

// The agent writes two things to its own Node, through nodes/status. The chart's
// admission policy lets it write nothing else, and it works without that right.
//
// It clears NetworkUnavailable, which Calico leaves set when it goes.
//
// It announces the addresses of its pods that have a postStart hook. kubelet reports
// an address only after the hook, which may be waiting for a server whose policy
// selects the pod. Other pods are left out, since every agent hears each change.
const podsAnnotation = "gangway-cni.github.io/pod-addresses"

// nodeStatus is what of a Node the agents write.
type nodeStatus struct {
	unavailable bool
	announced   []announcedPod
}

type announcedPod struct {
	Namespace string       `json:"namespace"`
	Name      string       `json:"name"`
	UID       types.UID    `json:"uid"`
	Addrs     []netip.Addr `json:"addresses"`
}

func (p announcedPod) key() key { return key{Namespace: p.Namespace, Name: p.Name} }

// readNodeStatus returns nil for a Node that has neither.
func readNodeStatus(n *corev1.Node) *nodeStatus {
	var s nodeStatus
	s.unavailable = slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeNetworkUnavailable && c.Status == corev1.ConditionTrue
	})
	if json.Unmarshal([]byte(n.Annotations[podsAnnotation]), &s.announced) != nil {
		s.announced = nil
	}
	if !s.unavailable && s.announced == nil {
		return nil
	}
	return &s
}

// hook is what is kept of a pod that has a postStart hook.
type hook struct {
	uid types.UID
	// starting says that kubelet has not reported the pod's present sandbox.
	starting bool
	// reported are the addresses in its status.
	reported []netip.Addr
}

// readHook returns nil for a pod that has none.
func readHook(p *corev1.Pod, reported []netip.Addr) *hook {
	hooked := func(c corev1.Container) bool { return c.Lifecycle != nil && c.Lifecycle.PostStart != nil }
	if !slices.ContainsFunc(slices.Concat(p.Spec.Containers, p.Spec.InitContainers), hooked) {
		return nil
	}
	// After a reboot, the status keeps the addresses of the sandbox before.
	noSandbox := slices.ContainsFunc(p.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionFalse
	})
	return &hook{p.UID, noSandbox || len(reported) == 0, reported}
}

// setNodeObject keeps a node's status apart, so that a change to it costs no look at the routes.
func (c *cluster) setNodeObject(k key, n *node) {
	var status *nodeStatus
	if n != nil {
		n = new(*n)
		status, n.status = n.status, nil
	}
	c.setNode(k, n)
	before := c.statuses[k]
	if !put(c.statuses, k, status) {
		return
	}
	c.localChanged = c.localChanged || k.Name == c.self
	for _, p := range slices.Concat(before.pods(), status.pods()) {
		c.setPodObject(p.key(), c.pods[p.key()])
	}
}

func (s *nodeStatus) pods() []announcedPod {
	if s == nil {
		return nil
	}
	return s.announced
}

// setPodObject gives a starting pod the addresses that its node has announced. A
// node may speak only for its own pods, and only of its own subnets.
func (c *cluster) setPodObject(k key, p *pod) {
	if p != nil && p.hook != nil && p.hook.starting {
		p = new(*p)
		p.addrs = p.hook.reported
		for _, announced := range c.statuses[key{Name: p.node}].pods() {
			if announced.UID == p.hook.uid {
				p.addrs = slices.DeleteFunc(slices.Clone(announced.Addrs), func(a netip.Addr) bool { return !c.node(p.node).holds(a) })
			}
		}
	}
	c.setPod(k, p)
}

// announcements returns what this node should announce. A pod stays in it until it
// goes, as another node may hear of a withdrawal before it hears from kubelet.
func (r *resolver) announcements(attachments []attachment) []announcedPod {
	var pods []announcedPod
	for _, a := range attachments {
		if p := r.localPod(a); r.enforcing && p != nil && p.hook != nil {
			pods = append(pods, announcedPod{a.pod.Namespace, a.pod.Name, p.hook.uid, a.addrs})
		}
	}
	return pods
}

// statusPatch is what this node's Node lacks.
type statusPatch struct {
	clear, announce bool
	pods            []announcedPod
}

// planStatus leaves the request to sendStatus, which may wait for the API server.
func (a *agent) planStatus() error {
	have := a.cluster.statuses[key{Name: a.Node}]
	p := statusPatch{clear: have != nil && have.unavailable, pods: a.enforcer.announcements(a.enforcer.attachments)}
	p.announce = !reflect.DeepEqual(p.pods, have.pods())
	a.statusPatch.Store(&p)
	a.loop.Request(taskSendStatus)
	return nil
}

func (p statusPatch) encode(now time.Time) []byte {
	type object = map[string]any
	patch := object{}
	if p.clear {
		patch["status"] = object{"conditions": []corev1.NodeCondition{{
			Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "GangwayIsUp", Message: "gangway runs on this node",
			LastHeartbeatTime: metav1.NewTime(now), LastTransitionTime: metav1.NewTime(now),
		}}}
	}
	if p.announce {
		var value any // null removes the annotation
		if p.pods != nil {
			text, _ := json.Marshal(p.pods) // none of these types can fail
			value = string(text)
		}
		patch["metadata"] = object{"annotations": object{podsAnnotation: value}}
	}
	data, _ := json.Marshal(patch)
	return data
}

// sendStatus never fails, since the node's network works without it.
func (a *agent) sendStatus(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	p := a.statusPatch.Load()
	var err error
	if p.clear || p.announce {
		err = a.core.Patch(types.StrategicMergePatchType).Resource("nodes").Name(a.Node).SubResource("status").Body(p.encode(time.Now())).Do(ctx).Error()
	}
	var unavailable, unannounced *daemon.Warning
	if err != nil {
		a.loop.RequestAfter(2*patience, taskSendStatus)
		unavailable, unannounced = p.warnings(a.Node, err)
	}
	a.loop.Warn("network-unavailable", unavailable)
	a.loop.Warn("post-start", unannounced)
	return nil
}

func (p statusPatch) warnings(node string, err error) (unavailable, unannounced *daemon.Warning) {
	if p.clear {
		unavailable = &daemon.Warning{
			Message: fmt.Sprintf("node %s has the condition NetworkUnavailable, and gangway-agent cannot clear it: %v", node, err),
			Effect:  "the scheduler puts no pod on this node", Remedy: "clear it as an administrator of the cluster",
			Command: []string{"kubectl", "patch", "node", node, "--subresource=status", "--patch",
				`{"status":{"conditions":[{"type":"NetworkUnavailable","status":"False","reason":"GangwayIsUp"}]}}`},
		}
	}
	if p.announce && p.pods != nil {
		unannounced = &daemon.Warning{
			Message: fmt.Sprintf("gangway-agent cannot tell other nodes the addresses of pods that have a postStart hook: %v", err),
			Effect:  "until its hook ends, such a pod matches no NetworkPolicy's selector on another node",
			Remedy:  "let the agent patch nodes/status, as the chart does from Kubernetes 1.30; or have no hook wait for a server on another node",
			Minor:   true,
		}
	}
	return unavailable, unannounced
}
