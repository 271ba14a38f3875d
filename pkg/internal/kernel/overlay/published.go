package overlay

import (
	"net/netip"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// These files tell the plugin's commands, which cannot ask the agent, which routes
// the host should have and which peers answer.
const (
	routesFile = kernel.RunDir + "/routes.json"
	peersFile  = kernel.RunDir + "/peers.json"
)

// Cause is the likely reason why a peer's pods are out of reach. Its values are a metric's label.
type Cause string

// The causes. The first three can keep the host from having a route.
const (
	SubnetClash  Cause = "subnet-clash"
	NoAddress    Cause = "no-address"
	SameAddress  Cause = "same-address"
	NoAnswer     Cause = "no-answer"
	NAT          Cause = "nat"
	TunnelPort   Cause = "tunnel-port"
	PodAddresses Cause = "pod-addresses"
	NoRouter     Cause = "no-router"
	PathMTU      Cause = "mtu"
)

// Loss is a subnet that does not answer probes.
type Loss struct {
	Node   string       `json:"node"`
	Subnet netip.Prefix `json:"subnet"`
	Via    netip.Addr   `json:"via"`
	Cause  Cause        `json:"cause"`
	// Symptom is what the probes showed, and Remedy the likely cause and its cure.
	Symptom string `json:"symptom"`
	Remedy  string `json:"remedy"`
}

// Peers is what the agent's probes have found.
type Peers struct {
	Time time.Time `json:"time"`
	// Tunnel is where this node takes the tunnel's packets.
	Tunnel netip.AddrPort `json:"tunnel"`
	// Answering and Lost count subnets. One that has not been probed yet is in neither.
	Answering int `json:"answering"`
	Lost      int `json:"lost"`
	// Losses has the first of the lost subnets, by node.
	Losses []Loss `json:"losses"`
}

// PeersLifetime is how long Peers hold. The agent publishes them more often than that.
const PeersLifetime = 30 * time.Second

// Publish leaves p for Probed.
func (p Peers) Publish() error { return atomicfile.WriteJSON(peersFile, p) }

// Probed returns what the agent has published, and false if no agent is probing.
func Probed() (p Peers, current bool, err error) {
	found, err := atomicfile.ReadJSON(peersFile, &p)
	if !found || time.Since(p.Time) > PeersLifetime {
		return Peers{}, false, err
	}
	return p, true, nil
}

// Wanted returns the routes of the last Apply in this boot, and whether there was one.
func Wanted() (routes []Route, synced bool, err error) {
	synced, err = atomicfile.ReadJSON(routesFile, &routes)
	return routes, synced, err
}
