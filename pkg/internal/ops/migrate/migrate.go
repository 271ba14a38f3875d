// Package migrate folds a chain of the reference plugins into one gangway
// entry that behaves as the chain did.
package migrate

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// Result is a migrated file.
type Result struct {
	Data []byte
	// Notes says what was dropped, what could be better, and what will differ.
	Notes []string
}

// folded lists the plugins whose entries become gangway's.
var folded = []config.Role{config.RoleLoopback, config.RoleBridge, config.RoleFirewall, config.RolePortmap}

// Fold migrates f. A list stays a list and a single plugin a single plugin, so
// the file's name still fits. A file that is gangway's already comes back as it is.
func Fold(f *validate.File) (Result, error) {
	if err := f.Err(); err != nil {
		return Result{}, err
	}
	if len(f.Find(config.RoleGangway)) > 0 {
		if rest := slices.Concat(f.Find(config.RoleFirewall), f.Find(config.RolePortmap)); len(rest) > 0 {
			return Result{}, fmt.Errorf("%s uses gangway already, which does the work of %s; move that entry's keys into gangway's, and remove it", f.Path, rest[0].Type)
		}
		return Result{Data: f.Data, Notes: []string{"it uses gangway already; nothing to change"}}, nil
	}
	if len(f.Find(config.RoleBridge)) == 0 {
		return Result{}, fmt.Errorf("%s has no bridge entry to fold; leave it as it is, and use gangway install --drop-in "+
			"if it names or calls the reference plugins", f.Path)
	}
	if err := f.DropInErr(); err != nil {
		return Result{}, err
	}
	for _, role := range folded[1:] {
		if len(f.Find(role)) > 1 {
			return Result{}, fmt.Errorf("%s has more than one %s entry, and gangway does that work once; merge them first", f.Path, role)
		}
	}

	m := migration{file: f}
	if err := m.fold(); err != nil {
		return Result{}, err
	}
	var out bytes.Buffer
	if err := json.Indent(&out, []byte(m.document()), "", "  "); err != nil {
		return Result{}, fmt.Errorf("format the migrated %s: %w", f.Path, err)
	}
	out.WriteByte('\n')
	if err := refusals(f.Path, out.Bytes()); err != nil {
		return Result{}, err
	}
	return Result{Data: out.Bytes(), Notes: slices.Concat(m.dropped, m.kept, m.differences())}, nil
}

// refusals returns the values that the reference lets pass and gangway does not.
func refusals(path string, migrated []byte) error {
	var errs []error
	for _, finding := range validate.Check(path, migrated).Findings {
		if finding.Severity == validate.Error {
			errs = append(errs, fmt.Errorf("%s: once migrated, %s", path, finding.Message))
		}
	}
	return errors.Join(errs...)
}

// migration is the gangway entry in the making.
type migration struct {
	file *validate.File
	// entry holds all keys but these two, which several plugins add to.
	entry, capabilities, runtimeConfig object
	dropped, kept                      []string
}

// request returns the settings of the file's entry for role, or nil.
func (m *migration) request(role config.Role) *config.Request {
	if entries := m.file.Find(role); len(entries) > 0 {
		return entries[0].Request
	}
	return nil
}

func (m *migration) fold() error {
	m.entry.set("type", quote(string(config.RoleGangway)))
	var fixedAt, declaredAt []string
	for _, e := range m.file.Entries {
		if validate.TakesRuntimeLimits(e) {
			m.capabilities.set("bandwidth", "true")
			declaredAt = append(declaredAt, e.Type)
			m.drop(e.JSON, "gangway applies the runtime's bandwidth limits itself")
		}
		if !slices.Contains(folded, e.Role()) {
			continue
		}
		fixed, declared := len(m.runtimeConfig), len(m.capabilities)
		e.JSON.ForEach(func(key, value gjson.Result) bool {
			m.take(e, key, value)
			return true
		})
		if len(m.runtimeConfig) > fixed {
			fixedAt = append(fixedAt, e.Type)
		}
		if len(m.capabilities) > declared {
			declaredAt = append(declaredAt, e.Type)
		}
	}
	for _, fixed := range fixedAt {
		if i := slices.IndexFunc(declaredAt, func(t string) bool { return t != fixed }); i >= 0 {
			return fmt.Errorf("%s: in one entry, what the runtime sends for %s would replace the runtimeConfig written for %s; remove that runtimeConfig",
				m.file.Path, declaredAt[i], fixed)
		}
	}
	m.keepDefaults()
	return nil
}

func (m *migration) drop(v gjson.Result, why string) {
	m.dropped = append(m.dropped, fmt.Sprintf("dropped %s: %s", config.Path(m.file.Root, v.Index), why))
}

// ipamDepth reaches the keys of ipam.ranges[i][j].
const ipamDepth = 4

