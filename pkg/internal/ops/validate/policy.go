package validate

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
)

func isPolicyDir(dir string) bool { return filepath.Base(absolute(dir)) == filepath.Base(files.Dir) }

// holdsPolicies reports whether dir is for policies. In a repository it may have any name.
func holdsPolicies(dir string) bool {
	names, _ := ConfFiles(dir)
	conflist := func(name string) bool {
		f, err := Read(name)
		return err != nil || !f.isPolicy()
	}
	return isPolicyDir(dir) || len(names) > 0 && !slices.ContainsFunc(names, conflist)
}

// isPolicy tells a policy file from a conflist, even if it is not valid JSON.
func (f *File) isPolicy() bool {
	has := func(key string) bool { return bytes.Contains(f.Data, []byte(`"`+key+`"`)) }
	return isPolicyDir(filepath.Dir(f.Path)) || (has("policies") || has("select")) && !has("cniVersion") && !has("type")
}

// policyFiles lists the files that gangway reads in a folder of policies.
func policyFiles(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if files.IsPolicyFile(entry.Name()) {
			names = append(names, filepath.Join(dir, entry.Name()))
		}
	}
	return names, err
}

// unreadPolicies returns the files in a folder of policies that only look as if gangway read them.
func unreadPolicies(dir string) (unread []*File) {
	for _, fault := range files.Unread(dir) {
		unread = append(unread, &File{Path: fault.File, Findings: []Finding{{File: fault.File, Severity: Error, Message: fault.Message}}})
	}
	return unread
}

// checkPolicies replaces the findings of those of all that are policy files.
// They are checked together, and against the networks of the others.
func checkPolicies(all []*File) {
	var sources []files.Source
	var networks []string
	byPath := map[string]*File{}
	for _, f := range all {
		switch name := config.Member(f.Root, "name").Str; {
		case !f.isPolicy():
			if name != "" && !slices.Contains(networks, name) {
				networks = append(networks, name)
			}
		case isPolicyDir(filepath.Dir(f.Path)) && !files.IsPolicyFile(filepath.Base(f.Path)):
			f.Findings = []Finding{{File: f.Path, Severity: Note, Message: "gangway does not read this file; if it holds policies, end its name in .json"}}
			for _, unread := range unreadPolicies(filepath.Dir(f.Path)) {
				if unread.Path == filepath.Clean(f.Path) {
					f.Findings = unread.Findings
				}
			}
		case f.Data != nil:
			f.Findings, byPath[f.Path] = nil, f
			sources = append(sources, files.Source{Path: f.Path, Data: f.Data})
		}
	}
	if networks != nil {
		// Nomad's built-in bridge has no conflist to give.
		networks = append(networks, "nomad")
	}
	for _, fault := range files.Inspect(sources, networks) {
		finding := Finding{fault.File, fault.Line, fault.Column, Error, fault.Message}
		if fault.Warning {
			finding.Severity = Warning
		}
		byPath[fault.File].Findings = append(byPath[fault.File].Findings, finding)
	}
}
