package validate

import (
	"encoding/json"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// maxEntries is far more plugins than any chain has.
const maxEntries = 64

var (
	// listKeys are read by the runtime, which, unlike plugins, minds their case.
	listKeys = []string{"cniVersion", "cniVersions", "name", "plugins", "disableCheck", "disableGC", "loadOnlyInlinedPlugins"}

	// extensions are those of the files that runtimes load.
	extensions = []string{".conflist", ".conf", ".json"}

	addressKeys = []string{"subnet", "rangeStart", "rangeEnd", "gateway", "ranges", "routes", "dataDir", "resolvConf", "dst", "gw", "nameservers", "search"}

	ownTypes = []string{"gangway", "bridge", "firewall", "portmap", "loopback"}
	// ipamUsers are the other reference plugins that hand their ipam on unchanged.
	ipamUsers = []string{"ptp", "macvlan", "ipvlan", "vlan", "host-device", "tap", "dummy"}
)

// list checks what the runtime reads, and then each plugin's entry.
func (f *File) list() {
	ext := filepath.Ext(f.Path)
	single := !f.IsList() && config.Member(f.Root, "type").Exists()
	switch {
	case ext != strings.ToLower(ext) && slices.Contains(extensions, strings.ToLower(ext)):
		f.addf(Warning, f.Root.Index, "runtimes do not load a file that ends in %s; end its name in %s", ext, strings.ToLower(ext))
	case ext != "" && !slices.Contains(extensions, ext):
		f.addf(Note, f.Root.Index, "runtimes do not load a file of this name; to use it, end it in .conflist, or .conf for a single plugin")
	case single && ext == ".conflist":
		f.addf(Error, f.Root.Index, `a .conflist needs a list; put the plugin's keys in "plugins": [{...}], or name the file .conf`)
	case f.IsList() && (ext == ".conf" || ext == ".json"):
		f.addf(Error, f.Root.Index, "runtimes read a %s file as one plugin, but this is a list; name it .conflist", ext)
	}
	f.identity()
	f.version()
	if single {
		f.entry(f.Root)
		return
	}

	f.Root.ForEach(func(key, value gjson.Result) bool {
		f.listKey(key, value)
		return len(f.Findings) < maxFindings
	})
	plugins := config.Member(f.Root, "plugins")
	switch entries := config.Elements(plugins); {
	case !plugins.Exists() && f.hasPluginFolder():
		f.addf(Note, f.Root.Index, "the plugins are in a folder, which older runtimes do not read; they were not checked")
	case len(entries) == 0 || len(entries) > maxEntries:
		f.addf(Error, max(plugins.Index, f.Root.Index), `plugins must be a list of 1 to %d entries; write "plugins": [{"type": "gangway", ...}]`, maxEntries)
	default:
		for _, v := range entries {
			f.entry(v)
		}
	}
}

// identity checks the name and the version, which runtimes mind whatever the
// plugins are. They are all that can be wrong with an entry that has no keys.
func (f *File) identity() {
	_, faults := config.Inspect(config.RolePortmap, f.Root, gjson.Parse("{}"))
	for _, fault := range faults {
		f.addf(Error, fault.Offset, "%s", fault.Message)
	}
}

func (f *File) hasPluginFolder() bool {
	name := config.Member(f.Root, "name").Str
	files, _ := ConfFiles(filepath.Join(filepath.Dir(f.Path), name))
	return filepath.IsLocal(name) && len(files) > 0
}

func (f *File) listKey(key, value gjson.Result) {
	meant := config.NearMiss(key.Str, listKeys)
	switch {
	case key.Str == "cniVersions":
		notVersion := func(v gjson.Result) bool { return v.Str == "" || strings.Trim(v.Str, "0123456789.") != "" }
		if !value.IsArray() || slices.ContainsFunc(config.Elements(value), notVersion) {
			f.addf(Error, value.Index, `cniVersions %s is not a list of versions; write one such as ["1.0.0", "1.1.0"]`, config.Show(value))
		}
	case key.Str == "cniVersion":
		if value.Type == gjson.Null {
			f.addf(Error, value.Index, `cniVersion is null, which runtimes reject; write "1.0.0"`)
		}
	case key.Str == "name" || key.Str == "plugins" || isRemark(key.Str):
	case key.Str == "args" && !config.Member(value, "cni").Exists():
		// podman keeps a network's labels and options here.
	case key.Str == meant:
		if !value.IsBool() && !strings.EqualFold(value.Str, "true") && !strings.EqualFold(value.Str, "false") {
			f.addf(Error, value.Index, "%s %s has the wrong type; write true or false", key.Str, config.Show(value))
		}
	case strings.EqualFold(key.Str, meant):
		f.addf(Error, key.Index, "runtimes do not find %s, since outside plugins they mind a key's case; write %q", config.Show(key), meant)
	case meant != "":
		f.addf(Warning, key.Index, "%s is not a key of a conflist; did you mean %q?", config.Show(key), meant)
	default:
		f.addf(strayKey(key.Str), key.Index, "%s is not a key of a conflist, and no plugin sees it; move it into an entry of plugins, or remove it", config.Show(key))
	}
}

// strayKey rates a key that nothing reads. If it is like one of the plugins'
// keys, its author meant that one. Any other may be for another program.
func strayKey(key string) Severity {
	known := slices.Concat(config.RoleGangway.Keys(), config.Capabilities, addressKeys, []string{"capabilities", "runtimeConfig", "args"})
	if config.NearMiss(key, known) != "" {
		return Warning
	}
	return Note
}

// isRemark reports whether key is one of the ways to put a comment in JSON.
func isRemark(key string) bool {
	return key == "comment" || key == "description" || key != "" && strings.ContainsAny(key[:1], "_/#$")
}

func (f *File) version() {
	switch v := config.Member(f.Root, "cniVersion"); {
	case v.Str == "1.1.0":
		f.addf(Note, v.Index, `cniVersion "1.1.0" is refused by older runtimes, such as Nomad 1.6 and containerd 1.6; `+
			`write "1.0.0", and in a conflist offer both with "cniVersions": ["1.0.0", "1.1.0"]`)
	case !v.Exists() || v.Raw == `""`:
		severity := Note
		if len(config.Elements(config.Member(f.Root, "plugins"))) > 1 {
			severity = Warning
		}
		f.addf(severity, f.Root.Index, `cniVersion is missing, which means 0.1.0: no CHECK, and no result for a later plugin; add "cniVersion": "1.0.0"`)
	}
}

func (f *File) entry(v gjson.Result) {
	e := Entry{Type: config.Member(v, "type").Str, JSON: v}
	delegate := config.Member(v, "delegate")
	before := len(f.Findings)
	switch {
	case e.Type == "":
		f.addf(Error, v.Index, `the entry names no plugin; write it as {"type": "gangway", ...}`)
	case strings.Contains(e.Type, "/"):
		kind := config.Member(v, "type")
		f.addf(Error, kind.Index, "type %s is a path, which runtimes reject; write %q", config.Show(kind), filepath.Base(e.Type))
	case slices.Contains(ownTypes, e.Type):
		f.inspect(&e, e.Role(), func(config.Fault) bool { return true })
		f.capabilities(v)
	case slices.Contains(ipamUsers, e.Type) && config.Member(config.Member(v, "ipam"), "type").Str == string(config.RoleHostLocal):
		ipam := config.Member(v, "ipam")
		f.inspect(&e, config.RoleHostLocal, func(fault config.Fault) bool {
			return !fault.Ignored() || within(ipam, fault.Offset)
		})
	case e.Type == "flannel" && slices.Contains([]string{"", "bridge"}, config.Member(delegate, "type").Str):
		// flannel fills in the rest before it calls bridge.
		f.inspect(&Entry{JSON: delegate}, config.RoleBridge, func(fault config.Fault) bool { return fault.Code == types.ErrUnsupportedField })
	case config.NearMiss(e.Type, ownTypes) != "":
		kind := config.Member(v, "type")
		f.addf(Warning, kind.Index, "type %s must be a plugin's exact file name; did you mean %q?", config.Show(kind), config.NearMiss(e.Type, ownTypes))
	}
	if !slices.ContainsFunc(f.Findings[before:], isError) {
		f.commonKeys(v)
	}
	f.Entries = append(f.Entries, e)
}

// commonKeys decodes an entry as the runtime does, whatever its plugin.
func (f *File) commonKeys(entry gjson.Result) {
	err := json.Unmarshal([]byte(entry.Raw), new(types.PluginConf))
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		at := entry.Index + int(wrong.Offset) - 1
		f.addf(Error, at, "%s has the wrong type (%s), which runtimes reject; correct or remove it", config.Path(f.Root, at), wrong.Value)
	}
}

