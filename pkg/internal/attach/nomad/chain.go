package nomad

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// resultsDir is where libcni, which Nomad calls plugins through, keeps each ADD
// that succeeded until its DEL does. A plugin is sent only its own entry, so
// nothing else tells what the whole chain was.
const resultsDir = "/var/lib/cni/results"

// cachedAdd is one file of resultsDir.
type cachedAdd struct {
	kernel.Key
	NetworkName    string
	Config         []byte
	CNIArgs        [][2]string
	CapabilityArgs map[string]json.RawMessage
	Result         struct{ Interfaces []struct{ Sandbox string } }
}

func cachePath(network string, key kernel.Key) string {
	return filepath.Join(resultsDir, network+"-"+key.ContainerID+"-"+key.IfName)
}

func readCached(path string) (add cachedAdd, err error) {
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &add)
	}
	return add, err
}

// request returns all that Nomad's ADD asked of gangway for r, under whichever
// names, as one request. It fails if any other plugin had a part.
func request(r *store.Record) (*config.Request, error) {
	add, err := readCached(cachePath(r.Network.Name, r.Key))
	if err != nil {
		return nil, fmt.Errorf("only Nomad's copy of its ADD, in %s, tells which plugins it needs: %w", resultsDir, err)
	}
	return add.request(r.Parts)
}

// request merges the entries of a chain, of which gangway did the parts done.
func (add cachedAdd) request(done config.Parts) (*config.Request, error) {
	var whole *config.Request
	list := gjson.ParseBytes(add.Config)
	for _, entry := range config.Elements(config.Member(list, "plugins")) {
		role := config.Role(config.Member(entry, "type").Str)
		if role == config.RoleLoopback { // Docker has brought lo up
			continue
		}
		other := fmt.Errorf("its chain has the plugin %q, which only Nomad can run again", role)
		if role.Parts() == 0 || role.Parts().Has(config.PartLink) != (whole == nil) {
			return nil, other
		}
		part, err := config.Parse(role, add.stdin(list, entry), add.args())
		switch {
		case err != nil:
			return nil, fmt.Errorf("its ADD is no longer valid: %w", err)
		case role == config.RolePortmap && len(part.Ports) == 0: // which does nothing
		case done&role.Parts() != role.Parts():
			return nil, other
		case whole == nil:
			whole = part
		default:
			whole.Network = whole.Network.Merge(part.Network)
			if role == config.RolePortmap {
				whole.Ports, whole.TakeOverHostPorts = part.Ports, part.TakeOverHostPorts
			}
		}
		done &^= role.Parts()
	}
	if whole == nil {
		return nil, errors.New("its chain has no plugin that makes a link")
	}
	return whole, nil
}

// stdin returns what libcni sent to one entry of list.
func (add cachedAdd) stdin(list, entry gjson.Result) []byte {
	granted := map[string]json.RawMessage{}
	for name, value := range add.CapabilityArgs {
		if config.Member(config.Member(entry, "capabilities"), name).Bool() {
			granted[name] = value
		}
	}
	keys := map[string]any{}
	for key, value := range entry.Map() {
		keys[key] = json.RawMessage(value.Raw)
	}
	keys["name"], keys["cniVersion"] = config.Member(list, "name").Str, config.Member(list, "cniVersion").Str
	if len(granted) > 0 {
		keys["runtimeConfig"] = granted
	}
	text, _ := json.Marshal(keys) // if the entry is not JSON, the parser says so
	return text
}

func (add cachedAdd) args() string {
	var pairs []string
	for _, pair := range add.CNIArgs {
		pairs = append(pairs, pair[0]+"="+pair[1])
	}
	return strings.Join(pairs, ";")
}

// sandbox returns the path of the namespace that Nomad had attached, or "".
func (add cachedAdd) sandbox() string {
	for _, i := range add.Result.Interfaces {
		if i.Sandbox != "" {
			return i.Sandbox
		}
	}
	return ""
}

// addedInDocker returns the ADDs into Docker's namespaces that have had no DEL,
// whether or not gangway has their records.
func addedInDocker() (adds []cachedAdd) {
	paths, _ := filepath.Glob(cachePath("*", kernel.Key{ContainerID: "????????-????-????-????-????????????", IfName: "*"}))
	for _, path := range paths {
		add, _ := readCached(path) // one that is unreadable names no namespace
		if add.IfName != "lo" && (kernel.Sandbox{Path: add.sandbox()}).IsDockers() {
			adds = append(adds, add)
		}
	}
	return adds
}
