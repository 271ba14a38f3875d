package nomad

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

func TestOnlyAChainThatIsAllGangwayIsTakenAgain(t *testing.T) {
	const (
		gangway  = `{"type": "gangway", "capabilities": {"portMappings": true}, "ipam": {"subnet": "10.1.0.0/24"}}`
		bridge   = `{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`
		loopback = `{"type": "loopback"}`
		firewall = `{"type": "firewall"}`
		portmap  = `{"type": "portmap", "capabilities": {"portMappings": true}}`
		noPorts  = config.AllParts &^ config.PartPorts
	)
	for name, tc := range map[string]struct {
		chain   []string
		done    config.Parts
		ports   int
		refusal string
	}{
		"gangway":                 {chain: []string{gangway}, done: config.AllParts, ports: 1},
		"Nomad's bridge":          {chain: []string{loopback, bridge, firewall, portmap}, done: config.AllParts, ports: 1},
		"a portmap with no ports": {chain: []string{bridge, firewall, `{"type": "portmap"}`}, done: noPorts},
		"the reference's portmap": {chain: []string{bridge, firewall, portmap}, done: noPorts, refusal: `"portmap"`},
		"a second portmap":        {chain: []string{gangway, portmap}, done: config.AllParts, refusal: `"portmap"`},
		"a mesh":                  {chain: []string{bridge, firewall, portmap, `{"type": "consul-cni"}`}, done: config.AllParts, refusal: `"consul-cni"`},
		"a plugin before":         {chain: []string{`{"type": "macvlan"}`, gangway}, done: config.AllParts, refusal: `"macvlan"`},
		"no link":                 {chain: []string{loopback}, done: config.AllParts, refusal: "no plugin"},
		"an entry that went bad":  {chain: []string{`{"type": "gangway", "mtu": 1, "ipam": {}}`}, done: config.AllParts, refusal: "mtu"},
	} {
		add := cachedAdd{
			Config:         []byte(`{"cniVersion": "1.0.0", "name": "net", "plugins": [` + strings.Join(tc.chain, ",") + `]}`),
			CNIArgs:        [][2]string{{"NOMAD_NAMESPACE", "dev"}, {"NOMAD_JOB_ID", "web"}},
			CapabilityArgs: map[string]json.RawMessage{"portMappings": []byte(`[{"HostPort": 80, "ContainerPort": 80, "Protocol": "tcp"}]`)},
		}
		request, err := add.request(tc.done)
		switch {
		case tc.refusal != "":
			if err == nil || !strings.Contains(err.Error(), tc.refusal) {
				t.Errorf("%s: got %v, want a refusal that names %s", name, err, tc.refusal)
			}
		case err != nil:
			t.Errorf("%s: %v", name, err)
		case request.Network.Parts != tc.done || len(request.Ports) != tc.ports || request.Workload.Namespace != "dev":
			t.Errorf("%s: got %+v", name, request)
		}
	}
}
