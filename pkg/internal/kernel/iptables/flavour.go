// Package iptables reads and writes the tables of iptables, in both of its
// flavours: nft and legacy.
//
// The outline of an nft chain comes straight from the kernel. That starts no
// process, and is not put off by native nftables rules. A legacy chain, and what
// any rule matches, come from the flavour's program, since each release has its
// own way to store a match. Only that program adds rules: one native rule would
// make iptables call the table incompatible.
package iptables

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// Flavour is one of the four programs, each of which has tables of its own.
type Flavour struct{ IPv6, Legacy bool }

// Flavours lists them all.
func Flavours() []Flavour {
	return []Flavour{{}, {Legacy: true}, {IPv6: true}, {IPv6: true, Legacy: true}}
}

// FlavourOf returns the flavour of a family, which is an NFPROTO constant.
func FlavourOf(family uint8, legacy bool) Flavour {
	return Flavour{IPv6: family == unix.NFPROTO_IPV6, Legacy: legacy}
}

// Family returns f's NFPROTO constant.
func (f Flavour) Family() uint8 {
	if f.IPv6 {
		return unix.NFPROTO_IPV6
	}
	return unix.NFPROTO_IPV4
}

// Command returns the plain name, iptables or ip6tables, which may be of either flavour.
func (f Flavour) Command() string {
	if f.IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// String returns the name of the flavour's own program, such as ip6tables-nft.
func (f Flavour) String() string {
	if f.Legacy {
		return f.Command() + "-legacy"
	}
	return f.Command() + "-nft"
}

// Installed reports whether the host has the plain command of a family.
func Installed(ipv6 bool) bool { return findProgram(Flavour{IPv6: ipv6}.Command()) != "" }

// program returns the host's program for f, or "". If that is the plain
// command, f is the host's primary flavour.
func (f Flavour) program() (path string, primary bool) {
	if plain := findProgram(f.Command()); plain != "" && isLegacy(plain) == f.Legacy {
		return plain, true
	}
	return findProgram(f.String()), false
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
