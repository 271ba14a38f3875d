package rig

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Adopt returns the network namespace under /run/netns that has the IPv4
// address addr, so that a workload of a real runtime can serve and probe.
func (h *Host) Adopt(name string, addr netip.Addr) *Node {
	h.t.Helper()
	var paths []string
	h.MustDo(func() (err error) {
		paths, err = filepath.Glob("/run/netns/*")
		return err
	})
	// Another workload's namespace may go at any moment, so a failure is no match.
	i := slices.IndexFunc(paths, func(path string) bool {
		addrs := h.Try("nsenter", "--net="+path, "ip", "-4", "address").Stdout
		return strings.Contains(addrs, fmt.Sprintf("inet %s/", addr))
	})
	if i < 0 {
		h.t.Fatalf("%s: no namespace under /run/netns has %s", h.Name, addr)
	}
	n := h.Enter(name, paths[i])
	n.IPv4 = addr
	return n
}

// Enter returns a node for a network namespace that something else made on the
// host, such as /proc/<pid>/ns/net of a runtime's workload. The namespace then
// lasts until Release, or until the host stops.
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

// Release closes an adopted node's servers and lets go of its namespace, which
// would otherwise outlive the workload.
func (n *Node) Release() { n.release() }
