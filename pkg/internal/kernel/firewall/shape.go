package firewall

import (
	"encoding/binary"
	"hash/fnv"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/netfilter_ipv4/ip_tables.h and linux/netfilter_ipv6/ip6_tables.h.
const (
	legacyGetInfo    = 64
	legacyGetEntries = 65
	legacyNameSize   = 32
	legacyInfoSize   = 84
	// Where an entry holds its own length. Four more bytes lie between that and its counters.
	legacyLengthAt4 = 90
	legacyLengthAt6 = 142
)

// LegacyShape returns a digest of the legacy filter tables, whose changes the
// nftables generation does not count. It is empty if the host has none. It
// starts no process and loads no table.
func LegacyShape() string {
	tables := slices.Concat(legacyTable(false), legacyTable(true))
	if len(tables) == 0 {
		return ""
	}
	hash := fnv.New64a()
	_, _ = hash.Write(tables)
	return strconv.FormatUint(hash.Sum64(), 16)
}

// legacyTable returns a table's sizes and chain offsets, and then its entries
// without their counters.
func legacyTable(ipv6 bool) []byte {
	if !legacyLoaded(ipv6) {
		return nil
	}
	family, level, lengthAt := unix.AF_INET, unix.SOL_IP, legacyLengthAt4
	if ipv6 {
		family, level, lengthAt = unix.AF_INET6, unix.SOL_IPV6, legacyLengthAt6
	}
	info := make([]byte, legacyInfoSize)
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return info
	}
	defer unix.Close(fd)
	// The options read the table's name from the buffer, which no wrapper allows.
	get := func(option int, buf []byte) bool {
		copy(buf, table)
		size := uint32(len(buf))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
			uintptr(unsafe.Pointer(&buf[0])), uintptr(unsafe.Pointer(&size)), 0)
		return errno == 0
	}
	if !get(legacyGetInfo, info) {
		return info
	}
	size := binary.NativeEndian.Uint32(info[legacyInfoSize-4:])
	// C aligns the counters, and so the entries, to 8 bytes or, on some machines, to 4.
	for _, align := range []int{8, 4} {
		start := legacyNameSize + align
		buf := make([]byte, start+int(size))
		binary.NativeEndian.PutUint32(buf[legacyNameSize:], size)
		if get(legacyGetEntries, buf) {
			clearCounters(buf[start:], lengthAt, (lengthAt+6+align-1)&-align)
			return append(info, buf...)
		}
	}
	return info
}

func clearCounters(entries []byte, lengthAt, countersAt int) {
	for end := countersAt + 16; len(entries) >= end; {
		clear(entries[countersAt:end])
		length := int(binary.NativeEndian.Uint16(entries[lengthAt:]))
		entries = entries[min(max(length, end), len(entries)):]
	}
}
