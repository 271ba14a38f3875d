package kube

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestANodeAnnouncesOnlyItsOwnStartingPods(t *testing.T) {
	const announcement = `[{"namespace": "x", "name": "p", "uid": "1", "addresses": ["10.0.2.7", "10.0.3.7"]}]`
	running := corev1.PodStatus{PodIPs: []corev1.PodIP{{IP: "10.0.2.9"}}}
	rebooted := running
	rebooted.Conditions = []corev1.PodCondition{{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionFalse}}
	for name, c := range map[string]struct {
		change func(*corev1.Pod)
		// announced and withdrawn are the pod's addresses with the announcement, and after it.
		announced, withdrawn string
	}{
		"starting":                 {func(*corev1.Pod) {}, "10.0.2.7", ""},
		"reported by kubelet":      {func(p *corev1.Pod) { p.Status = running }, "10.0.2.9", "10.0.2.9"},
		"starting after a reboot":  {func(p *corev1.Pod) { p.Status = rebooted }, "10.0.2.7", "10.0.2.9"},
		"a later pod of that name": {func(p *corev1.Pod) { p.UID = "2" }, "", ""},
		"on another node":          {func(p *corev1.Pod) { p.Spec.NodeName = "c" }, "", ""},
	} {
		cluster, k := newCluster("self"), key{Namespace: "x", Name: "p"}
		announce := func(text string) {
			n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{podsAnnotation: text}}, Spec: corev1.NodeSpec{PodCIDRs: []string{"10.0.2.0/24"}}}
			cluster.setNodeObject(key{Name: "b"}, Options{}.readNode(n))
		}
		p := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "1"}, Spec: corev1.PodSpec{
			NodeName: "b", Containers: []corev1.Container{{Lifecycle: &corev1.Lifecycle{PostStart: &corev1.LifecycleHandler{}}}},
		}}
		c.change(p)
		announce(announcement)
		cluster.setPodObject(k, readPod(p))
		if got := cluster.pods[k].addrs; !slices.Equal(got, addrs(c.announced)) {
			t.Errorf("%s: the pod has %v, want %q", name, got, c.announced)
		}
		cluster.topologyChanged = false
		announce("no JSON")
		if got := cluster.pods[k].addrs; !slices.Equal(got, addrs(c.withdrawn)) || cluster.topologyChanged {
			t.Errorf("%s: withdrawn, the pod has %v, want %q; the routes are due: %t", name, got, c.withdrawn, cluster.topologyChanged)
		}
	}
}
