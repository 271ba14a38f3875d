package nat

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables/expr"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// network returns the nth IPv4 network, as a conflist with the given keys has it.
func network(t *testing.T, nth int, keys ...string) *kernel.Network {
	t.Helper()
	subnet := netip.MustParsePrefix(fmt.Sprintf("172.%d.0.0/24", nth))
	keys = append(keys, fmt.Sprintf(`"cniVersion": "1.1.0", "name": "n%d", "ipam": {"subnet": "%s"}`, nth, subnet))
	req, err := config.Parse(config.RoleGangway, []byte("{"+strings.Join(keys, ", ")+"}"), "")
	if err != nil {
		t.Fatal(err)
	}
	return &kernel.Network{Network: req.Network, Subnets: []kernel.Subnet{{Prefix: subnet}}, Ranges: req.IPAM.Ranges[0]}
}

// purposes lists the rules that networks have in a chain.
func purposes(chain string, networks ...*kernel.Network) []string {
	var found []string
	for _, c := range inetTable(networks, true).Chains {
		for _, r := range c.Rules {
			if strings.HasPrefix(c.Name, chain) && r.Network != "" {
				found = append(found, r.Purpose)
			}
		}
	}
	return found
}

func TestSettingsChooseTheRules(t *testing.T) {
	const leak, only, keep = "no unmasqueraded IPv4 packets", "published ports only", "keep other IPv4 clients' addresses"
	lan := func(n *kernel.Network) { n.Kind, n.Link.Deliberate = kernel.LANBridge, true }
	noBridge := func(n *kernel.Network) { n.Bridge, n.Parts = "", config.PartPorts }
	for _, tc := range []struct {
		keys   string
		change func(*kernel.Network)
		chain  string
		want   []string
	}{
		{`"snat": true`, nil, "published", []string{"masquerade IPv4 hairpin", "masquerade loopback", keep}},
		{`"masqAll": true`, nil, "published", []string{"masquerade every IPv4 client", keep}},
		{`"masqAll": true, "snat": false`, nil, "published", []string{keep}},
		{`"ipMasq": true`, nil, "postrouting", []string{"masquerade IPv4 egress"}},
		{`"ipMasq": false`, nil, "postrouting", nil},
		{`"ipMasq": true`, nil, "forward", []string{leak, only, only, "nobody else sends IPv4 as a container"}},
		{`"ipMasq": false, "ingressPolicy": "open"`, nil, "forward", nil},
		{`"ipMasq": false, "ingressPolicy": "same-bridge"`, nil, "forward", []string{"policy is not open"}},
		{`"ipMasq": false, "ingressPolicy": "isolated"`, nil, "forward", []string{"no route to neighbours", "policy is not open"}},
		{`"ipMasq": false, "ingressPolicy": "open", "portIsolation": true`, lan, "forward", []string{"no route between containers", "no route between containers"}},
		{`"ingressPolicy": "isolated"`, nil, "from_closed", []string{"same bridge only"}},
		{`"ipMasq": true`, nil, "sources", []string{"check other IPv4 sources", "check other IPv6 sources"}},
		{`"ipMasq": true`, lan, "sources", nil},
		{`"ipMasq": true`, noBridge, "sources", nil},
		{`"ipMasq": true`, func(n *kernel.Network) { n.Parts = config.PartPorts }, "sources", nil},
		{`"snat": true`, noBridge, "guard", []string{"guard: nothing to loopback", "guard: nothing from loopback"}},
		{`"snat": false`, noBridge, "guard", nil},
		{`"conditionsV4": ["-i", "eth0", "-s", "10.0.0.0/8"]`, nil, "conditions", []string{"no port for this source", "no port on this link"}},
	} {
		n := network(t, 1, tc.keys)
		if tc.change != nil {
			tc.change(n)
		}
		if diff := cmp.Diff(tc.want, purposes(tc.chain, n)); diff != "" {
			t.Errorf("chain %s with %s (-want +got):\n%s", tc.chain, tc.keys, diff)
		}
	}
}

