package rig

import "os"

// Enter returns a node for a network namespace that something else made on the
// host, such as /proc/<pid>/ns/net of a runtime's workload. The namespace then
// lasts until the host stops.
func (h *Host) Enter(name, path string) *Node {
	h.t.Helper()
	n := &Node{Name: name, t: h.t, machine: h.machine}
	h.MustDo(func() (err error) {
		n.net, err = os.Open(path)
		return err
	})
	h.own(closerFunc(n.release))
	return n
}
