package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

// conf returns a valid request with more keys, which win over its own.
func conf(keys string) []byte {
	return []byte(`{"cniVersion": "1.0.0", "name": "net", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}` +
		strings.TrimSuffix(", "+keys, ", ") + "}")
}

func mappings(list string) string { return `"runtimeConfig": {"portMappings": [` + list + `]}` }

func mustParse(t *testing.T, role Role, keys, cniArgs string) *Request {
	t.Helper()
	req, err := Parse(role, conf(keys), cniArgs)
	if err != nil {
		t.Fatalf("%s with %s: %v", role, keys, err)
	}
	return req
}

func same(t *testing.T, what string, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestDefaultsOfEachRole(t *testing.T) {
	ipam := IPAM{
		LeaseDir: "/var/lib/cni/networks/net",
		Ranges:   []RangeSet{{{Subnet: prefix("10.1.0.0/24"), Start: addr("10.1.0.1"), End: addr("10.1.0.254"), Gateway: addr("10.1.0.1")}}},
	}
	publish := Publish{SNAT: true}
	for role, want := range map[Role]Request{
		RoleGangway: {
			Network: Network{
				Bridge:   "gw-net",
				Link:     Link{Gateway: true, Masquerade: true, Hairpin: true},
				Firewall: Firewall{AdminChain: "CNI-ADMIN", Zone: "trusted", Policy: PolicyPublished},
				Publish:  publish,
			},
			Interface: Interface{DefaultRoute: DefaultRouteIfNone},
			IPAM:      ipam,
		},
		RoleBridge:    {Network: Network{Bridge: "cni0", Link: Link{Deliberate: true}}, Interface: Interface{MTU: 1500, BridgeMTUFirst: true, HearRouters: true}, IPAM: ipam, KeepLoopbackResolvers: true},
		RoleHostLocal: {IPAM: ipam, KeepLoopbackResolvers: true},
		RoleFirewall:  {Network: Network{Firewall: Firewall{AdminChain: "CNI-ADMIN", Zone: "trusted", Policy: PolicyOpen, AcceptFirst: true}}},
		RolePortmap:   {Network: Network{Publish: publish}, TakeOverHostPorts: true, TakeOverJobsPorts: true},
		RoleLoopback:  {},
	} {
		want.Role, want.CNIVersion = role, "1.0.0"
		if role != RoleLoopback {
			want.Network.Name, want.Network.Parts = "net", role.Parts()
		}
		same(t, string(role), *mustParse(t, role, "", ""), want)
	}
}

func TestEveryKeyIsReadInAnyCase(t *testing.T) {
	got := mustParse(t, RoleGangway, `"BRIDGE": "br0", "isgateway": false, "IPMasq": false, "Mtu": 9000, "promiscMode": true,
		"portIsolation": true, "macSpoofChk": true, "enableDAD": true, "forceAddress": true, "snat": false, "masqAll": true,
		"markMasqBit": 0, "backend": "iptables", "iptablesAdminChainName": "OPS", "firewalldZone": "dmz", "ingressPolicy": "isolated",
		"clusterCIDRs": ["10.0.0.0/8"], "ingressCIDRs": ["192.0.2.0/24"], "takeOverHostPorts": true, "hairpinMode": null,
		"ipMasqBackend": "nftables", "externalSetMarkChain": "X", "preserveDefaultVlan": false, "vlan": 0, "conditionsV4": [],
		"dns": {"Nameservers": ["10.1.0.1"], "domain": "d", "search": ["s"], "options": ["ndots:5"]},
		"args": {"cni": {"mac": "02:00:00:00:00:01", "ips": ["10.1.0.9/24"], "labels": []}},
		"IPAM": {"Subnet": "10.1.0.0/24", "rangeStart": "10.1.0.8", "rangeEnd": "10.1.0.9", "gateway": "10.1.0.254",
			"ranges": [[{"subnet": "2001:db8::/126"}]], "dataDir": "/d/", "resolvConf": "/r",
			"routes": [{"dst": "0.0.0.0/0", "gw": "10.1.0.2", "mtu": 1400, "advmss": 1300, "priority": 7, "table": 0, "scope": 253}]}`,
		"K8S_POD_NAMESPACE=ns;K8S_POD_NAME=a=b;;OTHER=")
	same(t, "request", *got, Request{
		Role: RoleGangway, CNIVersion: "1.0.0", TakeOverHostPorts: true,
		Network: Network{
			Name: "net", Bridge: "br0", Parts: AllParts,
			Link: Link{Promisc: true, PortIsolation: true, ForceAddress: true, Deliberate: true},
			Firewall: Firewall{
				Backend: BackendIptables, AdminChain: "OPS", NeedsIptables: true, Zone: "dmz", Policy: PolicyIsolated,
				ClusterCIDRs: []netip.Prefix{prefix("10.0.0.0/8")}, IngressCIDRs: []netip.Prefix{prefix("192.0.2.0/24")},
			},
			Publish: Publish{MasqAll: true},
		},
		Interface: Interface{MTU: 9000, MAC: []byte{2, 0, 0, 0, 0, 1}, SpoofCheck: true, DAD: true},
		IPAM: IPAM{
			LeaseDir: "/d/net", ResolvConf: "/r", Fixed: []netip.Addr{addr("10.1.0.9")},
			Ranges: []RangeSet{
				{{Subnet: prefix("10.1.0.0/24"), Start: addr("10.1.0.8"), End: addr("10.1.0.9"), Gateway: addr("10.1.0.254")}},
				{{Subnet: prefix("2001:db8::/126"), Start: addr("2001:db8::1"), End: addr("2001:db8::3"), Gateway: addr("2001:db8::1")}},
			},
			Routes: []Route{{Dst: prefix("0.0.0.0/0"), Via: addr("10.1.0.2"), MTU: 1400, AdvMSS: 1300, Priority: 7, Table: new(0), Scope: new(253)}},
		},
		DNS:      types.DNS{Nameservers: []string{"10.1.0.1"}, Domain: "d", Search: []string{"s"}, Options: []string{"ndots:5"}},
		Workload: Workload{Kind: "pod", Namespace: "ns", Name: "a=b"},
	})
}

func TestKeysThatDependOnOthers(t *testing.T) {
	route := func(r *Request) any { return fmt.Sprint(r.Network.Link.Gateway, r.Interface.DefaultRoute) }
	ingress := func(r *Request) any { return r.Network.Firewall.IngressCIDRs }
	backend := func(r *Request) any {
		return fmt.Sprintf("%q %t", r.Network.Firewall.Backend, r.Network.Firewall.NeedsIptables)
	}
	fixed := func(r *Request) any { return r.IPAM.Fixed }
	mac := func(r *Request) any { return r.Interface.MAC }
	source := func(r *Request) any { return fmt.Sprint(len(r.IPAM.Ranges), r.IPAM.Delegate != nil) }
	dns := func(r *Request) any { return r.DNS }
	const dual = `"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.1.0.0/24"}], [{"subnet": "fd00::/64"}]]}, `
	const bothDNS = `"dns": {"nameservers": ["10.0.0.1"]}, "runtimeConfig": {"dns": {"Servers": ["10.0.0.2"], "Searches": ["s"], "Options": null}}`
	for _, tc := range []struct {
		role       Role
		keys, args string
		get        func(*Request) any
		want       string
	}{
		{RoleGangway, `"isGateway": false`, "", route, "false 0"},
		{RoleGangway, `"isGateway": false, "isDefaultGateway": true`, "", route, "true 2"},
		{RoleBridge, `"isDefaultGateway": true`, "", route, "true 2"},
		{RoleGangway, `"isDefaultGateway": false`, "", route, "true 0"},
		{RoleGangway, `"ipam": {"subnet": "10.1.0.0/24", "routes": []}`, "", route, "true 0"},
		{RoleGangway, `"clusterCIDRs": ["10.0.0.0/8"]`, "", ingress, "[0.0.0.0/0 ::/0]"},
		{RoleGangway, `"clusterCIDRs": ["10.0.0.0/8"], "ingressCIDRs": []`, "", ingress, "[]"},
		{RoleFirewall, `"clusterCIDRs": ["10.0.0.0/8"]`, "", ingress, "[]"},
		{RoleGangway, `"backend": "nftables"`, "", backend, `"" false`},
		{RoleGangway, `"iptablesAdminChainName": "A"`, "", backend, `"" true`},
		{RoleFirewall, `"backend": "none", "iptablesAdminChainName": "A"`, "", backend, `"" false`},
		{RoleFirewall, `"backend": "firewalld", "iptablesAdminChainName": "A"`, "", backend, `"firewalld" false`},
		{RolePortmap, `"backend": "iptables"`, "", backend, `"" false`},
		{RoleGangway, "", "IP=10.1.0.5", fixed, "[10.1.0.5]"},
		{RoleGangway, dual + `"mtu": 0`, "IP=10.1.0.5/24,fd00::5", fixed, "[10.1.0.5 fd00::5]"},
		{RoleGangway, dual + `"args": {"cni": {"ips": ["fd00::6"]}}`, "IP=10.1.0.5", fixed, "[fd00::6]"},
		{RoleHostLocal, dual + `"args": {"cni": {"ips": ["fd00::6"]}}`, "IP=10.1.0.5", fixed, "[fd00::6 10.1.0.5]"},
		{RoleGangway, `"runtimeConfig": {"ips": ["::ffff:10.1.0.5"]}`, "IP=10.1.0.5", fixed, "[10.1.0.5]"},
		{RoleGangway, "", "MAC=02:00:00:00:00:01", mac, "02:00:00:00:00:01"},
		{RoleBridge, `"runtimeConfig": {"mac": "02:00:00:00:00:03"}, "args": {"cni": {"mac": "02:00:00:00:00:02"}}`, "MAC=x", mac, "02:00:00:00:00:03"},
		{RoleGangway, `"ipam": {}, "disableContainerInterface": true`, "", source, "0 false"},
		{RoleBridge, `"ipam": {"subnet": "10.1.0.0/24"}`, "IP=10.1.0.5", source, "0 false"},
		{RoleGangway, `"ipam": {}, "runtimeConfig": {"ipRanges": [[{"Subnet": "10.2.0.0/24", "Gateway": ""}]]}`, "", source, "1 false"},
		{RoleGangway, `"ipam": {"type": "static", "subnte": 1, "routes": 2}`, "IP=elsewhere", source, "0 true"},
		{RoleHostLocal, `"ipam": {"type": "renamed", "subnet": "10.1.0.0/24"}`, "", source, "1 false"},
		{RoleGangway, bothDNS, "", dns, "{[10.0.0.2]  [s] []}"},
		{RoleBridge, bothDNS, "", dns, "{[10.0.0.1]  [] []}"},
		{RoleGangway, `"cniVersion": ""`, "", func(r *Request) any { return r.CNIVersion }, "0.1.0"},
		{RolePortmap, "", "junk;NOMAD_NAMESPACE=n;NOMAD_JOB_ID=j", func(r *Request) any { return r.Workload }, "{job n j }"},
		// Running containers depend on these two names.
		{RoleGangway, `"name": "twelve-bytes"`, "", func(r *Request) any { return r.Network.Bridge }, "gw-twelve-bytes"},
		{RoleGangway, `"name": "mynet-long-name"`, "", func(r *Request) any { return r.Network.Bridge }, "gw-mynet-033354"},
	} {
		if got := fmt.Sprint(tc.get(mustParse(t, tc.role, tc.keys, tc.args))); got != tc.want {
			t.Errorf("%s with %s %s: got %s, want %s", tc.role, tc.keys, tc.args, got, tc.want)
		}
	}
}

// refusals holds one of each fault: keys, CNI_ARGS, the code, and parts of the message.
var refusals = []struct {
	keys, args string
	code       uint
	says       string
}{
	{`"cniVersion": "2.0.0"`, "", 1, `cniVersion "2.0.0"|"1.1.0"`},
	{`"cniVersion": 1.0`, "", 1, `cniVersion 1.0`},
	{`"cniVersion": "0.2.0", "ipam": {"subnet": "10.1.0.0/24", "ranges": [[{"subnet": "10.2.0.0/24"}]]}`, "", 1, "0.3.0"},
	{`"ipam": {"subnet": "10.1.0.0/24", "routes": [{"dst": "10.0.0.0/8", "type": "blackhole"}]}`, "", 2, `routes[0].type "blackhole"`},
	{`"ipam": {"type": "static", "routes": [{"dst": "10.0.0.0/8", "Type": "prohibit"}]}`, "", 2, `"prohibit"`},
	{`"vlan": 4095`, "", 7, "vlan 4095"},
	{`"vlanTrunk": [{"id": 0}]`, "", 7, "vlanTrunk[0].id 0"},
	{`"vlanTrunk": [{"minID": 7}]`, "", 7, "both minID and maxID"},
	{`"vlanTrunk": [{"minID": 7, "maxID": 6}]`, "", 7, "swap"},
	{`"vlanTrunk": [7]`, "", 6, "vlanTrunk[0]"},
	{`"runtimeConfig": {"bandwidth": {"ingressBurst": 1000}}`, "", 7, "has no rate"},
	{`"runtimeConfig": {"bandwidth": {"egressRate": 7}}`, "", 7, "egressRate 7"},
	{`"runtimeConfig": {"bandwidth": {"egressRate": -1}}`, "", 6, "egressRate -1"},
	{`"runtimeConfig": {"bandwidth": {"egressRate": "4M"}}`, "", 6, "number of bits"},
	{`"conditionsV6": ["-m"]`, "", 2, `conditionsV6[0] "-m"`},
	{"", "IP", 4, `"IP"|KEY=VALUE`},
	{"", "IP=web", 4, `CNI_ARGS IP "web"`},
	{"", "IP=10.2.0.1", 4, "10.1.0.0/24"},
	{"", "IP=10.1.0.1", 4, "gateway"},
	{"", "IP=10.1.0.2,10.1.0.3", 4, "10.1.0.2|10.1.0.3"},
	{`"ipam": {}`, "IP=10.1.0.2", 4, "no addresses"},
	{"", "MAC=01:00:00:00:00:01", 4, "unicast"},
	{`"x": `, "", 6, "not JSON"},
	{`"ipMasq": "true"`, "", 6, `ipMasq "true"|without quotes`},
	{`"mtu": 1500.5`, "", 6, "whole number"},
	{`"ipam": {"ranges": [{"subnet": "10.1.0.0/24"}]}`, "", 6, "ipam.ranges[0]|list of lists"},
	{`"prevResult": {"ips": [null]}`, "", 6, "prevResult"},
	{`"prevResult": {"ips": [{}]}`, "", 6, "no address"},
	{`"name": ""`, "", 7, "name is missing"},
	{`"name": "../etc"`, "", 7, `name "../etc"`},
	{`"name": ".."`, "", 7, "starts with"},
	{`"name": "a\nb"`, "", 7, `"a\nb"`},
	{`"bridge": "br+"`, "", 7, `bridge "br+"`},
	{`"bridge": "br%d"`, "", 7, "not allowed"},
	{`"bridge": "-j"`, "", 7, "starts with"},
	{`"bridge": "all"`, "", 7, "kernel"},
	{`"bridge": "sixteen-bytes-xx"`, "", 7, "shorten it to 15"},
	{`"iptablesAdminChainName": "ACCEPT"`, "", 7, "of your own"},
	{`"iptablesAdminChainName": "GANGWAY-LIST-MINE"`, "", 7, "of your own"},
	{`"iptablesAdminChainName": "GANGWAY-ADMIN"`, "", 7, "of your own"},
	{`"iptablesAdminChainName": "` + strings.Repeat("A", 29) + `"`, "", 7, "28"},
	{`"iptablesAdminChainName": "A", "backend": "none"`, "", 7, "needs iptables"},
	{`"firewalldZone": "a b"`, "", 7, "firewalldZone"},
	{`"backend": "ufw"`, "", 7, "firewalld"},
	{`"ingressPolicy": "closed"`, "", 7, "published, open"},
	{`"clusterCIDRs": ["10.0.0.1/8"]`, "", 7, "clusterCIDRs[0]|write 10.0.0.0/8"},
	{`"markMasqBit": 32`, "", 7, "0 to 31"},
	{`"mtu": 67`, "", 7, "68 to 65535"},
	{`"mtu": 1279, "ipam": {"subnet": "fd00::/64"}`, "", 7, "1280"},
	{`"hairpinMode": true, "promiscMode": true`, "", 7, "hairpinMode|promiscMode"},
	{`"disableContainerInterface": true`, "", 7, `"ipam": {}`},
	{`"runtimeConfig": {"mac": "00:00:00:00:00:00"}`, "", 7, "runtimeConfig.mac"},
	{`"dns": {"nameservers": ["dns.example"]}`, "", 7, "dns.nameservers[0]"},
	{`"dns": {"search": ["a\nnameserver 1"]}`, "", 7, "control"},
	{`"ipMask": true`, "", 7, `ipMask|"ipMasq"`},
	{`"is_default_gateway": true`, "", 7, `"isDefaultGateway"`},
	{`"capabilities": {"portMapping": true}`, "", 7, `"portMappings"`},
	{`"dns": {"nameserver": []}`, "", 7, `dns.nameserver|"nameservers"`},
	{`"ipam": {"subent": "10.1.0.0/24"}`, "", 7, `"subnet"`},
	{`"ipam": {"ranges": [[{"subnet": "10.1.0.0/24", "rangeStrat": ""}]]}`, "", 7, `ipam.ranges[0][0].rangeStrat|"rangeStart"`},
	{`"ipam": {"subnet": "10.1.0.0/24", "routes": [{"dest": "0.0.0.0/0"}]}`, "", 7, `"dst"`},
	{`"ipam": {"subnet": "10.1.0.0/24", "routes": [{"dst": "::/0", "gw": "10.1.0.1"}]}`, "", 7, "family"},
	{`"ipam": {"subnet": "10.1.2.3/16"}`, "", 7, `ipam.subnet "10.1.2.3/16"|write 10.1.0.0/16`},
	{`"ipam": {"subnet": "10.1.0.0/31"}`, "", 7, "/30"},
	{`"ipam": {"subnet": "127.0.0.0/24"}`, "", 7, "private"},
	{`"ipam": {"subnet": "{{.PodCIDR}}"}`, "", 7, "conf_template"},
	{`"ipam": {"subnet": "10.1.0.0/24", "gateway": "10.2.0.1"}`, "", 7, "ipam.gateway|outside"},
	{`"ipam": {"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.9", "rangeEnd": "10.1.0.8"}`, "", 7, "empty"},
	{`"ipam": {"subnet": "10.1.0.0/24", "ranges": [[{"subnet": "10.0.0.0/8"}]]}`, "", 7, "overlaps"},
	{`"ipam": {"ranges": [[{"subnet": "10.1.0.0/24"}, {"subnet": "fd00::/64"}]]}`, "", 7, "other family"},
	{`"ipam": {"ranges": [[]]}`, "", 7, "empty set"},
	{`"ipam": {"ranges": [[{"subnet": "10.1.0.0/24"}]], "rangeStart": "10.1.0.9"}`, "", 7, "no subnet beside"},
	{`"ipam": {"type": "host-local"}`, "", 7, "ipam.subnet is missing"},
	{`"ipam": {"type": "host-local"}, "capabilities": {"ipRanges": true}`, "", 7, "sent no ipRanges"},
	{`"ipam": {"subnet": "10.1.0.0/24", "dataDir": "leases"}`, "", 7, "absolute"},
	{`"ipam": {"type": "../../bin/sh"}`, "", 7, "ipam.type"},
	{`"ipam": {"type": "gangway"}`, "", 7, "not an IPAM plugin"},
	{mappings(`{"hostPort": 70000, "containerPort": 80}`), "", 7, "portMappings[0].hostPort 70000|1 to 65535"},
	{mappings(`{"hostPort": 80}`), "", 7, "containerPort is missing"},
	{mappings(`{"hostPort": 80, "containerPort": 80, "protocol": "icmp"}`), "", 7, `"icmp"|tcp, udp or sctp`},
	{mappings(`{"hostPort": 80, "containerPort": 80, "protocl": "udp"}`), "", 7, `"protocol"`},
	{mappings(`{"hostPort": 80, "containerPort": 80, "hostIP": "localhost"}`), "", 7, `"localhost"|127.0.0.1`},
	{mappings(`{"hostPort": 80, "containerPort": 80, "hostIP": "::1"}`), "", 7, `"::1"|127.0.0.1`},
	{mappings(`{"hostPort": 80, "containerPort": 1}, {"hostPort": 80, "containerPort": 2, "hostIP": "10.0.0.1"}`), "", 7, "portMappings[1] 10.0.0.1:80/tcp"},
}

func TestRefusalsNameKeyValueAndRemedy(t *testing.T) {
	for _, tc := range refusals {
		_, err := Parse(RoleGangway, conf(tc.keys), tc.args)
		lacks := func(part string) bool { return !strings.Contains(err.Error(), part) }
		if err == nil || cnierr.Code(err) != tc.code || slices.ContainsFunc(strings.Split(tc.says, "|"), lacks) {
			t.Errorf("%s %s: got %v (code %d), want code %d and %s", tc.keys, tc.args, err, cnierr.Code(err), tc.code, tc.says)
		}
	}
}

func TestKeysOfOthersPass(t *testing.T) {
	mustParse(t, RoleGangway, `"cniVersions": [], "vlanId": 1, "mac": "", "promisc": true, "sysctl": {}, "master": "", "mode": "",
		"ingressRate": 1, "kubeconfig": "", "dataDir": "", "delegate": {}, "disableCheck": true, "cni.dev/attachments": [],
		"capabilities": {"bandwidth": true, "aliases": true},
		"runtimeConfig": {"bandwidth": {}, "cgroupPath": "", "deviceID": "", "io.kubernetes.cri.pod-annotations": {}}`, "")
}

func TestReferenceNamesRefuseOnlyWhatTheyWouldObey(t *testing.T) {
	for _, role := range []Role{RoleBridge, RoleHostLocal, RoleFirewall, RolePortmap, RoleLoopback} {
		mustParse(t, role, `"ipMask": 1, "clusterCIDRs": 1, "ipam": {"type": "host-local", "subnte": 1, "rangeEnd": "10.1.0.9",
			"dataDir": "leases", "ranges": [[{"subnet": "10.1.0.0/24"}]]}`, "")
		for key, owner := range map[string]Role{`"vlan": 4095`: RoleBridge, `"conditionsV4": ["-m"]`: RolePortmap} {
			if _, err := Parse(role, conf(key), ""); (err != nil) != (role == owner) {
				t.Errorf("%s with %s: %v", role, key, err)
			}
		}
	}
}

func TestStatusNeedsNoRangesFromTheRuntime(t *testing.T) {
	if _, err := ParseStatus(RoleGangway, conf(`"ipam": {}, "capabilities": {"ipRanges": true}`)); err != nil {
		t.Error(err)
	}
	if _, err := ParseStatus(RoleGangway, conf(`"ipam": {"type": "host-local"}`)); err == nil {
		t.Error("a network with no source of ranges passes")
	}
}

func TestPrevResultOfEachVersion(t *testing.T) {
	for _, version := range Versions {
		prev := `{"ips": [{"version": "4", "address": "10.9.0.2/24", "interface": 3}], "dns": {"domain": "d"}}`
		if version < "0.3.0" {
			prev = `{"ip4": {"ip": "10.9.0.2/24"}, "dns": {"domain": "d"}}`
		}
		got := mustParse(t, RolePortmap, `"cniVersion": "`+version+`", "prevResult": `+prev, "").Prev
		if got.CNIVersion != "1.1.0" || len(got.IPs) != 1 || got.IPs[0].Address.String() != "10.9.0.2/24" ||
			got.IPs[0].Interface != nil || got.DNS.Domain != "d" {
			t.Errorf("%s: got %+v", version, got)
		}
	}
}

func TestMappingsAreFolded(t *testing.T) {
	to := func(port int, ip string) string {
		return fmt.Sprintf(`{"HostPort": 80, "ContainerPort": %d, "Protocol": "TCP", "HostIP": %q}`, port, ip)
	}
	for _, tc := range []struct {
		role Role
		list []string
		want string
	}{
		{RoleGangway, []string{to(1, ""), to(1, ""), `{"hostPort": 80, "containerPort": 2, "protocol": "udp"}`}, "80/tcp>1 80/udp>2"},
		{RoleGangway, []string{to(1, "::ffff:10.0.0.1"), to(1, "10.0.0.1"), to(2, "10.0.0.2")}, "10.0.0.1:80/tcp>1 10.0.0.2:80/tcp>2"},
		{RoleGangway, []string{to(1, "10.0.0.1"), to(1, "0.0.0.0"), to(2, "fd00::1")}, "80/tcp>1 [fd00::1]:80/tcp>2"},
		{RoleGangway, []string{to(1, ""), to(1, "127.0.0.1"), to(1, "127.0.0.2")}, "80/tcp>1 127.0.0.2:80/tcp>1"},
		{RolePortmap, []string{to(1, "localhost"), to(1, "::1"), to(2, ""), to(3, ""), to(4, "10.0.0.1")}, "80/tcp>2"},
		{RolePortmap, []string{to(1, "10.0.0.1"), to(2, "")}, "10.0.0.1:80/tcp>1 80/tcp>2"},
	} {
		var got []string
		for _, port := range mustParse(t, tc.role, mappings(strings.Join(tc.list, ",")), "").Ports {
			got = append(got, fmt.Sprintf("%s>%d", port, port.ContainerPort))
		}
		same(t, fmt.Sprint(tc.role, tc.list), strings.Join(got, " "), tc.want)
	}
}

func TestInspectFindsEveryFault(t *testing.T) {
	const text = ` {"name": "a b", "plugins": [{"mtu": 1, "extra": 0, "ipam": {"subnet": "10.0.0.1/8", "gateway": "x"}}]}`
	list, err := Decode([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	_, faults := Inspect(RoleGangway, list, Elements(Member(list, "plugins"))[0])
	var got []string
	for _, f := range faults {
		got = append(got, fmt.Sprint(f.Code, " ", strings.Fields(f.Message)[0], " ", text[f.Offset:f.Offset+2]))
	}
	same(t, "faults", got, []string{
		`0 plugins[0].extra "e`, `7 name "a`, `7 plugins[0].ipam.subnet "1`, `7 plugins[0].ipam.gateway "x`, `7 plugins[0].mtu 1,`,
	})
}

func TestSalvageLosesOnlyWhatIsInvalid(t *testing.T) {
	const leases = "/var/lib/cni/networks/net"
	const one = `[{"containerID": "c", "ifname": "eth0"}]`
	for keys, change := range map[string]func(*Hints){
		`"mtu": "x", "vlan": 7, "ipMask": 1, "prevResult": 1, "ipam": {"subnet": "bad"}`: func(*Hints) {},

		`"cniVersion": "9", "repairOnCheck": true`: func(h *Hints) { h.CNIVersion, h.RepairOnCheck = "", true },
		`"name": "../x"`:                           func(h *Hints) { h.Network, h.Bridge, h.LeaseDir = "", "", "" },
		`"ipam": {"dataDir": "/d"}`:                func(h *Hints) { h.LeaseDir = "/d/net" },
		`"ipam": {"dataDir": 7}`:                   func(h *Hints) { h.LeaseDir = "" },
		`"ipam": {"type": "../sh"}`:                func(h *Hints) { h.LeaseDir = "" },
		`"ipam": {}`:                               func(h *Hints) { h.LeaseDir = "" },
		`"cni.dev/valid-attachments": null`:        func(*Hints) {},
		`"cni.dev/valid-attachments": [{"id": 1}]`: func(*Hints) {},
		`"cni.dev/valid-attachments": []`:          func(h *Hints) { h.Valid = []types.GCAttachment{} },
		`"cni.dev/attachments": ` + one:            func(h *Hints) { h.Valid = []types.GCAttachment{{ContainerID: "c", IfName: "eth0"}} },
		`"name": 1, "ipam": {"type": "dhcp"}`: func(h *Hints) {
			h.Network, h.Bridge, h.LeaseDir, h.Delegate = "", "", "", &Delegate{Type: "dhcp", Config: conf(`"name": 1, "ipam": {"type": "dhcp"}`)}
		},
	} {
		want := Hints{CNIVersion: "1.0.0", Network: "net", Bridge: "gw-net", LeaseDir: leases}
		change(&want)
		same(t, keys, Salvage(RoleGangway, conf(keys)), want)
	}
	same(t, "portmap", Salvage(RolePortmap, conf("")), Hints{CNIVersion: "1.0.0", Network: "net", RepairOnCheck: true})
	same(t, "not JSON", Salvage(RoleBridge, []byte("{")), Hints{RepairOnCheck: true})
}

func BenchmarkParse(b *testing.B) {
	for _, n := range []int{2, 10000} {
		list := make([]string, n)
		for i := range list {
			list[i] = fmt.Sprintf(`{"HostPort":%d,"ContainerPort":80,"Protocol":"tcp","HostIP":""}`, i+1)
		}
		stdin := conf(mappings(strings.Join(list, ",")))
		b.Run(fmt.Sprintf("%d ports", n), func(b *testing.B) {
			for b.Loop() {
				if _, err := Parse(RoleGangway, stdin, "IgnoreUnknown=true;NOMAD_JOB_ID=web"); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
