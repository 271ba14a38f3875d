package validate

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/containernetworking/cni/libcni"
)

const good = `{
  "cniVersion": "1.0.0",
  "name": "net",
  "plugins": [{
    "type": "gangway",
    "capabilities": {"portMappings": true},
    "ipam": {"subnet": "10.1.0.0/24"}
  }]
}
`

func edit(oldNew ...string) string { return strings.NewReplacer(oldNew...).Replace(good) }

func chain(entries string) string {
	return `{"cniVersion": "1.0.0", "name": "net", "plugins": [` + "\n" + entries + "]}"
}

const (
	leases  = `"ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}`
	bridge  = `{"type": "bridge", "isDefaultGateway": true, "ipMasq": true, ` + leases + "}"
	ports   = `{"type": "portmap", "capabilities": {"portMappings": true}}`
	gangway = `{"type": "gangway", "capabilities": {"portMappings": true}, ` + leases + "}"
)

func inUTF16(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

// expect fails unless findings are, in order, those that want describes as
// "line:column severity|part of the message".
func expect(t *testing.T, findings []Finding, want ...string) {
	t.Helper()
	if !slices.EqualFunc(findings, want, func(f Finding, want string) bool {
		place, part, _ := strings.Cut(want, "|")
		return place == fmt.Sprintf("%d:%d %s", f.Line, f.Column, f.Severity) && strings.Contains(f.Message, part)
	}) {
		t.Errorf("want %q, got:", want)
		for _, f := range findings {
			t.Logf("%s: %s", f.Severity, f)
		}
	}
}

var cases = []struct {
	name, text string
	want       []string
}{
	{"good", good, nil},
	{"CRLF, tabs and case", edit("\n", "\r\n", "  ", "\t", "ipam", "IPAM", "type", "Type"), nil},
	{"remarks", edit(`"name"`, `"_why": "“x”, // y", "name"`, `"type"`, `"//": 1, "type"`), nil},
	{"no ports wanted", edit("true", "false"), nil},
	{"ranges from the runtime", edit("true", `true, "ipRanges": true`, `"subnet": "10.1.0.0/24"`, ""), nil},
	{"empty", " \n", []string{"1:1 error|empty"}},
	{"not an object", "[]", []string{"1:1 error|object"}},
	{"cut short", good[:40], []string{"3:14 error|ends too soon"}},
	{"bare key", edit(`"name"`, "name"), []string{"3:3 error|double quotes"}},
	{"byte order mark", "\ufeff" + edit("0/24", "1/24"), []string{"1:1 error|byte order mark", "7:24 error|write 10.1.0.0/24"}},
	{"UTF-16LE", inUTF16(binary.LittleEndian, "\ufeff"+edit("0/24", "1/24")), []string{"1:1 error|UTF-16", "7:24 error|host bits"}},
	{"UTF-16BE with no mark", inUTF16(binary.BigEndian, good), []string{"1:1 error|UTF-16"}},
	{"comments", edit(`"net",`, `"net", // it's "x"`, `"type"`, "/* é\n*/\"type\"", "}]", "}] # end"),
		[]string{"3:18 error|comment", "5:5 error|comment", "9:6 error|comment"}},
	{"trailing commas", edit(`24"}`, `24",}`, "}]", "},]"), []string{"7:37 error|trailing comma", "8:4 error|trailing comma"}},
	{"missing comma", edit(`"net",`, `"net"`, "0/24", "1/24"), []string{"3:16 error|comma is missing", "7:24 error|host bits"}},
	{"quotes", edit(`"name": "net"`, `“name”: "net”`, `"gangway"`, `'gangway'`),
		[]string{"3:3 error|curly", "3:11 error|curly", "5:13 error|single"}},
	{"code fence", "```json\n" + good + "```\n", []string{"1:1 error|Markdown", "11:1 error|Markdown"}},
	{"misspelt backend", chain(`{"type": "firewall", "backend": "IPTables"}`), []string{`2:33 warning|write "iptables"`}},
	{"no-break space", edit(`: "net"`, ":\u00a0\"net\""), []string{"3:10 error|no-break"}},
	{"lone CR", edit("\n", "\r", "0/24", "1/24"), []string{"7:24 error|host bits"}},
	{"duplicate keys", edit(`"type"`, `"mtu": 1400, "mtu": 1500, "snat": true, "SNAT": false, "type"`),
		[]string{"5:18 warning|plugins[0].mtu is a duplicate", "5:45 error|depends on the runtime"}},
	{"unknown keys", edit(`"type"`, `"ipMask": true, "routes": [], "type"`, `"name"`, `"mtu": 1, "name"`),
		[]string{"3:3 warning|move it into an entry", `5:5 error|"ipMasq"`, "5:21 warning|no effect"}},
	{"case that runtimes mind", edit("name", "Name", "portMappings", "PortMappings"), []string{`3:3 error|"name"`, `6:22 warning|"portMappings"`}},
	{"no capability", edit(`"capabilities": {"portMappings": true},`, ""), []string{"4:15 note|portMappings capability is missing"}},
	{"new version", edit("1.0.0", "1.1.0"), []string{"2:17 note|Nomad 1.6"}},
	{"both versions", edit(`"name"`, `"cniVersions": ["1.0.0", "1.1.0"], "name"`), nil},
	{"no version", edit(`"cniVersion": "1.0.0",`, ""), []string{"1:1 note|0.1.0"}},
	{"no version for a chain", edit(`"cniVersion": "1.0.0",`, "", "}]", `}, {"type": "tuning"}]`), []string{"1:1 warning|0.1.0"}},
	{"no type", edit(`"type": "gangway",`, ""), []string{"4:15 error|names no plugin"}},
	{"misspelt type", edit("gangway", "gangwya"), []string{`5:13 warning|"gangway"`}},
	{"a path as type", edit("gangway", "/opt/cni/bin/gangway"), []string{`5:13 error|write "gangway"`}},
	{"a bad name", edit(`"net"`, `"my net"`), []string{"3:11 error|not allowed"}},
	{"a bad name for another plugin", edit(`"net"`, `"my net"`, "gangway", "calico"), []string{"3:11 error|not allowed"}},
	{"no name for another plugin", edit(`"name": "net",`, "", "gangway", "calico"), []string{"1:1 error|name is missing"}},
	{"a bad version for another plugin", edit(`"1.0.0"`, "1.0", "gangway", "calico"), []string{"2:17 error|cniVersion 1.0"}},
	{"no capability after another plugin", chain(`{"type": "calico"},` + "\n" + `{"type": "portmap"}`), []string{"3:1 warning|portMappings"}},
	{"no plugins", chain(""), []string{"1:51 error|plugins must be a list"}},
	{"one plugin in a .conflist", `{"cniVersion": "1.0.0", "name": "n", ` + gangway[1:], []string{"1:1 error|name the file .conf"}},
	{"gangway and portmap", chain(gangway + ",\n" + ports), []string{"3:1 warning|does the work of portmap"}},
	{"gangway and bridge", chain(gangway + ",\n" + bridge), []string{"3:1 error|second time"}},
	{"other plugins", chain(gangway + `, {"type": "tuning", "mut": 1}`), nil},
	{"another plugin's common key", chain(gangway + ",\n" + `{"type": "tuning", "capabilities": {"mac": 1}}`), []string{"3:44 error|plugins[1].capabilities.mac"}},
	{"bridge alone", chain(bridge), []string{"2:1 note|no egress", "2:1 note|no port is published"}},
	{"bridge and firewall", chain(bridge + `, {"type": "firewall"}`), []string{"2:1 note|no port is published"}},
	{"bridge, firewall and portmap", chain(bridge + `, {"type": "firewall"},` + "\n" + ports), []string{"3:1 note|only from the host itself"}},
	{"Nomad's own network", strings.Replace(chain(bridge+`, {"type": "firewall"},`+ports), `"net"`, `"nomad"`, 1), nil},
	{"portmap turned off", chain(bridge + `, {"type": "firewall"},` + strings.Replace(ports, "true", "false", 1)), nil},
	{"portmap with no capability", chain(bridge + `, {"type": "firewall"},` + "\n" + `{"type": "portmap"}`), []string{"3:1 warning|capability is missing"}},
	{"ports written in the file", chain(`{"type": "calico"}, {"type": "portmap", "runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 1}]}}`), nil},
	{"ports with no address", edit(`"subnet": "10.1.0.0/24"`, ""), []string{"4:15 note|is refused"}},
	{"DHCP with the defaults", edit(`"subnet": "10.1.0.0/24"`, `"type": "dhcp"`), []string{`4:15 warning|"isGateway": false`}},
	{"DHCP on a LAN", edit(`"ipam": {"subnet": "10.1.0.0/24"`, `"isGateway": false, "ipam": {"type": "dhcp"`), nil},
	{"the keys of 0.2.0", edit("true", `true, "bandwidth": true`, `"ipam"`, `"ipspoofchk": true, "vlan": 7, "preserveDefaultVlan": false, "conditionsV4": ["!", "-s", "10.9.0.0/16"],
		"conditionsV6": ["-i", "eth0"], "nonMasqueradeCIDRs": ["::/0"], "snatAddresses": ["192.0.2.10"], "ipam"`), nil},
	{"a pod's limits by the reference", chain(gangway + ",\n" + `{"type": "bandwidth", "capabilities": {"bandwidth": true}}`), []string{"3:1 note|gangway's capabilities"}},
	{"a network's limits by the reference", chain(gangway + `, {"type": "bandwidth", "egressRate": 8000, "egressBurst": 8000}`), nil},
	{"a trunk", edit(`"ipam": {"subnet": "10.1.0.0/24"}`, `"vlanTrunk": [{"minID": 5, "maxID": 9}], "ipam": {}`, "true", "false"), nil},
	{"podman's labels", edit(`"name"`, `"args": {"podman_labels": {"a": "b"}}, "name"`), nil},
	{"a plugin's args in the list", edit(`"name"`, `"args": {"cni": {"ips": []}}, "name"`), []string{"3:3 warning|no plugin sees it"}},
	{"another program's key in the list", edit(`"name"`, `"nerdctlID": "1", "name"`), []string{"3:3 note|no plugin sees it"}},
	{"another program's keys in an entry", chain(`{"type": "bridge", "addIf": "eth0", "capabilities": {"snat": true}}`), []string{"2:20 note|addIf", "2:54 note|snat"}},
	{"keys that were meant", chain(`{"type": "bridge", "ipMask": true, "routes": [], "snat": false}`),
		[]string{"2:20 warning|ipMasq", "2:36 warning|routes", "2:50 warning|snat"}},
	{"an empty ipam type", chain(`{"type": "bridge", "ipam": {"type": ""}}`), nil},
	{"reference ipam with no type", chain(`{"type": "bridge", "ipam": {"subnet": "10.1.0.0/24"}}`), []string{"2:28 warning|no type"}},
	{"portmap first", chain(ports + ",\n" + bridge + `, {"type": "firewall"}`), []string{"2:1 error|after", "2:1 note|only from the host"}},
}

func TestFindings(t *testing.T) {
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) { expect(t, Check("a.conflist", []byte(tc.text)).Findings, tc.want...) })
	}
	expect(t, Check("a.conf", []byte(good)).Findings, "1:1 error|name it .conflist")
	expect(t, Check("a.conf", []byte(`{"cniVersion": "1.0.0", "type": "calico"}`)).Findings, "1:1 error|name is missing")
	expect(t, Check("a.CONFLIST", []byte(good)).Findings, "1:1 warning|do not load")
	expect(t, Check("a.conf", make([]byte, maxSize+1)).Findings, "1:1 error|1 MiB")
}

