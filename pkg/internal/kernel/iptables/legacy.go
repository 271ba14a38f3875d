package iptables

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/netfilter_ipv4/ip_tables.h and linux/netfilter_ipv6/ip6_tables.h.
const (
	getInfo                              = 64
	getEntries                           = 65
	getMatchRevision4, getMatchRevision6 = 66, 68

	nameSize = 32
	// Offsets in struct ipt_getinfo. The first holds where FORWARD's policy is among the entries.
	forwardPolicyAt, sizeAt, infoSize = 64, 80, 84
)

// rawTable is a legacy table as the kernel holds it, less its counters. gangway
// never decodes its rules. It is empty if the table is not loaded.
//
// go-iptables cannot stand in. The kernel counts no changes to these tables, and a
// table's size misses a moved jump, so the stamp needs their content under the host's
// lock, where no program may run. And k3s and others keep their iptables-legacy to
// themselves, so a host may have a table and no program to list it.
type rawTable struct {
	info, entries []byte
	forwardDrops  bool
}

// aligned rounds up as C does for a 64-bit counter. On 32-bit ARM that is to 8,
// where Go aligns to 4, so no Go struct can stand in for C's.
func aligned(offset int) int {
	if runtime.GOARCH == "386" {
		return (offset + 3) &^ 3
	}
	return (offset + 7) &^ 7
}

var native = binary.NativeEndian

// LegacyTables lists the legacy tables that are loaded. It looks in /proc, since
// any other question about a table loads it.
func LegacyTables(ipv6 bool) []string {
	path := "/proc/thread-self/net/ip_tables_names"
	if ipv6 {
		path = "/proc/thread-self/net/ip6_tables_names"
	}
	names, _ := os.ReadFile(path)
	return strings.Fields(string(names))
}

// LegacyDigest returns a digest of the legacy filter tables, whose changes the
// nftables generation does not count. It is empty if the host has none. It
// starts no process and loads no table.
func LegacyDigest() string {
	hash, loaded := fnv.New64a(), false
	for _, ipv6 := range []bool{false, true} {
		switch raw, err := readRaw(ipv6, "filter"); {
		case err != nil:
			return "unreadable" // whoever verifies the rules next reports why
		case raw.info != nil:
			_, _ = hash.Write(raw.info)
			_, _ = hash.Write(raw.entries)
			loaded = true
		}
	}
	if !loaded {
		return ""
	}
	return strconv.FormatUint(hash.Sum64(), 16)
}

// Mentions reports whether a legacy table has text in a chain's name or a comment.
// It starts no process.
func (t *Table) Mentions(text string) (bool, error) {
	err := t.loadRaw()
	return err == nil && bytes.Contains(t.raw.entries, []byte(text)), err
}

// ForwardDrops reports whether the policy of a legacy table's FORWARD is DROP.
// It needs no program.
func (t *Table) ForwardDrops() (bool, error) {
	err := t.loadRaw()
	return err == nil && t.raw.forwardDrops, err
}

func (t *Table) loadRaw() error {
	if t.raw != nil {
		return nil
	}
	raw, err := readRaw(t.IPv6, t.Name)
	if err != nil {
		return fmt.Errorf("read table %s of %s: %w", t.Name, t.Flavour, err)
	}
	t.raw = &raw
	return nil
}

// readRaw copies a legacy table from the kernel.
func readRaw(ipv6 bool, table string) (rawTable, error) {
	if !slices.Contains(LegacyTables(ipv6), table) {
		return rawTable{}, nil
	}
	// The kernel says EAGAIN if the table changes its size between the two questions.
	for tries := 1; ; tries++ {
		raw := rawTable{info: make([]byte, infoSize)}
		if err := askLegacy(ipv6, getInfo, table, raw.info); err != nil {
			return rawTable{}, err
		}
		size, start := native.Uint32(raw.info[sizeAt:]), aligned(nameSize+4)
		buf := make([]byte, start+int(size))
		native.PutUint32(buf[nameSize:], size)
		raw.entries = buf[start:]
		err := askLegacy(ipv6, getEntries, table, buf)
		if err == nil {
			err = raw.scan(ipv6)
		}
		if !errors.Is(err, unix.EAGAIN) || tries == 100 {
			return raw, err
		}
	}
}

// scan clears each entry's counters, and notes FORWARD's policy.
func (raw *rawTable) scan(ipv6 bool) error {
	// In struct ipt_entry and ip6t_entry, the counters follow the entry's length and
	// one more field. A policy is an entry that ends in its verdict.
	const countersSize, drop = 16, -1
	lengthAt := 90
	if ipv6 {
		lengthAt = 142
	}
	headerSize := aligned(lengthAt+6) + countersSize
	for at, length := 0, 0; at < len(raw.entries); at += length {
		entry := raw.entries[at:]
		if len(entry) >= headerSize {
			length = int(native.Uint16(entry[lengthAt:]))
		}
		if length < headerSize || length > len(entry) {
			return errors.New("its entries are not laid out as expected")
		}
		clear(entry[headerSize-countersSize : headerSize])
		if at == int(native.Uint32(raw.info[forwardPolicyAt:])) {
			raw.forwardDrops = int32(native.Uint32(entry[length-aligned(4):])) == drop
		}
	}
	return nil
}

// legacyLacksMatch has the kernel load a match's module, and reports whether there is none.
func legacyLacksMatch(ipv6 bool, match string) bool {
	const revisionSize = 30
	option := getMatchRevision4
	if ipv6 {
		option = getMatchRevision6
	}
	return errors.Is(askLegacy(ipv6, option, match, make([]byte, revisionSize)), unix.ENOENT)
}

// askLegacy gets a socket option that reads a name from its buffer, which no
// wrapper of getsockopt allows.
func askLegacy(ipv6 bool, option int, name string, buf []byte) error {
	family, level := unix.AF_INET, unix.SOL_IP
	if ipv6 {
		family, level = unix.AF_INET6, unix.SOL_IPV6
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	copy(buf, name)
	size := uint32(len(buf))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
		uintptr(unsafe.Pointer(&buf[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return os.NewSyscallError("getsockopt", errno)
	}
	return nil
}