// inspect runs the plugin's parser on e and reports the faults that are wanted.
func (f *File) inspect(e *Entry, role config.Role, wanted func(config.Fault) bool) {
	var faults []config.Fault
	e.Request, faults = config.Inspect(role, f.Root, e.JSON)
	for _, fault := range faults {
		if !wanted(fault) {
			continue
		}
		severity := Error
		switch {
		case fault.Ignored():
			e.Ignored = append(e.Ignored, fault.Offset)
			if isRemark(gjson.Parse(f.text[fault.Offset:]).Str) {
				continue
			}
			severity = f.rateIgnored(*e, fault.Offset)
		case role != config.RoleGangway:
			f.lacks = append(f.lacks, f.finding(Error, fault.Offset, fault.Message))
			if fault.Code == types.ErrUnsupportedField {
				severity = Note // the reference has it
			}
		}
		f.addf(severity, fault.Offset, "%s", fault.Message)
	}
}

// rateIgnored rates the key or value at offset, which e's plugin does not read.
func (f *File) rateIgnored(e Entry, offset int) Severity {
	word := gjson.Parse(f.text[offset:])
	isKey := strings.HasPrefix(strings.TrimSpace(f.text[offset+len(word.Raw):]), ":")
	switch {
	case !isKey:
		return Warning
	case within(config.Member(e.JSON, "capabilities"), offset) && config.NearMiss(word.Str, config.Capabilities) == "":
		return Note // the runtime has nothing of that name to send
	case e.Role() == config.RoleGangway:
		return Warning
	default:
		return strayKey(word.Str)
	}
}

func within(v gjson.Result, offset int) bool { return v.Index <= offset && offset < v.Index+len(v.Raw) }

// capabilities reports names that the runtime, which minds their case, will not match.
func (f *File) capabilities(entry gjson.Result) {
	config.Member(entry, "capabilities").ForEach(func(key, _ gjson.Result) bool {
		meant := config.NearMiss(key.Str, config.Capabilities)
		if meant != key.Str && strings.EqualFold(meant, key.Str) {
			f.addf(Warning, key.Index, "runtimes do not find the capability %s, since they mind its case; write %q", config.Show(key), meant)
		}
		return len(f.Findings) < maxFindings
	})
}
