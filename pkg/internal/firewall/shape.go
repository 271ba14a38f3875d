package firewall

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/netfilter_ipv4/ip_tables.h, and the same for IPv6.
const (
	legacyGetInfo  = 64
	legacyInfoSize = 84
)

// LegacyShape returns the sizes and chain offsets of the legacy filter tables,
// which change when a rule comes or goes. It starts no process and loads no table.
func LegacyShape() string { return legacyShape(false) + legacyShape(true) }

func legacyShape(ipv6 bool) string {
	if !legacyLoaded(ipv6) {
		return ""
	}
	family, level := unix.AF_INET, unix.SOL_IP
	if ipv6 {
		family, level = unix.AF_INET6, unix.SOL_IPV6
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	// The option reads the table's name from the buffer, which no wrapper allows.
	var info [legacyInfoSize]byte
	copy(info[:], table)
	size := uint32(len(info))
	_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), legacyGetInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return string(info[:])
}
