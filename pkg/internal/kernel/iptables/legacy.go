package iptables

import (
	"encoding/binary"
	"errors"
	"hash/fnv"
	"os"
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
	// Offsets in struct ipt_getinfo.
	validHooksAt, hookEntryAt, sizeAt, infoSize = 32, 36, 80, 84
)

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
		switch image, err := readImage(ipv6, "filter"); {
		case err != nil:
			return "unreadable" // whoever verifies the rules next reports why
		case image.info != nil:
			image.clearCounters()
			_, _ = hash.Write(image.info)
			_, _ = hash.Write(image.entries)
			loaded = true
		}
	}
	if !loaded {
		return ""
	}
	return strconv.FormatUint(hash.Sum64(), 16)
}

// readImage copies a legacy table from the kernel. It is empty if the table is not loaded.
func readImage(ipv6 bool, table string) (image, error) {
	if !slices.Contains(LegacyTables(ipv6), table) {
		return image{}, nil
	}
	// The kernel says EAGAIN if the table changes its size between the two questions.
	for tries := 1; ; tries++ {
		found := image{layout: layoutOf(ipv6, counterAlignment), info: make([]byte, infoSize)}
		if err := askLegacy(ipv6, getInfo, table, found.info); err != nil {
			return image{}, err
		}
		size, start := native.Uint32(found.info[sizeAt:]), aligned(nameSize+4, counterAlignment)
		buf := make([]byte, start+int(size))
		native.PutUint32(buf[nameSize:], size)
		found.entries = buf[start:]
		if err := askLegacy(ipv6, getEntries, table, buf); !errors.Is(err, unix.EAGAIN) || tries == 100 {
			return found, err
		}
	}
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
