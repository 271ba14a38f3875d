//go:build kernels

package kernels

import (
	"os"
	"slices"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/test/rig"
)

// bar keeps these modules, and no others, from loading.
func bar(t *testing.T, modules ...string) {
	t.Helper()
	wantNotLoaded(t, modules...)
	var text string
	for _, module := range modules {
		text += "install " + module + " /bin/false\n"
	}
	if err := os.WriteFile("/etc/modprobe.d/barred.conf", []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func wantNamed(t *testing.T, verb string, err error, texts ...string) {
	t.Helper()
	if rig.Code(err) != types.ErrPluginNotAvailable {
		t.Fatalf("%s: got code %d and %v, want code 50 and %q", verb, rig.Code(err), err, texts)
	}
	wantText(t, err.Error(), texts...)
}

// A module cannot be unloaded for sure, so one host gets its modules bit by bit.
func TestMissingModules(t *testing.T) {
	host := rig.NewHost(t, "host")
	web := host.Container("web")
	port := rig.Publish(8080, 80)
	stages := [][]string{{"nf_tables"}, {"bridge", "veth"}, {"nft_chain_nat", "nft_ct", "nft_fib_inet", "nft_masq", "nft_nat"}}
	for i, missing := range stages {
		bar(t, append(slices.Concat(stages[i:]...), "nf_conntrack_netlink", "xt_comment")...)
		_, err := web.Add(mynet, port)
		wantNamed(t, "ADD", err, missing...)
		wantNamed(t, "STATUS", host.Status(mynet), missing...)
		wantText(t, host.Gangway("doctor").String(), append(missing, "exit 1")...)
		web.MustDel(mynet)
	}

	t.Log("without nf_conntrack_netlink")
	bar(t, "nf_conntrack_netlink", "xt_comment")
	web.Serve(80)
	web.MustAdd(mynet, port)
	gone := attach(host, "gone", mynet, rig.Publish(8081, 80))
	host.ReachesAll(rig.Targets(8080, rig.Localhost4), "web")
	wantNamed(t, "STATUS", host.Status(mynet), "nf_conntrack_netlink")
	host.Diagnose().Want("fault", "modules", "nf_conntrack_netlink")
	web.MustDel(mynet)
	host.Sh("ip link del $(ls /sys/class/net/gw-mynet/brif)")
	gone.Destroy()
	wantText(t, host.MustGangway("gc"), "gone")
	_, err := web.Add(mynet, port) // the port has flows now
	wantNamed(t, "ADD", err, "nf_conntrack_netlink")

	t.Log("without xt_comment")
	bar(t, "xt_comment")
	lan := rig.NewLAN(t)
	lan.Internet.Serve(443)
	host = lan.Host("rhel")
	web = attach(host, "web", mynet, port)
	web.ReachesAll(lan.Internet.Port(443), "internet")
	lan.Router.ReachesAll(host.Port(8080), "web")
	web.MustCheck(mynet)
	host.Run("iptables", "-P", "FORWARD", "DROP")
	web.Blocked(rig.TCP(lan.Internet.IPv4, 443))
	_, err = host.Container("db").Add(mynet)
	wantNamed(t, "ADD", err, "xt_comment", `"backend": "none"`)
	host.Diagnose().Want("fault", "firewall-rules", "xt_comment")

	bar(t)
	host.MustGangway("repair")
	web.ReachesAll(lan.Internet.Port(443), "internet")
	if err := host.Status(mynet); err != nil {
		t.Errorf("STATUS with every module: %v", err)
	}
}
