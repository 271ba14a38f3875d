package nat

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// Binding is a published port in one family.
type Binding struct {
	Protocol config.Protocol
	// Host has the unspecified address for a port on every address.
	Host   netip.AddrPort
	Target netip.AddrPort
}

// Port returns b as a runtime would ask for it.
func (b Binding) Port() config.Port {
	return config.Port{Protocol: b.Protocol, HostIP: b.Host.Addr(), HostPort: b.Host.Port(), ContainerPort: b.Target.Port()}
}

// PortElements returns the elements that publish r's ports, in each family that
// r has an address of.
func PortElements(r *kernel.Attachment) []Element {
	var elements []Element
	for _, f := range families {
		target, ok := r.Target(f.IPv6)
		if !ok {
			continue
		}
		for p := range r.Ports.All() {
			if !p.HostIP.IsValid() || p.HostIP.Is6() == f.IPv6 {
				value := appendPort(target.AsSlice(), p.ContainerPort)
				elements = append(elements, Element{f.slot(p.Protocol, p.HostIP, p.HostPort), string(value), r.Name})
			}
		}
	}
	return elements
}

// slot encodes a key. Each field of a concatenation is padded to 4 bytes.
func (f family) slot(protocol config.Protocol, addr netip.Addr, port uint16) Slot {
	key := make([]byte, 0, 24)
	withAddress := addr.IsValid() && !addr.IsUnspecified()
	if withAddress {
		key = append(key, addr.AsSlice()...)
	}
	return Slot{f.portMap(withAddress), string(appendPort(append(key, uint8(protocol), 0, 0, 0), port))}
}

func appendPort(b []byte, port uint16) []byte {
	return append(binary.BigEndian.AppendUint16(b, port), 0, 0)
}

// Binding decodes e, if it publishes a port.
func (e Element) Binding() (Binding, bool) {
	target, ok := netip.AddrFromSlice([]byte(e.value[:max(len(e.value)-4, 0)]))
	if !ok || len(e.key) < 8 {
		return Binding{}, false
	}
	tail := []byte(e.key[len(e.key)-8:])
	host, ok := netip.AddrFromSlice([]byte(e.key[:len(e.key)-8]))
	if !ok {
		host = netip.PrefixFrom(target, 0).Masked().Addr()
	}
	return Binding{
		Protocol: config.Protocol(tail[0]),
		Host:     netip.AddrPortFrom(host, binary.BigEndian.Uint16(tail[4:])),
		Target:   netip.AddrPortFrom(target, binary.BigEndian.Uint16([]byte(e.value[len(e.value)-4:]))),
	}, true
}

// wildcard returns the slot of b's port on every address.
func (b Binding) wildcard() Slot {
	return familyOf(b.Host.Addr()).slot(b.Protocol, netip.Addr{}, b.Host.Port())
}

// Conflicts returns the published elements that bind(2) would set against want:
// those on the same port where the addresses are equal or either is a wildcard.
// As for host listeners, a wildcard does not claim the addresses it leaves out.
func (t *Tables) Conflicts(want []Element) (map[Slot]Element, error) {
	probes := slices.Clone(want)
	wildcards := make(map[Slot]bool, len(want))
	addressMaps := map[string]bool{}
	for _, e := range want {
		switch b, _ := e.Binding(); {
		case b.Host.Addr().IsUnspecified():
			wildcards[e.Slot] = true
			addressMaps[familyOf(b.Host.Addr()).portMap(true)] = true
		case Covers(b.Host.Addr()):
			probes = append(probes, Element{Slot: b.wildcard()})
		}
	}
	found, err := t.Holders(probes)
	if err != nil {
		return nil, err
	}
	specific, err := t.list(slices.Collect(maps.Keys(addressMaps))...)
	for slot, e := range specific {
		if b, ok := e.Binding(); ok && wildcards[b.wildcard()] && Covers(b.Host.Addr()) {
			found[slot] = e
		}
	}
	return found, err
}