func TestAdviceThatADropInEndsIsLeftOut(t *testing.T) {
	f := Check("a.conflist", []byte(strings.Replace(chain(bridge+",\n"+`{"type": "firewall", "own": 1},`+"\n"+ports), "1.0.0", "0.3.1", 1)))
	expect(t, f.Findings, "3:1 warning|refuses cniVersion", "3:22 note|own", "4:1 note|--drop-in")
	f.AssumeDropIn()
	expect(t, f.Findings, "3:22 note|own")
}

func TestExamplesAreSound(t *testing.T) {
	names, err := ConfFiles("../../../../conflist-examples")
	if err != nil || len(names) == 0 {
		t.Fatalf("found %d examples: %v", len(names), err)
	}
	for _, name := range names {
		if f := Paths([]string{name})[0]; !f.Sound() {
			t.Error(f.Findings)
		}
	}
}

func TestCollisionsBetweenFiles(t *testing.T) {
	onBridge := func(name, ipam string) string {
		return edit(`"net"`, name, `"type"`, `"bridge": "br0", "type"`, `/24"`, `/24", `+ipam)
	}
	for _, tc := range []struct {
		name, first, second string
		want                []string
	}{
		{"apart", good, edit(`"net"`, `"b"`, "10.1", "10.2"), nil},
		{"subnet", good, edit(`"net"`, `"b"`, "/24", "/16"), []string{"7:24 error|overlaps 10.1.0.0/24"}},
		{"name", good, edit("10.1", "10.2"), []string{"3:11 warning|a.conflist"}},
		{"bridge", onBridge(`"a"`, `"rangeEnd": "10.1.0.9"`), onBridge(`"b"`, `"rangeStart": "10.1.0.10"`), []string{`5:15 warning|bridge "br0"`}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			dir := t.TempDir()
			for name, text := range map[string]string{"a.conflist": tc.first, "b.conflist": tc.second, "b.conflist.bak": "{"} {
				if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			files := Paths([]string{dir, filepath.Join(dir, "a.conflist")})
			if len(files) != 2 {
				t.Fatalf("checked %d files", len(files))
			}
			expect(t, files[0].Findings)
			expect(t, files[1].Findings, tc.want...)
		})
	}
}

