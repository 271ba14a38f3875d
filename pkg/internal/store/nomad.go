package store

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
