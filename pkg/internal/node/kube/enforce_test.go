package kube

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/test/rig"
)

// A limitedPod may connect only to pods, and has open connections to two on another node.
type limitedPod struct {
	t             *testing.T
	host          *rig.Host
	cluster       *cluster
	deleted, kept *rig.Conn
}

// newLimitedPod returns the enforcer too, which has allowed both connections.
func newLimitedPod(t *testing.T) (*limitedPod, *enforcer) {
	lan := rig.NewLAN(t)
	p := &limitedPod{t: t, host: lan.Host("host"), cluster: newCluster("self")}
	client := p.host.Container("client")
	client.MustAdd(rig.Conflist(networkName, `"ipam": {"ranges": [[{"subnet": "172.22.0.0/24"}], [{"subnet": "fd00:22::/64"}]]}`), rig.Pod("x", "client"))
	p.cluster.addPod("x", "client", "self", "")
	name := key{Namespace: "x", Name: "own"}
	p.cluster.setPolicy(name, parsePolicy(t, name, "policyTypes: [Ingress, Egress]\negress: [{to: [{podSelector: {}}]}]"))
	dial := func(name string) *rig.Conn {
		server := lan.Client(name)
		server.Serve(80)
		p.cluster.addPod("x", name, "other", fmt.Sprint(server.IPv4, " ", server.IPv6))
		return client.Dial(rig.UDP(server.IPv4, 80))
	}
	p.deleted, p.kept = dial("deleted"), dial("kept")
	e := p.startEnforcer()
	if _, err := p.deleted.Ask(10 * time.Second); err != nil {
		t.Fatal(err)
	}
	p.cluster.setPod(key{Namespace: "x", Name: "deleted"}, nil)
	return p, e
}

// startEnforcer does what an agent does as it starts.
func (p *limitedPod) startEnforcer() (e *enforcer) {
	p.host.MustDo(func() error {
		reader, err := ruleset.Open()
		if err != nil {
			return err
		}
		p.t.Cleanup(reader.Close)
		links, err := link.Open()
		if err != nil {
			return err
		}
		p.t.Cleanup(links.Close)
		tables := nat.New(reader)
		p.t.Cleanup(tables.Close)
		e = newEnforcer(p.cluster, tables, links)
		return errors.Join(e.sync(), e.trust())
	})
	return e
}

func (p *limitedPod) wantCut() {
	p.t.Helper()
	if _, err := p.deleted.Ask(200 * time.Millisecond); err == nil {
		p.t.Error("the connection to the deleted pod goes on")
	}
	if _, err := p.kept.Ask(10 * time.Second); err != nil {
		p.t.Errorf("the other pod does not answer: %v", err)
	}
}

// A pod that was deleted by force runs on, and a busy flow is back in conntrack at once.
func TestADeletedPodLosesItsBusyConnection(t *testing.T) {
	p, e := newLimitedPod(t)
	busy, stop := context.WithTimeout(t.Context(), 10*time.Second)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for ; busy.Err() == nil; time.Sleep(100 * time.Microsecond) {
			_, _ = p.deleted.Ask(5 * time.Millisecond) // only the packets matter
		}
	}()
	err := p.host.Do(e.sync)
	stop()
	<-stopped
	if err != nil {
		t.Fatal(err)
	}
	p.wantCut()
}

// The next agent finds the tables right, and has never heard of the pod.
func TestAnAgentIsKilledBeforeItEndsADeletedPodsFlows(t *testing.T) {
	p, e := newLimitedPod(t)
	p.host.MustDo(func() error { return e.write(e.refresh(e.attachments)) })
	p.startEnforcer()
	p.wantCut()
}
