package ipam

import (
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/go-cmp/cmp"
)

const resolvConf = "# nameserver 192.0.2.1\n; search no\nnameserver 192.0.2.53 # near\r\n\tnameserver\tfd00::53\nnameserver\n" +
	"domain old.test\ndomain a.test\nsearch a.test b.test\nsearch c.test\nsortlist 10.0.0.0\noptions ndots:2 rotate"

func TestParseResolvConf(t *testing.T) {
	want := types.DNS{
		Nameservers: []string{"192.0.2.53", "fd00::53"}, Domain: "a.test",
		Search: []string{"a.test", "b.test", "c.test"}, Options: []string{"ndots:2", "rotate"},
	}
	if diff := cmp.Diff(want, parseResolvConf(resolvConf)); diff != "" {
		t.Error(diff)
	}
}

// FuzzResolvConf checks that a runtime that writes the settings out gets the same ones.
func FuzzResolvConf(f *testing.F) {
	f.Add(resolvConf)
	f.Fuzz(func(t *testing.T, text string) {
		dns := parseResolvConf(text)
		written := "domain " + dns.Domain + "\nsearch " + strings.Join(dns.Search, " ") + "\noptions " + strings.Join(dns.Options, " ") +
			"\nnameserver " + strings.Join(dns.Nameservers, "\nnameserver ")
		if diff := cmp.Diff(dns, parseResolvConf(written)); diff != "" {
			t.Fatal(diff)
		}
	})
}
