package model

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// host is a state and its facts, which a test changes as ADD and DEL would.
type host struct {
	t *testing.T
	State
	Facts
	leases map[string]map[netip.Addr]store.Lease
	adds   int
}

func newHost(t *testing.T) *host {
	return &host{
		t: t, State: State{Whole: true}, leases: map[string]map[netip.Addr]store.Lease{},
		Facts: Facts{Links: map[string]Link{}, Presence: map[string]Presence{}, Ruled: map[string]bool{}},
	}
}

const (
	subnetA = `"name": "a", "ipam": {"subnet": "10.1.0.0/24"}`
	subnetB = `"name": "b", "ipam": {"subnet": "10.2.0.0/24"}`
	port80  = `, "runtimeConfig": {"portMappings": [{"hostPort": 80, "containerPort": 80}]}`
	// forLAN is what a conflist must write out to be on a bridge with an uplink.
	forLAN = `, "bridge": "br0", "isGateway": false, "ipMasq": false, "ingressPolicy": "open"`
)

// request returns a container's ADD, and reads its vicinity. id may end in /<interface>.
func (h *host) request(id, keys string) Request {
	h.t.Helper()
	parsed, err := config.Parse(config.RoleGangway, []byte(`{"cniVersion": "1.0.0", `+keys+`}`), "")
	must(h.t, err)
	id, ifName, _ := strings.Cut(id, "/")
	key := kernel.Key{ContainerID: id, IfName: cmp.Or(ifName, "eth0")}
	h.adds++
	r := Request{Request: parsed, Record: &store.Record{
		Attachment: kernel.Attachment{Key: key, Name: key.Name(), Network: parsed.Network, Ports: kernel.FoldPorts(parsed.Ports), MAC: fmt.Sprintf("02:00:00:00:00:%02x", h.adds)},
		Parts:      config.AllParts, LeaseDir: parsed.IPAM.LeaseDir, Created: time.Unix(int64(h.adds), 0), Sandbox: kernel.Sandbox{Path: "/ns"},
	}}

	h.Leases = Leases{Taken: store.Listing{}, Cursors: make([]netip.Addr, len(parsed.IPAM.Ranges)), Holders: h.leases[parsed.IPAM.LeaseDir], Suffice: true}
	for addr := range h.Leases.Holders {
		h.Leases.Taken[addr.String()] = true
	}
	h.Ports = map[nat.Slot]nat.Element{}
	for _, other := range h.Records {
		for _, e := range nat.PortElements(&other.Attachment) {
			if slices.ContainsFunc(r.WantedPorts(), func(want nat.Element) bool { return want.Slot == e.Slot }) {
				h.Ports[e.Slot] = e
			}
		}
	}
	return r
}

// add admits a container, which must meet no conflict.
func (h *host) add(id, keys string) *store.Record {
	h.t.Helper()
	admitted, conflicts := Admit(h.State, h.Facts, h.request(id, keys))
	if len(conflicts) > 0 {
		h.t.Fatalf("ADD of %s: %v", id, conflicts[0].Refusal)
	}
	r := admitted.Record
	h.Records = append(slices.DeleteFunc(h.Records, func(old *store.Record) bool { return old.Name == r.Name }), r)
	h.Networks, h.Presence[r.Name] = admitted.Networks, Presence{Life: Alive, Mounted: true}
	if h.Links[r.Network.Bridge].Type == "" {
		h.Links[r.Network.Bridge] = Link{Type: "bridge", Made: true}
	}
	for _, gateway := range admitted.Gateways {
		h.Undo.NoteGateway(r.Network, gateway)
	}
	if h.leases[r.LeaseDir] == nil {
		h.leases[r.LeaseDir] = map[netip.Addr]store.Lease{}
	}
	for _, addr := range kernel.Addrs(r.Addresses) {
		h.leases[r.LeaseDir][addr] = store.Lease(r.ContainerID + "\r\n" + r.IfName)
	}
	return r
}

func (h *host) kill(r *store.Record) { h.Presence[r.Name] = Presence{Life: Dead} }

func (h *host) render() Host { return Render(h.State, h.Facts) }

// rules lists the comments of the rules in a chain of any table.
func (h *host) rules(chain string) (comments []string) {
	for _, table := range h.render().Tables {
		for _, c := range table.Chains {
			for _, r := range c.Rules {
				if c.Name == chain {
					comments = append(comments, r.Comment())
				}
			}
		}
	}
	return comments
}
