package store

import (
	"net/netip"
	"time"
)

// DNS is how the cluster's jobs on this client look names up.
type DNS struct {
	// Resolvers are the client's, in order. Those that systemd-resolved asks stand for it.
	Resolvers []Resolver `json:"resolvers,omitempty"`
	// Off is when the agent stopped serving names. Jobs from before then still ask its address.
	Off time.Time `json:"off,omitzero"`
}

// Resolver is a name server that containers can be handed to.
type Resolver struct {
	Addr netip.Addr `json:"address"`
	// Local says that Addr is the client's own.
	Local bool `json:"local,omitzero"`
}

// Service is one of Nomad's, as the agent last heard it.
type Service struct {
	Namespace     string         `json:"namespace"`
	Name          string         `json:"name"`
	Registrations []Registration `json:"registrations,omitempty"`
}

// Registration is one allocation's share of a service. Address may be a host's name, or empty.
type Registration struct {
	Allocation string `json:"allocation"`
	Address    string `json:"address"`
	Port       uint16 `json:"port"`
}

const servicesPath = ClusterDir + "/services.json"

// LoadServices reads the services that this client's jobs have asked for.
func LoadServices() ([]Service, error) { return loadList[Service](servicesPath) }

// SaveServices writes them.
func SaveServices(all []Service) error { return saveList(servicesPath, all) }
