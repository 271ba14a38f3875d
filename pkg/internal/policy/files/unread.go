package files

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// deepest bounds the search of subfolders, whose links may form a loop.
const deepest = 4

var (
	// setAside holds the endings of backups, of what package managers leave, and of prose.
	setAside = strings.Fields(`.bak .backup .old .orig .rej .save .swp .swo .tmp .disabled .off .example .sample .md .rst
		.dpkg-old .dpkg-new .dpkg-dist .dpkg-bak .dpkg-tmp .ucf-old .rpmsave .rpmnew .rpmorig .pacsave .pacnew`)
	// formats holds the endings of configuration and of its templates.
	formats = strings.Fields("json jsonc json5 jsonnet yaml yml toml hcl j2 jinja jinja2 tmpl tpl ctmpl tftpl erb")
)

// Unread returns a fault for each file in dir, or below it, that looks like policy
// and is not read. Its author would think that it is enforced.
func Unread(dir string) []Fault {
	var faults []Fault
	for _, path := range visible(dir) {
		name := filepath.Base(path)
		if IsPolicyFile(name) {
			continue
		}
		remedy := "write it as JSON, and end its name in .json"
		found := findPolicy(path, deepest)
		if found != path {
			remedy = "gangway reads no subfolder, so move it to " + dir
		}
		if found != "" {
			faults = append(faults, Fault{File: found, Message: "looks like policy, but is not read, so nothing in it is enforced; " + remedy + ", or remove it"})
		}
	}
	return faults
}

// visible returns the paths in dir that are neither hidden nor set aside.
func visible(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir) // Read reports a folder that cannot be read
	for _, entry := range entries {
		name := strings.ToLower(entry.Name())
		hidden := strings.IndexAny(name, ".#") == 0
		backup := strings.HasSuffix(name, "~") || slices.Contains(setAside, filepath.Ext(strings.TrimRight(name, ".-_0123456789")))
		if !hidden && !backup && !strings.HasPrefix(name, "readme") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// findPolicy returns the first file at or below path that looks like policy, or "".
func findPolicy(path string, depth int) string {
	if looksLikePolicy(path) {
		return path
	}
	if depth == 0 {
		return ""
	}
	for _, inner := range visible(path) {
		if found := findPolicy(inner, depth-1); found != "" {
			return found
		}
	}
	return ""
}

func looksLikePolicy(path string) bool {
	endings := strings.Split(strings.ToLower(filepath.Base(path)), ".")[1:]
	if slices.ContainsFunc(endings, func(ending string) bool { return slices.Contains(formats, ending) }) {
		return true
	}
	data, _ := readFile(path)
	return bytes.Contains(data, []byte(`"policies"`)) || bytes.Contains(data, []byte("policies:"))
}
