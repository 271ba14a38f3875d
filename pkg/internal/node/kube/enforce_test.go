package kube

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

// A pod that was deleted by force runs on, and a busy flow is back in conntrack at once.
func TestADeletedPodLosesItsBusyConnection(t *testing.T) {
	lan := rig.NewLAN(t)
	host, c := lan.Host("host"), newCluster("self")
	client := host.Container("client")
	client.MustAdd(rig.Conflist(networkName, `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`), rig.Pod("x", "client"))
	c.addPod("x", "client", "self", "")
	name := key{Namespace: "x", Name: "own"}
	c.setPolicy(name, parsePolicy(t, name, "policyTypes: [Ingress, Egress]\negress: [{to: [{podSelector: {}}]}]"))
	dial := func(name string) *rig.Conn {
		server := lan.Client(name)
		server.Serve(80)
		c.addPod("x", name, "other", fmt.Sprint(server.IPv4, " ", server.IPv6))
		return client.Dial(rig.UDP(server.IPv4, 80))
	}
	deleted, kept := dial("deleted"), dial("kept")

	var e *enforcer
	host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		t.Cleanup(reader.Close)
		links, err := link.Open()
		if err != nil {
			return err
		}
		t.Cleanup(links.Close)
		tables := nat.New(reader)
		t.Cleanup(tables.Close)
		e = newEnforcer(c, tables, links)
		return e.sync()
	})
	if _, err := deleted.Ask(10 * time.Second); err != nil {
		t.Fatal(err)
	}

	busy, stop := context.WithTimeout(t.Context(), 10*time.Second)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for ; busy.Err() == nil; time.Sleep(100 * time.Microsecond) {
			_, _ = deleted.Ask(5 * time.Millisecond) // only the packets matter
		}
	}()
	c.setPod(key{Namespace: "x", Name: "deleted"}, nil)
	err := host.Do(e.sync)
	stop()
	<-stopped
	if err != nil {
		t.Fatal(err)
	}
	if _, err := deleted.Ask(200 * time.Millisecond); err == nil {
		t.Error("the connection to the deleted pod goes on")
	}
	if _, err := kept.Ask(10 * time.Second); err != nil {
		t.Errorf("the other pod does not answer: %v", err)
	}
}
