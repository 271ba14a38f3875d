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
	faults := misplaced(dir)
	for _, path := range visible(dir) {
		name := filepath.Base(path)
		if IsPolicyFile(name) {
			continue
		}
		remedy := "write it as JSON, and end its name in .json"
		found := find(path, deepest, looksLikePolicy)
		if found != path {
			remedy = "gangway reads no subfolder, so move it to " + dir
		}
		if found != "" {
			faults = append(faults, notRead(found, remedy))
		}
	}
	return faults
}

// misplaced returns a fault for each policy beside Dir, or in a folder beside it. Once Dir
// has a file, its author knows the place, and those may be its sources.
func misplaced(dir string) (faults []Fault) {
	if abs, _ := filepath.Abs(dir); abs != Dir || len(Read(Dir)) > 0 {
		return nil
	}
	for _, path := range visible(filepath.Dir(Dir)) {
		if path == Dir {
			continue
		}
		if found := find(path, deepest, namesPolicies); found != "" {
			faults = append(faults, notRead(found, "move it to "+Dir))
		}
	}
	return faults
}

func notRead(path, remedy string) Fault {
	return Fault{File: path, Message: "looks like policy, but is not read, so nothing in it is enforced; " + remedy + ", or remove it"}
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

// find returns the first file at or below path that fits, or "".
func find(path string, depth int, fits func(path string) bool) string {
	if fits(path) {
		return path
	}
	if depth == 0 {
		return ""
	}
	for _, inner := range visible(path) {
		if found := find(inner, depth-1, fits); found != "" {
			return found
		}
	}
	return ""
}

func looksLikePolicy(path string) bool {
	endings := strings.Split(strings.ToLower(filepath.Base(path)), ".")[1:]
	return slices.ContainsFunc(endings, func(ending string) bool { return slices.Contains(formats, ending) }) || namesPolicies(path)
}

func namesPolicies(path string) bool {
	data, _ := readFile(path)
	return bytes.Contains(data, []byte(`"policies"`)) || bytes.Contains(data, []byte("policies:"))
}
