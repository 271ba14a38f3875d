package test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"

	"github.com/gangway-cni/gangway/test/rig"
)

// runExample publishes two containers on an example's network, on a host that
// drops forwarded traffic, and checks their egress and their ports.
func runExample(t *testing.T, file string, check func(host *rig.Host, web, db *rig.Container)) {
	t.Helper()
	t.Parallel()
	lan := rig.NewLAN(t)
	host, laptop := lan.Host("host"), lan.Client("laptop")
	host.DropForward()
	lan.Internet.Serve(443)
	conflist := rig.Example(t, file)
	web, db := host.Container("web"), host.Container("db")
	for i, c := range []*rig.Container{web, db} {
		c.Serve(80)
		c.MustAdd(conflist, rig.Publish(8080+i, 80))
		for family := range c.Addrs() {
			c.ReachesAll(rig.Targets(443, lan.Internet.Addrs()[family]), "internet")
			laptop.ReachesAll(rig.Targets(8080+i, host.Addrs()[family]), c.Name)
		}
	}
	check(host, web, db)
	web.MustDel(conflist)
	db.MustDel(conflist)
	if left := host.Snapshot().Matching("link vethg", "type ifb", "file /var/lib/cni/networks/"); len(left) > 0 {
		t.Errorf("left after DEL:\n%s", left)
	}
}

func TestExampleDualStack(t *testing.T) {
	runExample(t, "dual-stack.conflist", func(_ *rig.Host, web, db *rig.Container) {
		web.ReachesAll(rig.Targets(80, db.IPv4, db.IPv6), "db")
	})
}

func TestExampleIsolated(t *testing.T) {
	runExample(t, "isolated.conflist", func(host *rig.Host, web, db *rig.Container) {
		host.ReachesAll(db.Port(80), "db")
		web.Blocked(db.Port(80)...)
	})
}

func TestExampleBandwidth(t *testing.T) {
	runExample(t, "bandwidth.conflist", func(host *rig.Host, _, _ *rig.Container) {
		queues := host.Run("tc", "qdisc")
		if strings.Count(queues, "rate 100Mbit") != 2 || strings.Count(queues, "rate 20Mbit") != 2 {
			t.Errorf("want both limits on both containers, got:\n%s", queues)
		}
	})
}

// Files of one name are one network, whose subnet and admin chain each ADD would change.
func TestExamplesHaveNamesOfTheirOwn(t *testing.T) {
	paths, _ := filepath.Glob(rig.Path(t, "conflist-examples", "*.conflist"))
	files := map[string]string{}
	for _, path := range paths {
		list, err := libcni.NetworkConfFromFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if other, taken := files[list.Name]; taken {
			t.Errorf("%s and %s are both network %s", other, path, list.Name)
		}
		files[list.Name] = path
	}
	if len(files) == 0 {
		t.Error("found no example")
	}
}