// busyNetworks has every kind of rule, with lists and subnets of the given length.
func busyNetworks(t *testing.T, length int) []*kernel.Network {
	var items []string
	var subnets []kernel.Subnet
	for i := range length {
		items = append(items, fmt.Sprintf("10.%d.%d.0/25", i>>8, i&255))
		subnets = append(subnets, kernel.Subnet{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, byte(i >> 8), byte(i)}), 32)})
	}
	list := `["` + strings.Join(items, `", "`) + `"]`
	a := network(t, 1, `"clusterCIDRs": `+list, `"ingressCIDRs": `+list, `"nonMasqueradeCIDRs": `+list, `"snatAddresses": ["192.0.2.1"]`,
		fmt.Sprintf(`"conditionsV4": ["-s", %[1]q, "!", "-d", %[1]q], "conditionsV6": ["-s", "fd00::/8", "-i", "e+"]`, strings.Join(items, ",")))
	b := network(t, 2, `"ingressPolicy": "isolated", "masqAll": true`)
	a.Subnets, a.Name, a.Link.GatewayVLAN, b.Kind = append(a.Subnets, subnets...), strings.Repeat("a", 255), 7, kernel.SharedBridge
	return []*kernel.Network{a, b}
}

func TestRulesDoNotGrowWithLists(t *testing.T) {
	short, long := inetTable(busyNetworks(t, 2), true), inetTable(busyNetworks(t, 10000), true)
	if diff := cmp.Diff(short.Chains, long.Chains); diff != "" {
		t.Errorf("the rules differ (-short +long):\n%s", diff)
	}
}

func TestRulesAreSoundAndLeaveMarksAlone(t *testing.T) {
	table := inetTable(busyNetworks(t, 2), true)
	declared := map[string]int{}
	for _, set := range table.Sets {
		declared[set.Name]++
	}
	for _, chain := range table.Chains {
		declared[chain.Name]++
	}
	for _, chain := range table.Chains {
		for _, r := range chain.Rules {
			if _, ours := nft.Label(r.Comment()); !ours || len(r.Comment()) > 128 || len(r.Words) > 128 {
				t.Errorf("%s: the kernel or nft would refuse %q", chain.Name, r.Comment())
			}
			for _, word := range r.Words {
				uses := chain.Name
				switch word := word.(type) {
				case *expr.Lookup:
					uses = word.SetName
				case *expr.Verdict:
					if word.Chain != "" {
						uses = word.Chain
					}
				case *expr.Meta:
					if word.Key == expr.MetaKeyMARK {
						t.Errorf("%q uses the packet's mark", r.Purpose)
					}
				case *expr.Ct:
					if word.Key == expr.CtKeyMARK {
						t.Errorf("%q uses the connection's mark", r.Purpose)
					}
				}
				if declared[uses] != 1 {
					t.Errorf("%q uses %s, which is declared %d times", r.Purpose, uses, declared[uses])
				}
			}
		}
	}
}

func record(addr string, ports ...config.Port) *kernel.Attachment {
	return &kernel.Attachment{Name: "owner", Addresses: []kernel.Address{{Prefix: netip.MustParsePrefix(addr)}}, Ports: kernel.FoldPorts(ports)}
}

func TestPortsComeBackFromTheKernelsForm(t *testing.T) {
	for _, tc := range []struct {
		target, host string
		protocol     config.Protocol
		set          string
	}{
		{"172.1.0.2/24", "0.0.0.0", config.TCP, "ports4"},
		{"172.1.0.2/24", "127.0.0.1", config.UDP, "udp_address_ports4"},
		{"fd00::2/64", "::", config.UDP, "ports6"},
		{"fd00::2/64", "2001:db8::1", config.SCTP, "sctp_address_ports6"},
	} {
		port := config.Port{Protocol: tc.protocol, HostIP: netip.MustParseAddr(tc.host), HostPort: 8080, ContainerPort: 80}
		e := PortElements(record(tc.target, port))[0]
		if b, _ := e.Binding(); b.Port() != port || e.split().set != tc.set || e.split().joined() != e.Slot {
			t.Errorf("%s: got %s, in %s", port, b.Port(), e.split().set)
		}
	}
}
