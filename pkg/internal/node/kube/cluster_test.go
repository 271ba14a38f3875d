package kube

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
)

func parseEach[T any](text string, parse func(string) T) (all []T) {
	for word := range strings.FieldsSeq(text) {
		all = append(all, parse(word))
	}
	return all
}

func addrs(text string) []netip.Addr      { return parseEach(text, netip.MustParseAddr) }
func prefixes(text string) []netip.Prefix { return parseEach(text, netip.MustParsePrefix) }

func (c *cluster) addNode(name, addresses, subnets string) {
	c.setNode(key{Name: name}, &node{addrs: addrs(addresses), subnets: prefixes(subnets)})
}

// addPod labels the pod app=<its name>. A later pod is newer.
func (c *cluster) addPod(namespace, name, node, addresses string) key {
	k := key{Namespace: namespace, Name: name}
	c.setPod(k, &pod{node: node, created: time.Unix(int64(len(c.pods)), 0), labels: labels.Set{"app": name}, addrs: addrs(addresses)})
	return k
}

func TestTopology(t *testing.T) {
	c := newCluster("self")
	want := func(changed bool, text string) {
		t.Helper()
		if c.topologyChanged != changed {
			t.Errorf("topologyChanged is %t", c.topologyChanged)
		}
		c.topologyChanged = false
		topology, err := c.topology()
		var peers [][]any
		for _, peer := range topology.Peers {
			peers = append(peers, []any{peer.Name, peer.Addrs, peer.Subnets})
		}
		got := fmt.Sprint(peers, topology.Strays)
		if err != nil && !strings.Contains(err.Error(), text) || err == nil && got != text {
			t.Errorf("got %s, %v; want %s", got, err, text)
		}
	}
	want(false, "the cluster has no node self")
	c.addNode("self", "192.0.2.1", "")
	want(true, "--allocate-node-cidrs")
	c.addNode("self", "192.0.2.1", "10.0.1.0/24")
	c.addNode("unborn", "", "10.0.9.0/24")
	c.addNode("b", "192.0.2.2", "10.0.2.0/24")
	want(true, "[[b [192.0.2.2] [10.0.2.0/24]]] []")

	c.addNode("b", "192.0.2.2", "10.0.2.0/24")
	old := c.addPod("x", "old", "b", "10.0.2.5")
	want(false, "[[b [192.0.2.2] [10.0.2.0/24]]] []")

	t.Log("b is deleted and registered again, and its pod is in reach throughout")
	c.setNode(key{Name: "b"}, nil)
	want(true, "[[b [192.0.2.2] [10.0.2.5/32]]] []")
	c.addNode("b", "", "10.0.3.0/24")
	want(true, "[[b [192.0.2.2] [10.0.2.5/32]]] []")
	c.addNode("b", "192.0.2.3", "10.0.3.0/24")
	want(true, "[[b [192.0.2.3] [10.0.3.0/24 10.0.2.5/32]]] []")
	c.setPod(old, nil)
	want(true, "[[b [192.0.2.3] [10.0.3.0/24]]] []")

	t.Log("no pod's status draws a node's address, or this node's subnet, away")
	c.addPod("x", "odd", "b", "192.0.2.1 10.0.1.7 127.0.0.1")
	c.addPod("x", "own", "self", "10.0.7.7")
	want(true, "[[b [192.0.2.3] [10.0.3.0/24]]] [10.0.7.7/32]")
	c.setNode(key{Name: "b"}, nil)
	want(true, "[] [10.0.7.7/32]")

	t.Log("a node with no CIDR is admitted, and its pods are left to other routes")
	c.addNode("virtual", "192.0.2.9", "")
	want(true, "[[virtual [192.0.2.9] []]] [10.0.7.7/32]")
	c.addPod("x", "elsewhere", "virtual", "172.16.0.1")
	want(false, "[[virtual [192.0.2.9] []]] [10.0.7.7/32]")
}

func TestConflistOfALargeClusterIsValid(t *testing.T) {
	c := newCluster("n0")
	for i := range 5000 {
		c.addNode(fmt.Sprint("n", i), fmt.Sprintf("172.16.%d.%d 2001:db8::%x", i/80, i%80*3, i*3+1), fmt.Sprintf("10.%d.%d.0/24 fd00:0:0:%x::/64", i/128, i%128*2, i*2))
	}
	topology, err := c.topology()
	if err != nil {
		t.Fatal(err)
	}
	m := mesh.New(mesh.Options{})
	m.Set(topology)
	network, _ := m.Network() // which lacks only the MTU
	file, err := newEntry(topology.Self.Subnets, network).conflist()
	if err != nil || len(file.Data) > 4096 {
		t.Errorf("got %v for\n%s", err, file.Data)
	}
}

func TestOnlyAConflistThatWouldWinIsRefused(t *testing.T) {
	for name, refused := range map[string]bool{
		"10-flannel.conflist": true, "05-cilium.conf": true, "00-multus.json": true,
		"10-flannel.conflist.bak": false, "99-loopback.conf": false, conflistName: false,
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o644); err != nil {
			t.Fatal(err)
		}
		if err := refuseOtherConflist(dir); (err != nil) != refused {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
