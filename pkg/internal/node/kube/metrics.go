package kube

import (
	"sync/atomic"

	"github.com/gangway-cni/gangway/pkg/internal/ops/metrics"
)

// figures are set by the loop, and read by whoever asks for metrics.
type figures struct{ nodes, pods, policies, foreignPods atomic.Int64 }

func (f *figures) count(c *cluster) {
	f.nodes.Store(int64(len(c.nodes)))
	f.pods.Store(int64(len(c.pods)))
	f.policies.Store(int64(len(c.policies)))
}

func (a *agent) collect(page *metrics.Page) {
	f := &a.figures
	objects := page.Metric("agent_objects", metrics.Gauge, "Objects that the agent holds.")
	objects.Add(float64(f.nodes.Load()), "kind", "node")
	objects.Add(float64(f.pods.Load()), "kind", "pod")
	objects.Add(float64(f.policies.Load()), "kind", "networkpolicy")
	page.Metric("agent_foreign_pods", metrics.Gauge, "Pods on this node that another network plugin attached.").Add(float64(f.foreignPods.Load()))
	a.mesh.Collect(page)
}