// take carries one of e's keys over, or says why not.
func (m *migration) take(e validate.Entry, key, value gjson.Result) {
	ignored := func(key, value gjson.Result) bool {
		found := slices.Contains(e.Ignored, key.Index) || slices.Contains(e.Ignored, value.Index)
		if found {
			m.drop(key, "the reference ignores it")
		}
		return found
	}
	keys := append(e.Role().Keys(), "capabilities", "runtimeConfig", "args", "type", "name", "cniVersion")
	i := slices.IndexFunc(keys, func(k string) bool { return strings.EqualFold(k, key.Str) })
	switch {
	case value.Type == gjson.Null:
	case i < 0:
		m.drop(key, "the reference ignores it")
	case keys[i] == "type" || keys[i] == "name" || keys[i] == "cniVersion":
	case keys[i] == "capabilities":
		m.takeRuntimeKeys(e, value, &m.capabilities, func(a, b string) bool { return a == b })
	case keys[i] == "runtimeConfig":
		m.takeRuntimeKeys(e, value, &m.runtimeConfig, strings.EqualFold)
	case m.pointless(e, keys[i], value) != "":
		m.drop(key, m.pointless(e, keys[i], value))
	default:
		m.entry.set(keys[i], without(value, ipamDepth, ignored))
	}
}

// pointless says why a key that e's plugin knows does not belong in gangway's
// entry, or returns "".
func (m *migration) pointless(e validate.Entry, key string, value gjson.Result) string {
	switch firewall := e.Request.Network.Firewall; key {
	case "ipMasqBackend":
		return "gangway masquerades in its own nftables table"
	case "externalSetMarkChain":
		return "gangway marks no packets"
	case "vlan", "vlanTrunk", "preserveDefaultVlan":
		if e.Request.Interface.VLANs.Native == 0 {
			return "it asks for nothing here"
		}
	case "backend":
		if e.Role() == config.RolePortmap {
			return "gangway publishes ports in its own nftables table"
		}
		if firewall.Backend == config.BackendAll {
			return "the reference takes that value for its default"
		}
	case "iptablesAdminChainName":
		if firewall.Backend == config.BackendFirewalld {
			return "the reference ignores it with firewalld"
		}
	case "args":
		if e.Role() != config.RoleBridge {
			return "the reference ignores it"
		}
		if layer2(e.Request) && config.Member(config.Member(value, "cni"), "ips").Exists() {
			m.entry.set(key, without(value, 2, func(k, _ gjson.Result) bool { return strings.EqualFold(k.Str, "ips") }))
			return "the reference ignores its ips without an ipam type; the rest is kept"
		}
	case "ipam":
		if layer2(e.Request) && len(value.Map()) > 0 {
			return "the reference ignores an ipam with no type"
		}
	}
	return ""
}

func layer2(req *config.Request) bool { return req.IPAM.LeaseDir == "" && req.IPAM.Delegate == nil }

// takeRuntimeKeys carries over the capabilities, or their values, that e's
// plugin obeys. gangway would obey the others too, which would be a change.
func (m *migration) takeRuntimeKeys(e validate.Entry, v gjson.Result, into *object, same func(a, b string) bool) {
	var obeyed []string
	why := "the reference " + e.Type + " ignores it"
	switch {
	case e.Role() == config.RolePortmap && layer2(m.request(config.RoleBridge)):
		why = "the reference portmap publishes nothing for a container with no address, and gangway would refuse the ports"
	case e.Role() == config.RolePortmap:
		obeyed = []string{"portMappings"}
	case e.Role() == config.RoleBridge && layer2(e.Request):
		obeyed = []string{"mac"}
	case e.Role() == config.RoleBridge:
		obeyed = []string{"mac", "ips", "ipRanges"}
	}
	v.ForEach(func(key, value gjson.Result) bool {
		forDelegate := e.Request.IPAM.Delegate != nil && !strings.EqualFold(key.Str, "portMappings") && !strings.EqualFold(key.Str, "dns")
		if forDelegate || slices.ContainsFunc(obeyed, func(k string) bool { return same(k, key.Str) }) {
			into.set(key.Str, value.Raw)
		} else {
			m.drop(value, why)
		}
		return true
	})
}

// document returns the whole file, with gangway's entry where bridge's was.
func (m *migration) document() string {
	entry := slices.Clone(m.entry[:1])
	if len(m.capabilities) > 0 {
		entry.set("capabilities", m.capabilities.String())
	}
	// ipam is the longest, so it reads best at the end.
	ipam := m.entry.index("ipam")
	entry = slices.Concat(entry, m.entry[1:ipam], m.entry[ipam+1:], m.entry[ipam:ipam+1])
	if len(m.runtimeConfig) > 0 {
		entry.set("runtimeConfig", m.runtimeConfig.String())
	}

	var document object
	if !m.file.IsList() {
		for _, key := range []string{"cniVersion", "name"} {
			if v := config.Member(m.file.Root, key); v.Exists() {
				document.set(key, v.Raw)
			}
		}
		return append(document, entry...).String()
	}
	var plugins []string
	for _, e := range m.file.Entries {
		if e.Role() == config.RoleBridge {
			plugins = append(plugins, entry.String())
		} else if !slices.Contains(folded, e.Role()) && !validate.TakesRuntimeLimits(e) {
			plugins = append(plugins, e.JSON.Raw)
		}
	}
	m.file.Root.ForEach(func(key, value gjson.Result) bool {
		document.set(key.Str, value.Raw)
		return true
	})
	document.set("plugins", array(plugins))
	return document.String()
}
