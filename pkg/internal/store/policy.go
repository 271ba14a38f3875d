package store

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"

	"github.com/gangway-cni/gangway/pkg/internal/atomicfile"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// policyPath holds the policy files as they were when they were last valid. It
// outlasts a reboot, so that a typo leaves the host neither open nor offline.
const policyPath = RecordDir + "/policy.json"

// PolicyFile is one of the policy files in force.
type PolicyFile struct {
	Path string `json:"path"`
	Text string `json:"text"`
}

type policyCopy struct {
	Format int          `json:"format"`
	Files  []PolicyFile `json:"files"`
}

// oldPolicyPath is where release 0.2.0 kept the copy.
func oldPolicyPath(origin kernel.Origin) string {
	return fmt.Sprintf("%s/policy-%d.json", RunDir, origin.Netns)
}

// LoadPolicyFiles reads the copy of the policy files in force.
func LoadPolicyFiles(origin kernel.Origin) ([]PolicyFile, error) {
	var c policyCopy
	err := readJSON(oldPolicyPath(origin), &c, &c.Format, Format)
	if Lost(err) {
		err = readJSON(policyPath, &c, &c.Format, Format)
	}
	return c.Files, err
}

// SavePolicyFiles replaces the copy in one step, unless it has those files already.
func SavePolicyFiles(origin kernel.Origin, files []PolicyFile) error {
	data, err := json.Marshal(policyCopy{Format, files})
	if have, _ := os.ReadFile(policyPath); len(files) == 0 {
		err = remove(policyPath)
	} else if err == nil && !bytes.Equal(have, data) {
		err = atomicfile.File{Data: data, Mode: 0o600}.Write(policyPath)
	}
	if err != nil {
		return fmt.Errorf("keep a copy of the policy files: %w", err)
	}
	return remove(oldPolicyPath(origin))
}
