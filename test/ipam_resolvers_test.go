package test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

const resolvedStub = "nameserver 127.0.0.53\noptions edns0 trust-ad\nsearch lan\n"

func TestResolversThatAContainerCanReach(t *testing.T) {
	t.Parallel()
	const upstream = "nameserver 192.0.2.1\nnameserver fe80::1%2\nnameserver 2001:db8:1::1\nsearch lan corp\n"
	for name, tc := range map[string]struct{ file, upstream, want string }{
		"systemd-resolved":        {resolvedStub, upstream, "{[192.0.2.1 2001:db8:1::1]  [lan corp] [edns0]}"},
		"saved on Windows":        {"\ufeffnameserver 127.0.0.53\r\n", upstream, "{[192.0.2.1 2001:db8:1::1]  [lan corp] []}"},
		"a second server":         {"nameserver 127.0.0.53\nnameserver ::1\nnameserver 192.0.2.9\n", upstream, "{[192.0.2.9]  [] []}"},
		"another local server":    {"nameserver 127.0.0.1\nnameserver ::ffff:127.0.0.1\nnameserver 0.0.0.0\n", upstream, "{[]  [] []}"},
		"resolved knows of none":  {resolvedStub, "nameserver 127.0.0.1\n", "{[]  [lan] [edns0]}"},
		"resolved is not running": {resolvedStub, "", "{[]  [lan] [edns0]}"},
		"no file":                 {"", "", "{[]  [] []}"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host := rig.NewHost(t, "host")
			host.HideInEtc("resolv.conf")
			host.Sh("ln -s /run/resolv.conf /etc/resolv.conf")
			for path, text := range map[string]string{"/run/resolv.conf": tc.file, "/run/systemd/resolve/resolv.conf": tc.upstream} {
				if text != "" {
					host.WriteFile(path, text)
				}
			}
			syslog := host.Syslog()
			dns := host.Container("web").MustAdd(rig.Example(t, "nomad.conflist")).DNS
			if got := fmt.Sprint(dns); got != tc.want {
				t.Errorf("dns is %s, want %s", got, tc.want)
			}
			if len(dns.Nameservers) > 0 {
				host.Diagnose().WantNone()
				return
			}
			host.Diagnose().Want("note", "dns", "container web", "/etc/resolv.conf")
			rig.Eventually(t, kernelPatience, func() error {
				if said := strings.Join(syslog(), ""); !strings.Contains(said, "no name server") {
					return fmt.Errorf("syslog has %q", said)
				}
				return nil
			})
		})
	}
}

func TestResolversUnderTheNamesAreTheFiles(t *testing.T) {
	s := newNamesSite(t)
	s.host.WriteFile("/run/resolv.conf", resolvedStub)
	conflist := chainOf(strings.Replace(bridgeEntry, `"ranges"`, `"resolvConf": "/run/resolv.conf", "ranges"`, 1))
	wantText(t, fmt.Sprint(s.host.Container("web").MustAdd(conflist).DNS), "127.0.0.53")
}

func TestResolversFromAMistypedPath(t *testing.T) {
	s := newSite(t)
	s.wantRefused(s.host.Container("web"), mynetWith(`"ipam": {"subnet": "172.22.0.0/24", "resolvConf": "/etc/resolve.conf"}`), nil, "/etc/resolve.conf")
}

func TestDoctorReadsATasksResolvers(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	host.HideInEtc("resolv.conf")
	web := host.Container("web")
	web.ID = webAlloc
	web.MustAdd(mynetWith(ipamV4))
	web.Start(exec.Command("sleep", "600"))
	for file, says := range map[string]string{
		"nameserver 192.0.2.1": "", resolvedStub: "127.0.0.53", "nameserver 2001:db8:1::1": "2001:db8:1::1", "": "no name server",
	} {
		host.WriteFile("/etc/resolv.conf", file)
		if says == "" {
			host.Diagnose().WantNone()
		} else {
			host.Diagnose().Want("note", "dns", "0a0a0a0a", says)
		}
	}

	t.Log("a name server asks itself")
	host.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.1")
	web.Serve(53)
	host.Diagnose().WantNone()
}
