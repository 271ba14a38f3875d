package store

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Lease is the text of a lease file.
type Lease string

// leaseOf is empty for a holder whose ID is lost, and then only keeps the address taken.
func leaseOf(key kernel.Key) Lease {
	if key.ContainerID == "" {
		return ""
	}
	return Lease(key.ContainerID + separator + key.IfName)
}

// Key returns the holder. Old releases of host-local wrote no interface name.
func (l Lease) Key() kernel.Key {
	id, ifName, _ := strings.Cut(string(l), separator)
	return kernel.Key{ContainerID: id, IfName: ifName}
}

// Torn reports whether l names nobody, as after a power cut.
func (l Lease) Torn() bool {
	id := l.Key().ContainerID
	return id == "" || strings.ContainsFunc(id, func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsPrint(r) })
}

// Names reports whether l names key, with or without its interface.
func (l Lease) Names(key kernel.Key) bool {
	return l.text() == leaseOf(key).text() || l == Lease(key.ContainerID)
}

// text is l as JSON would keep it. Release 0.1.0 took interface names that are
// not UTF-8, and its records have U+FFFD for each such byte.
func (l Lease) text() string { return string([]rune(l)) }

// Remnant reports whether l is key's lease, or what damage could have left of it.
func (l Lease) Remnant(key kernel.Key) bool {
	return l.Torn() || strings.HasPrefix(leaseOf(key).text(), l.text())
}

// Folder is the path of one network's leases. Reading it takes no lock, so a
// lease that host-local is just writing may look torn.
type Folder string

func (f Folder) path(addr netip.Addr) string { return filepath.Join(string(f), addr.String()) }

// Get returns addr's lease, and whether there is one.
func (f Folder) Get(addr netip.Addr) (Lease, bool, error) {
	text, err := os.ReadFile(f.path(addr))
	if errors.Is(err, fs.ErrNotExist) {
		return "", false, nil
	}
	return Lease(strings.TrimSpace(string(text))), err == nil, err
}

// All returns every lease.
func (f Folder) All() (map[netip.Addr]Lease, error) {
	files, err := os.ReadDir(string(f))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	all := make(map[netip.Addr]Lease, len(files))
	for _, file := range files {
		addr, err := netip.ParseAddr(file.Name())
		if err != nil || !file.Type().IsRegular() {
			continue
		}
		if all[addr], _, err = f.Get(addr); err != nil {
			return nil, err
		}
	}
	return all, nil
}
