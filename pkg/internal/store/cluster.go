package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// ClusterDir holds a Nomad cluster as the agent last heard it. It is in several
// files, so that an ADD reads none that grows with the cluster.
const ClusterDir = RecordDir + "/cluster"

// MemberPath is the file of this client's Member.
const MemberPath = ClusterDir + "/member.json"

const (
	clientsPath    = ClusterDir + "/clients.json"
	allocationsDir = ClusterDir + "/allocations"
	freedPath      = ClusterDir + "/freed.json"
)

// Member is this client's place in the cluster.
type Member struct {
	Format int `json:"format"`
	Claim
	// Ranges hold every client's subnets.
	Ranges []netip.Prefix `json:"ranges,omitempty"`
	// TunnelPort is the UDP port of the tunnel between the clients.
	TunnelPort uint16 `json:"tunnelPort,omitzero"`
	// Entry is gangway's entry in the cluster's conflist, with the list's name and version.
	Entry json.RawMessage `json:"entry,omitempty"`
	// Bridge says that Nomad's own bridge network joins the cluster.
	Bridge bool `json:"bridge,omitzero"`
	// DNS is nil if no job here has been given the agent as its name server.
	DNS *DNS `json:"dns,omitempty"`
	// Policies are the Variables of policy as they were when last valid, by path.
	Policies map[string]PolicyVariable `json:"policies,omitempty"`
}

// PolicyVariable is one version of a Variable, each of whose items is a policy file.
type PolicyVariable struct {
	Index uint64            `json:"index"`
	Items map[string]string `json:"items"`
}

// Claim says whose some subnets are.
type Claim struct {
	// ID is drawn by the agent. It outlasts Nomad's own node ID.
	ID string `json:"id"`
	// Subnets has one of each family, IPv4 first.
	Subnets []netip.Prefix `json:"subnets,omitempty"`
	// Origin, MAC and Addrs tell the machine that made the claim from a copy of its disk.
	Origin kernel.Origin `json:"origin"`
	MAC    string        `json:"mac,omitzero"`
	// Addrs has the preferred address of each family first.
	Addrs []netip.Addr `json:"addresses"`
}

// Key names c by its first subnet, in a form that suits a file and a Variable.
func (c Claim) Key() string {
	return strings.NewReplacer(".", "-", ":", "-").Replace(c.Subnets[0].Addr().String())
}

// Client is a machine of the cluster.
type Client struct {
	Claim
	Name string `json:"name"`
	// Since is when it last booted or changed address. Of two with one address, the later has it.
	Since time.Time `json:"since"`
	// Refused are the machines that have taken its ID while it ran.
	Refused []kernel.Origin `json:"refused,omitempty"`
}

// Allocation is what other clients know of an attachment.
type Allocation struct {
	ID       string          `json:"id"`
	Network  string          `json:"network"`
	Workload config.Workload `json:"workload,omitzero"`
	Addrs    []netip.Addr    `json:"addresses"`
	Ports    kernel.Ports    `json:"ports,omitempty"`
}

// Freed is an address that an attachment has given up.
type Freed struct {
	Addr     netip.Addr      `json:"address"`
	Network  string          `json:"network"`
	Workload config.Workload `json:"workload,omitzero"`
	Time     time.Time       `json:"time"`
}

// LoadMember returns nil on a host that is in no cluster.
func LoadMember() (*Member, error) {
	m := &Member{}
	switch err := readJSON(MemberPath, m, &m.Format, Format); {
	case errors.Is(err, ErrMissing):
		return nil, nil
	case errors.Is(err, ErrTorn):
		return nil, fmt.Errorf("%s: %w", MemberPath, err)
	case err != nil:
		return nil, err
	}
	return m, nil
}

// Save replaces the file in one step, and syncs it, since it holds the policies for the next boot.
func (m Member) Save() error {
	m.Format = Format
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return atomicfile.File{Data: data, Mode: 0o600}.Write(MemberPath)
}

// list is a file that holds a list. One that is missing or torn is empty, which opens nothing.
type list[T any] struct {
	Format int `json:"format"`
	Items  []T `json:"items"`
}

func loadList[T any](path string) ([]T, error) {
	var l list[T]
	if err := readJSON(path, &l, &l.Format, Format); Lost(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return l.Items, nil
}

func saveList[T any](path string, items []T) error {
	if len(items) == 0 {
		return remove(path)
	}
	return writeJSON(path, list[T]{Format, items})
}

// LoadClients reads the other clients, oldest first.
func LoadClients() ([]Client, error) { return loadList[Client](clientsPath) }

// SaveClients writes the other clients, and removes the allocations of any more.
func SaveClients(clients []Client) error {
	errs, kept := saveList(clientsPath, clients), map[string]bool{}
	for _, c := range clients {
		kept[allocationsPath(c.Key())] = true
	}
	files, _ := os.ReadDir(allocationsDir) // it may be missing
	for _, file := range files {
		if path := filepath.Join(allocationsDir, file.Name()); !kept[path] {
			errs = errors.Join(errs, remove(path))
		}
	}
	return errs
}

func allocationsPath(key string) string { return filepath.Join(allocationsDir, key+recordSuffix) }

// LoadAllocations reads those of the client that has a key.
func LoadAllocations(key string) ([]Allocation, error) {
	return loadList[Allocation](allocationsPath(key))
}

// SaveAllocations writes those of the client that has a key.
func SaveAllocations(key string, all []Allocation) error { return saveList(allocationsPath(key), all) }

// LoadFreed reads the addresses that this client's attachments have given up, oldest first.
func LoadFreed() ([]Freed, error) { return loadList[Freed](freedPath) }

// SaveFreed writes them.
func SaveFreed(freed []Freed) error { return saveList(freedPath, freed) }
