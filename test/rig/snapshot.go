package rig

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/google/go-cmp/cmp"
	"github.com/vishvananda/netlink"
)

// A Snapshot describes a node, one fact a line. Each line starts with "link",
// "addr", "route", "nft", the name of an iptables flavour, or "file".
//
// It leaves out what changes by itself or is no one's property: counters,
// carrier, link-local addresses, the elements of udp_seen, folders, lock files,
// last_reserved_ip and libcni's cache.
type Snapshot []string

// Snapshot describes the node's links, addresses and routes.
func (n *Node) Snapshot() Snapshot {
	n.t.Helper()
	var s Snapshot
	n.MustDo(func() error {
		links, err := netlinksafe.LinkList()
		if err != nil {
			return err
		}
		names := map[int]string{}
		for _, link := range links {
			names[link.Attrs().Index] = link.Attrs().Name
		}
		for _, link := range links {
			a := link.Attrs()
			s = append(s, fmt.Sprintf("link %s type %s mac %s mtu %d up %t master %q alias %q",
				a.Name, link.Type(), a.HardwareAddr, a.MTU, a.Flags&net.FlagUp != 0, names[a.MasterIndex], a.Alias))
		}
		addrs, err := netlinksafe.AddrList(nil, netlink.FAMILY_ALL)
		if err != nil {
			return err
		}
		for _, addr := range addrs {
			if !addr.IP.IsLinkLocalUnicast() {
				s = append(s, fmt.Sprintf("addr %s dev %s", addr.IPNet, names[addr.LinkIndex]))
			}
		}
		routes, err := netlinksafe.RouteList(nil, netlink.FAMILY_ALL)
		for _, r := range routes {
			if r.Dst == nil || !r.Dst.IP.IsLinkLocalUnicast() {
				s = append(s, fmt.Sprintf("route %s via %s dev %s metric %d", r.Dst, r.Gw, names[r.LinkIndex], r.Priority))
			}
		}
		return err
	})
	slices.Sort(s)
	return s
}

// Snapshot describes the host's links, addresses, routes, nftables ruleset,
// iptables rules and the files under /var/lib/cni.
func (h *Host) Snapshot() Snapshot {
	h.t.Helper()
	s := h.Node.Snapshot()
	add := func(kind, text string) {
		for line := range strings.Lines(text) {
			if line = strings.TrimSpace(line); line != "" {
				s = append(s, kind+" "+line)
			}
		}
	}
	add("nft", h.Nft("ruleset"))
	for _, flavour := range []string{"iptables", "ip6tables", "iptables-legacy", "ip6tables-legacy"} {
		if _, err := exec.LookPath(flavour + "-save"); err == nil || !strings.HasSuffix(flavour, "-legacy") {
			add(flavour, h.IptablesSave(flavour))
		}
	}
	h.MustDo(func() error {
		return filepath.WalkDir(StateDir, func(path string, entry fs.DirEntry, err error) error {
			switch {
			case errors.Is(err, fs.ErrNotExist): // a runtime's DEL may be under way
				return nil
			case err != nil:
				return err
			case path == StateDir+"/results":
				return fs.SkipDir
			case entry.IsDir(), entry.Name() == "lock", strings.HasPrefix(entry.Name(), "last_reserved_ip."):
				return nil
			}
			text, err := os.ReadFile(path)
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			s = append(s, fmt.Sprintf("file %s %q", path, text))
			return err
		})
	})
	return s
}

var (
	nftElements   = regexp.MustCompile(`(?m)^\t\telements = \{([^}]*)\}\n`)
	nftUDPSeen    = regexp.MustCompile(`(\tset udp_seen\w* \{[^{}]*)\t\telements = \{[^}]*\}\n`)
	nftCount      = regexp.MustCompile(`\t# count \d+`)
	iptablesNoise = regexp.MustCompile(`(?m)^#.*\n| \[\d+:\d+\]$`)
)

// Nft returns the output of "nft list what...", with no counters, with udp_seen
// empty, and with the elements of other sets sorted, one a line.
func (n *Node) Nft(what ...string) string {
	n.t.Helper()
	text := n.Run("nft", append([]string{"--stateless", "list"}, what...)...)
	text = nftUDPSeen.ReplaceAllString(nftCount.ReplaceAllString(text, ""), "$1")
	return nftElements.ReplaceAllStringFunc(text, func(block string) string {
		elements := strings.Split(nftElements.FindStringSubmatch(block)[1], ",")
		for i, element := range elements {
			elements[i] = "\t\t\t" + strings.TrimSpace(element) + ",\n"
		}
		slices.Sort(elements)
		return "\t\telements = {\n" + strings.Join(elements, "") + "\t\t}\n"
	})
}

// IptablesSave returns the rules of a flavour, such as "ip6tables" or
// "iptables-legacy", with no comment lines or counters.
func (n *Node) IptablesSave(flavour string) string {
	n.t.Helper()
	return iptablesNoise.ReplaceAllString(n.Run(flavour+"-save"), "")
}

// Without returns the lines that contain none of texts.
func (s Snapshot) Without(texts ...string) Snapshot {
	return slices.DeleteFunc(slices.Clone(s), func(line string) bool { return containsAny(line, texts) })
}

// Matching returns the lines that contain any of texts.
func (s Snapshot) Matching(texts ...string) Snapshot {
	return slices.DeleteFunc(slices.Clone(s), func(line string) bool { return !containsAny(line, texts) })
}

func containsAny(line string, texts []string) bool {
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(line, text) })
}

// Diff shows what went (-) and came (+) between s and later. It is empty if
// they are equal.
func (s Snapshot) Diff(later Snapshot) string {
	return cmp.Diff(s.String(), later.String())
}

func (s Snapshot) String() string { return strings.Join(s, "\n") }

// Unchanged fails the test unless the host is as it was at before.
func (h *Host) Unchanged(before Snapshot) {
	h.t.Helper()
	if diff := before.Diff(h.Snapshot()); diff != "" {
		h.t.Errorf("%s changed (-before +now):\n%s", h.Name, diff)
	}
}
