package test

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/gangway-cni/gangway/test/rig"
)

const ownSamples = "testdata/conflists"

var samples = flag.String("conflists", ownSamples, "a folder of conflists to give to both gangway and the reference plugins")

// eachSample calls visit with conflists of the shapes that people use.
func eachSample(t *testing.T, visit func(name, text string)) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(*samples, "*.conf*"))
	if len(paths) == 0 {
		t.Fatalf("%s has no conflists", *samples)
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		visit(filepath.Base(path), string(text))
	}
}

// unusable ends a test whose conflist gives nothing to compare with. That is a
// failure, unless the conflist came from -conflists.
func unusable(t *testing.T, format string, args ...any) {
	t.Helper()
	if *samples == ownSamples {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// runnable returns a file as a list, which a .conf is not, without the later
// entries whose plugins are not at hand.
func runnable(t *testing.T, name, text string) string {
	t.Helper()
	if filepath.Ext(name) == ".conf" {
		conf, err := libcni.NetworkPluginConfFromBytes([]byte(text))
		if err != nil {
			unusable(t, "no runtime loads it: %v", err)
		}
		return rig.Chain(conf.Network.CNIVersion, conf.Network.Name, text)
	}
	list, err := libcni.NetworkConfFromBytes([]byte(text))
	if err != nil {
		unusable(t, "no runtime loads it: %v", err)
	}
	var entries []string
	for _, plugin := range list.Plugins {
		_, err := os.Stat(filepath.Join(rig.ReferenceDir(t), plugin.Network.Type))
		if err == nil {
			entries = append(entries, string(plugin.Bytes))
		} else if plugin.Network.IPAM.Type != "" || plugin == list.Plugins[0] {
			unusable(t, "its link is made by %s, which is not at hand", plugin.Network.Type)
		} else {
			t.Logf("left out %s, which is not at hand", plugin.Network.Type)
		}
	}
	return rig.Chain(list.CNIVersion, list.Name, entries...)
}
