package inventory

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

func TestUnyielding(t *testing.T) {
	var root unix.Stat_t
	if err := unix.Stat("/", &root); err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct {
		name     string
		parts    config.Parts
		sandbox  state.Sandbox
		standing Standing
		detach   bool
	}{
		{"running", config.AllParts, state.Sandbox{Path: "/", Inode: root.Ino}, Firm, false},
		{"its namespace unmounted", config.AllParts, state.Sandbox{Path: "/", Inode: root.Ino + 1}, Ending, true},
		{"its record rebuilt", config.AllParts, state.Sandbox{}, Ending, true},
		{"on another plugin's link", config.PartPorts, state.Sandbox{}, Firm, true},
	} {
		c := Unyielding(&state.Record{Key: state.Key{ContainerID: "web"}, Parts: tc.parts, Sandbox: tc.sandbox}, "it is held by", "pick another")
		if c.Standing != tc.standing || c.Holder != nil || strings.Contains(c.Refusal.Error(), "gangway detach web") != tc.detach {
			t.Errorf("%s: got %+v", tc.name, c)
		}
	}
}
