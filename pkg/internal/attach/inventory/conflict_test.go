package inventory

import (
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestUnyielding(t *testing.T) {
	var root unix.Stat_t
	if err := unix.Stat("/", &root); err != nil {
		t.Fatal(err)
	}
	for _, tc := range []struct {
		name     string
		parts    config.Parts
		sandbox  store.Sandbox
		standing Standing
		detach   bool
	}{
		{"running", config.AllParts, store.Sandbox{Path: "/", Inode: root.Ino}, Firm, false},
		{"its namespace unmounted", config.AllParts, store.Sandbox{Path: "/", Inode: root.Ino + 1}, Ending, true},
		{"its record rebuilt", config.AllParts, store.Sandbox{}, Ending, true},
		{"on another plugin's link", config.PartPorts, store.Sandbox{}, Firm, true},
	} {
		c := Unyielding(&store.Record{Key: store.Key{ContainerID: "web"}, Parts: tc.parts, Sandbox: tc.sandbox}, "it is held by", "pick another")
		if c.Standing != tc.standing || c.Holder != nil || strings.Contains(c.Refusal.Error(), "gangway detach web") != tc.detach {
			t.Errorf("%s: got %+v", tc.name, c)
		}
	}
}
