package validate

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

// Paths checks files, and the files in folders that runtimes would load, each
// alone and against the others. Policy files may be among them. What cannot be read is a file with one finding.
func Paths(paths []string) []*File {
	var files, unread []*File
	seen := map[string]bool{}
	for _, path := range paths {
		names := []string{path}
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			dir, list := filepath.Clean(path), ConfFiles
			var skipped []*File
			if holdsPolicies(dir) {
				list, skipped = policyFiles, unreadPolicies(dir)
			}
			unread = append(unread, skipped...)
			if names, err = list(dir); err != nil {
				files = append(files, unreadable(dir, err))
			} else if len(names)+len(skipped) == 0 {
				files = append(files, emptyFolder(dir))
			}
		}
		for _, name := range names {
			if seen[absolute(name)] {
				continue
			}
			seen[absolute(name)] = true
			f, err := Read(name)
			if err != nil {
				f = unreadable(name, err)
			}
			for _, earlier := range files {
				f.collisions(earlier)
			}
			f.sort()
			files = append(files, f)
		}
	}
	checkPolicies(files)
	return append(files, unread...)
}

func emptyFolder(dir string) *File {
	if isPolicyDir(dir) {
		return &File{Path: dir, Findings: []Finding{{File: dir, Severity: Note, Message: "the folder has no policy file, so every workload is open"}}}
	}
	return unreadable(dir, errors.New("the folder has no .conflist, .conf or .json file"))
}

func absolute(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		return abs
	}
	return path
}

func unreadable(path string, err error) *File {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return &File{Path: path, Findings: []Finding{{File: path, Severity: Error, Message: err.Error() + "; check the path and who may read it"}}}
}

// Loaded reports whether runtimes load a file of this name.
func Loaded(path string) bool { return slices.Contains(extensions, filepath.Ext(path)) }

// ConfFiles lists what runtimes load from dir, or would but for its case.
func ConfFiles(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		loaded := Loaded(strings.ToLower(entry.Name()))
		if loaded && (entry.Type().IsRegular() || entry.Type()&fs.ModeSymlink != 0) {
			names = append(names, filepath.Join(dir, entry.Name()))
		}
	}
	return names, err
}

// ReadDirs returns the files that runtimes load from dirs, valid or not, as far as they can be read.
func ReadDirs(dirs []string) (files []*File) {
	for _, dir := range dirs {
		paths, _ := ConfFiles(dir) // a host has the folders of its own runtime alone
		for _, path := range paths {
			if file, err := Read(path); err == nil && Loaded(path) {
				files = append(files, file)
			}
		}
	}
	return files
}

// collisions reports what f claims that other has claimed.
func (f *File) collisions(other *File) {
	if name := config.Member(f.Root, "name"); name.Str != "" && name.Str == config.Member(other.Root, "name").Str {
		// In two folders, that is one network given to two runtimes.
		if filepath.Dir(absolute(f.Path)) == filepath.Dir(absolute(other.Path)) {
			f.addf(Warning, name.Index, "name %s is also that of %s, and a runtime uses only one of them; rename or remove one", config.Show(name), other.Path)
		}
		return
	}
	for _, mine := range f.Entries {
		for _, theirs := range other.Entries {
			if mine.Request != nil && theirs.Request != nil {
				f.entryCollisions(mine, theirs.Request, other.Path)
			}
		}
	}
}

func (f *File) entryCollisions(e Entry, theirs *config.Request, path string) {
	bridge := e.Request.Network.Bridge
	shared := bridge == theirs.Network.Bridge
	if shared && bridge != "" {
		f.addf(Warning, max(e.JSON.Index, config.Member(e.JSON, "bridge").Index),
			`bridge %q is also that of network %q in %s, so their containers share one segment; give each network its own "bridge"`,
			bridge, theirs.Network.Name, path)
	}
	others := slices.Concat(theirs.IPAM.Ranges...)
	for _, r := range slices.Concat(e.Request.IPAM.Ranges...) {
		// Networks on one segment may split a subnet between them.
		i := slices.IndexFunc(others, func(o config.Range) bool { return r.Overlaps(o) || !shared && r.Subnet.Overlaps(o.Subnet) })
		if i >= 0 && len(f.Findings) < maxFindings {
			f.addf(Error, subnetOffset(e, r), "subnet %s overlaps %s of network %q in %s; give each network a subnet of its own",
				r.Subnet, others[i].Subnet, theirs.Network.Name, path)
		}
	}
}

// subnetOffset finds where e writes r's subnet.
func subnetOffset(e Entry, r config.Range) int {
	ipam := config.Member(e.JSON, "ipam")
	holders := []gjson.Result{ipam}
	for _, set := range config.Elements(config.Member(ipam, "ranges")) {
		holders = append(holders, config.Elements(set)...)
	}
	for _, holder := range holders {
		v := config.Member(holder, "subnet")
		if subnet, err := netip.ParsePrefix(v.Str); err == nil && subnet.Masked() == r.Subnet {
			return v.Index
		}
	}
	return e.JSON.Index
}
