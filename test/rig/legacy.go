package rig

import (
	"os/exec"
	"path/filepath"
)

// UseLegacyIptables makes the host's iptables the legacy one until it reboots.
func (h *Host) UseLegacyIptables() {
	h.t.Helper()
	resolve := func(name string) string {
		path, err := exec.LookPath(name)
		if err == nil {
			path, err = filepath.EvalSymlinks(path)
		}
		if err != nil {
			h.t.Fatal(err)
		}
		return path
	}
	h.Sh("nft flush ruleset")
	folder := filepath.Dir(resolve("iptables-legacy"))
	h.Sh(`mkdir /run/sbin /run/real; mount --bind %[1]s /run/real; cp -a /run/real/xtables-* /run/sbin/
		for f in /run/real/*; do [ -e /run/sbin/${f##*/} ] || ln -s $f /run/sbin/; done
		for f in iptables ip6tables; do for s in "" -save -restore; do ln -sf xtables-legacy-multi /run/sbin/$f$s; done; done
		mount --bind /run/sbin %[1]s`, folder)
	h.Sh("iptables --version | grep legacy")
	h.DropForward()
}