func TestWhatCannotBeReadIsAFinding(t *testing.T) {
	dir := t.TempDir()
	files := Paths([]string{dir, dir + "/absent"})
	expect(t, files[0].Findings, "0:0 error|has no .conflist")
	expect(t, files[1].Findings, "0:0 error|no such file")
}

func TestDropInErrNamesFileAndKey(t *testing.T) {
	for entries, want := range map[string]string{
		bridge + `, {"type": "firewall", "own": 1}`:                                                    "",
		`{"type": "ovs", "ipam": {"type": "static", "routes": [{"type": "throw"}]}}`:                   "",
		`{"type": "bridge", "ipam": {"type": "static", "routes": [{"type": "throw"}]}}`:                "a.conflist:2:67: plugins[0].ipam.routes[0].type",
		`{"type": "flannel", "delegate": {"ipam": {"type": "static", "routes": [{"type": "throw"}]}}}`: "plugins[0].delegate.ipam.routes[0].type",
		`{"type": "ptp", ` + leases + `}, {"type": "portmap", "conditionsV4": ["-m"]}`:                 "plugins[1].conditionsV4",
	} {
		f := Check("a.conflist", []byte(chain(entries)))
		if err := f.DropInErr(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) || f.Err() != nil {
			t.Errorf("%s: got %v and %v, want %q and no error", entries, err, f.Err(), want)
		}
	}
}

// FuzzCheck holds that the runtimes' own reader loads whatever has no error.
func FuzzCheck(f *testing.F) {
	for _, tc := range cases {
		f.Add([]byte(tc.text))
	}
	f.Add([]byte(chain(`{"type": "tuning", "capabilities": {"mac": true}, "dns": {"search": []}, "ipam": {"type": ""}}`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		file := Check("a.conflist", data)
		if _, err := libcni.NetworkConfFromBytes(data); err != nil && file.Err() == nil {
			t.Fatalf("no error is found, but libcni says: %v", err)
		}
		for _, finding := range file.Findings {
			if finding.Line < 1 || finding.Column < 1 || strings.Contains(finding.Message, "\n") {
				t.Fatalf("%+v", finding)
			}
		}
	})
}
