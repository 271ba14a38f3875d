package nomad

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/node/mesh"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

const (
	conflistName = "gangway-cluster.conflist"
	cniVersion   = "1.0.0"
)

// entry is gangway's entry in the conflist.
type entry struct {
	// CNIVersion and Name are set only in the member's copy, which has no list around it.
	CNIVersion    string          `json:"cniVersion,omitzero"`
	Name          string          `json:"name,omitzero"`
	Type          string          `json:"type"`
	Capabilities  map[string]bool `json:"capabilities"`
	Bridge        string          `json:"bridge"`
	AdminChain    string          `json:"iptablesAdminChainName"`
	RepairOnCheck bool            `json:"repairOnCheck"`
	// SpoofCheck is always on, since a policy on another client may go by the address.
	SpoofCheck bool `json:"ipspoofchk"`
	mesh.Network
	IPAM struct {
		Ranges     [][]ipamRange `json:"ranges"`
		ResolvConf string        `json:"resolvConf"`
	} `json:"ipam"`
}

type ipamRange struct {
	Subnet netip.Prefix `json:"subnet"`
}

func (a *agent) newEntry() (e entry, err error) {
	e = entry{
		Type: "gangway", Capabilities: map[string]bool{"portMappings": true, "ips": true},
		Bridge: model.ClusterBridge, AdminChain: "NOMAD-ADMIN", RepairOnCheck: true, SpoofCheck: true,
	}
	e.IPAM.ResolvConf = "/etc/resolv.conf"
	for _, subnet := range a.member.Subnets {
		e.IPAM.Ranges = append(e.IPAM.Ranges, []ipamRange{{subnet}})
	}
	e.Network, err = a.mesh.Network()
	// The whole range, so that no job is masqueraded on its way to a client that is new.
	e.ClusterCIDRs, e.IngressCIDRs = a.member.Ranges, slices.Concat(e.IngressCIDRs, a.strays)
	return e, err
}

// syncNetwork sets the network up, and then lets jobs onto it.
func (a *agent) syncNetwork() error {
	if a.member.Subnets == nil {
		return errors.New("this client has no subnet")
	}
	view, err := attach.With((*attach.Host).Peek)
	if err != nil {
		return err
	}
	// Jobs that were on one bridge go on reaching each other while some of them have moved.
	if a.strays = nil; a.Bridge {
		a.strays = earlierSubnets(view)
	}
	a.syncNodes()
	e, err := a.newEntry()
	if err != nil {
		return err
	}
	list, err := json.MarshalIndent(map[string]any{"cniVersion": cniVersion, "name": model.ClusterNetwork, "plugins": []entry{e}}, "", "  ")
	if err != nil {
		return err
	}
	file := validate.Check(conflistName, append(list, '\n'))
	if err := file.Err(); err != nil {
		return err
	}
	joined := slices.ContainsFunc(view.Networks, func(n *kernel.Network) bool { return n.Name == model.NomadNetwork && n.Bridge == model.ClusterBridge })
	if err := setUp(*file.Entries[0].Request, joined); err != nil {
		return err
	}
	e.CNIVersion, e.Name = cniVersion, model.ClusterNetwork
	a.member.Entry, a.member.Bridge = encoded(e), a.Bridge
	if err := a.saveMember(); err != nil {
		return err
	}
	return a.installConflist(file)
}

// setUp gives the client the bridge and rules of the cluster's network. joined says that
// Nomad's own network is on that bridge too, and must keep the same settings.
func setUp(request config.Request, joined bool) error {
	request.Interface.IPSpoofCheck = false // which is each job's own
	return onHost(func(h *attach.Host) error {
		if _, err := h.SetUp(&request); err != nil || !joined {
			return err
		}
		request.Network.Name = model.NomadNetwork
		_, err := h.SetUp(&request)
		return err
	})
}

func (a *agent) installConflist(file *validate.File) error {
	path := filepath.Join(a.ConfDir, conflistName)
	old, _ := os.ReadFile(path)
	if bytes.Equal(old, file.Data) {
		return nil
	}
	slog.Info("writing the conflist", "path", path)
	if old == nil {
		a.unannounced = true
		a.loop.Request(taskAnnounce)
	}
	return install.AgentConflist(a.ConfDir, conflistName, file.Data)
}
