package store

import (
	"path/filepath"
	"strings"
)

// IsAllocation reports whether the container's ID has the form of a Nomad allocation's.
func (k Key) IsAllocation() bool {
	id := k.ContainerID
	return len(id) == 36 && strings.Count(id, "-") == 4 && strings.Trim(id, "0123456789abcdef-") == ""
}

// IsDockers reports whether dockerd made the namespace. It keeps them in a
// folder of its own, such as /var/run/docker/netns, each named by 12 hex digits.
func (s Sandbox) IsDockers() bool {
	dir, name := filepath.Dir(s.Path), filepath.Base(s.Path)
	return filepath.Base(dir) == "netns" && (strings.Contains(dir, "docker") || len(name) == 12 && strings.Trim(name, "0123456789abcdef") == "")
}

// InDocker reports whether gangway attached r for Nomad's Docker driver. Such an
// allocation outlives its namespace, since Docker makes it another.
func (r *Record) InDocker() bool { return r.OwnsLink() && r.IsAllocation() && r.Sandbox.IsDockers() }

// InDocker reads the records that are InDocker, with no lock. One that cannot be
// read is left out, as repair reports it.
func InDocker() ([]*Record, error) {
	names, err := Names()
	var records []*Record
	for name := range names {
		if r, err := Load(name); err == nil && r.InDocker() {
			records = append(records, r)
		}
	}
	return records, err
}
