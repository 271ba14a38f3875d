package reference

import (
	"runtime"
	"structs"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/netfilter_ipv4/ip_tables.h. Those of ip6_tables.h are the same.
const (
	getInfo    = 64
	getEntries = 65
)

type tableInfo struct {
	_    structs.HostLayout
	name [32]byte
	_    [12]uint32
	size uint32
}

type entriesHeader struct {
	_    structs.HostLayout
	name [32]byte
	size uint32
}

// rulesStart returns where the rules follow an entriesHeader: they are aligned as
// C aligns their 64-bit counters, which on arm is not as Go does.
func rulesStart() uintptr {
	if runtime.GOARCH == "386" {
		return unsafe.Sizeof(entriesHeader{})
	}
	return (unsafe.Sizeof(entriesHeader{}) + 7) &^ 7
}

// legacyImage returns a loaded legacy table as the kernel holds it, where the
// names of chains and the comments stand as plain text.
func legacyImage(table string, ipv6 bool) ([]byte, error) {
	family, level := unix.AF_INET, unix.IPPROTO_IP
	if ipv6 {
		family, level = unix.AF_INET6, unix.IPPROTO_IPV6
	}
	fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	get := func(option int, value unsafe.Pointer, size uintptr) error {
		length := uint32(size)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option), uintptr(value), uintptr(unsafe.Pointer(&length)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	}

	var info tableInfo
	copy(info.name[:], table)
	if err := get(getInfo, unsafe.Pointer(&info), unsafe.Sizeof(info)); err != nil {
		return nil, err
	}
	start := rulesStart()
	image := make([]byte, start+uintptr(info.size))
	header := (*entriesHeader)(unsafe.Pointer(&image[0]))
	header.name, header.size = info.name, info.size
	return image[start:], get(getEntries, unsafe.Pointer(header), uintptr(len(image)))
}
