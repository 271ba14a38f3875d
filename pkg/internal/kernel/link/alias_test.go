package link

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

func vethWith(alias string, flags net.Flags) netlink.Link {
	return &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Alias: alias, Flags: flags}}
}

func aliasText(first string, r *kernel.Attachment) string {
	return alias(first, r).Get(unix.IFLA_IFALIAS).Text()
}

func TestOwnerIsWholeOrAbsent(t *testing.T) {
	dice, cut := rand.New(rand.NewPCG(1, 1)), 0
	for range 2000 {
		r := &kernel.Attachment{Key: kernel.Key{ContainerID: strings.Repeat("c", 1+dice.IntN(200)), IfName: "eth0"}}
		r.Network.Name = strings.Repeat("n", 1+dice.IntN(60))
		if dice.IntN(2) == 0 {
			r.Workload = config.Workload{Kind: "job", Namespace: "a:b", Name: "é, /%"}
		}
		for i := range dice.IntN(4) * dice.IntN(6) {
			addr := netip.AddrFrom16([16]byte{0xfd, 1, 2, 3, 4, 5, 14: byte(i), 15: byte(dice.Uint32())})
			r.Addresses = append(r.Addresses, kernel.Address{Prefix: netip.PrefixFrom(addr, 120)})
		}
		text := aliasText([]string{aliasDone, aliasPending}[dice.IntN(2)], r)
		got := Owner(vethWith(text, 0))
		whole := got.Key == r.Key && got.Network.Name == r.Network.Name && slices.Equal(got.Addresses, r.Addresses)
		if !whole {
			cut++
		}
		switch {
		case len(text) > longestAlias:
			t.Fatalf("the kernel would refuse %q", text)
		case !whole && len(text)+1+max(len(r.ContainerID), len(r.Network.Name), 30) <= longestAlias:
			t.Fatalf("%q had room for more", text)
		case got.WorkloadLost && (got.Workload != config.Workload{} || len(text) < longestAlias/2 && whole), !got.WorkloadLost && got.Workload != r.Workload:
			t.Fatalf("%q has the workload %+v, lost: %t", text, got.Workload, got.WorkloadLost)
		case got.ContainerID != "" && got.ContainerID != r.ContainerID, got.Network.Name != "" && got.Network.Name != r.Network.Name,
			!slices.Equal(got.Addresses, r.Addresses[:len(got.Addresses)]):
			t.Fatalf("%q reads as %+v", text, got)
		}
	}
	if cut == 0 || cut == 2000 {
		t.Errorf("%d aliases were cut, want some", cut)
	}
}

func TestUnfinished(t *testing.T) {
	r := &kernel.Attachment{Key: kernel.Key{ContainerID: "web", IfName: "eth0"}}
	for _, tc := range []struct {
		alias string
		flags net.Flags
		want  bool
	}{
		{"", 0, true},
		{aliasText(aliasPending, r), net.FlagUp, true},
		{aliasText(aliasDone, r), net.FlagUp, false},
		{aliasText(aliasDone, r), 0, false},
		{"", net.FlagUp, false},
		{"an operator's note", 0, false},
	} {
		if got := Unfinished(vethWith(tc.alias, tc.flags)); got != tc.want {
			t.Errorf("alias %q with flags %v: got %t", tc.alias, tc.flags, got)
		}
	}
}

func FuzzOwner(f *testing.F) {
	for _, seed := range []string{"gangway eth0 172.22.0.2/16,fd00::2/64 web mynet", "gangway-pending eth0 -", "uplink eth0 10.0.0.1/8 a b", "gangway  ,, "} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		r := Owner(vethWith(text, 0))
		if !strings.Contains(text, aliasDone) && (r.Key != kernel.Key{} || r.Addresses != nil) {
			t.Fatalf("someone else's alias reads as %+v", r)
		}
		if r.Network.Name == "" || len(text) > longestAlias/2 || strings.Contains(text, "\x00") {
			return
		}
		if again := Owner(vethWith(aliasText(aliasDone, &r.Attachment), 0)); again.Key != r.Key || !slices.Equal(again.Addresses, r.Addresses) {
			t.Fatalf("%+v reads back as %+v", r, again)
		}
	})
}
