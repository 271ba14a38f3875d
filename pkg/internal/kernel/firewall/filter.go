package firewall

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

const (
	table = "filter"
	// lockSeconds bounds the wait for the xtables lock.
	lockSeconds = 8
)

// Filter is the filter table of one family, in one flavour of iptables.
//
// Only that flavour's program adds to it: one native rule would make
// iptables call the table incompatible. The nft flavour is read over netlink,
// which starts no process and is not put off by other programs' native rules.
type Filter struct {
	IPv6, Legacy bool
	// Program is empty if the host has none for this flavour.
	Program string
	// Primary says that this is what the host's plain iptables command writes.
	Primary bool

	loaded bool
	reader ruleset.Reader
	tool   *iptables.IPTables
	chains map[string]Chain
}

// Chain is a chain of a Filter.
type Chain struct {
	Exists bool
	// Drops says that the policy is DROP.
	Drops bool
	Rules []ruleset.Rule
}

// Filters returns one family's filter tables: the one that the host's iptables
// command writes, and the other flavour's if it is loaded.
func Filters(reader ruleset.Reader, ipv6 bool) ([]*Filter, error) {
	nft := &Filter{IPv6: ipv6, reader: reader}
	legacy := &Filter{IPv6: ipv6, Legacy: true, loaded: legacyLoaded(ipv6)}
	found, err := reader.Table(nft.nftTable())
	if err != nil {
		return nil, err
	}
	nft.loaded = found.Exists

	if program := findProgram(command(ipv6)); program != "" {
		primary := nft
		if isLegacy(program) {
			primary = legacy
		}
		primary.Program, primary.Primary = program, true
	}
	var filters []*Filter
	for _, f := range []*Filter{nft, legacy} {
		if !f.Primary && f.loaded {
			f.Program = findProgram(f.String())
		}
		if f.Primary || f.loaded {
			filters = append(filters, f)
		}
	}
	return filters, nil
}

func command(ipv6 bool) string {
	if ipv6 {
		return "ip6tables"
	}
	return "iptables"
}

// String returns the name of the flavour's own program, such as ip6tables-nft.
func (f *Filter) String() string {
	if f.Legacy {
		return command(f.IPv6) + "-legacy"
	}
	return command(f.IPv6) + "-nft"
}

// findProgram searches PATH, and then the usual places, as runtimes often give none.
func findProgram(name string) string {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/bin", "/bin") {
		if path := filepath.Join(dir, name); filepath.IsAbs(path) && unix.Access(path, unix.X_OK) == nil {
			return path
		}
	}
	return ""
}

// isLegacy goes by the program that a link leads to, and asks only a wrapper.
func isLegacy(program string) bool {
	target, _ := filepath.EvalSymlinks(program)
	switch filepath.Base(target) {
	case "xtables-nft-multi":
		return false
	case "xtables-legacy-multi", "xtables-multi":
		return true
	}
	version, _ := exec.Command(program, "--version").Output()
	return !strings.Contains(string(version), "nf_tables")
}

// Program returns the host's program for one flavour of iptables, or "".
func Program(ipv6, legacy bool) string {
	if program := findProgram(command(ipv6)); program != "" && isLegacy(program) == legacy {
		return program
	}
	return findProgram((&Filter{IPv6: ipv6, Legacy: legacy}).String())
}

func legacyLoaded(ipv6 bool) bool { return slices.Contains(LegacyTables(ipv6), table) }

// LegacyTables lists the legacy tables that are loaded. It looks in /proc, since
// any call of the legacy program loads the table that it is about.
func LegacyTables(ipv6 bool) []string {
	path := "/proc/thread-self/net/ip_tables_names"
	if ipv6 {
		path = "/proc/thread-self/net/ip6_tables_names"
	}
	names, _ := os.ReadFile(path)
	return strings.Fields(string(names))
}

func (f *Filter) nftTable() ruleset.Table {
	if f.IPv6 {
		return ruleset.Table{Family: unix.NFPROTO_IPV6, Name: table}
	}
	return ruleset.Table{Family: unix.NFPROTO_IPV4, Name: table}
}

func (f *Filter) iptables() (*iptables.IPTables, error) {
	if f.tool != nil {
		return f.tool, nil
	}
	protocol := iptables.ProtocolIPv4
	if f.IPv6 {
		protocol = iptables.ProtocolIPv6
	}
	tool, err := iptables.New(iptables.Path(f.Program), iptables.IPFamily(protocol), iptables.Timeout(lockSeconds))
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", f.Program, err)
	}
	f.tool = tool
	return tool, nil
}

// Chain reads a chain, once until the next write.
func (f *Filter) Chain(name string) (Chain, error) {
	if chain, ok := f.chains[name]; ok || !f.loaded {
		return chain, nil
	}
	read := f.readNft
	if f.Legacy {
		read = f.readLegacy
	}
	chain, err := read(name)
	if err != nil {
		return Chain{}, err
	}
	if f.chains == nil {
		f.chains = map[string]Chain{}
	}
	f.chains[name] = chain
	return chain, nil
}

func (f *Filter) readNft(name string) (Chain, error) {
	found, err := f.reader.Chain(f.nftTable(), name)
	if found == nil {
		return Chain{}, err
	}
	rules, err := f.reader.Rules(f.nftTable(), name)
	return Chain{Exists: true, Drops: found.Drops, Rules: rules}, err
}

func (f *Filter) readLegacy(name string) (Chain, error) {
	tool, err := f.iptables()
	if err != nil {
		return Chain{}, err
	}
	lines, err := tool.List(table, name)
	if isNotExist(err) {
		return Chain{}, nil
	} else if err != nil {
		return Chain{}, fmt.Errorf("list chain %s: %w", name, err)
	}
	return parseListing(lines), nil
}
