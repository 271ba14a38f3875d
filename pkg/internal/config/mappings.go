package config

import (
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

var mappingKeys = []string{"hostPort", "containerPort", "protocol", "hostIP"}

func (p *parser) ports(list gjson.Result) []Port {
	var ports []Port
	var offsets []int
	p.Each(list, func(v gjson.Result) {
		if port, ok := p.port(v); ok {
			ports, offsets = append(ports, port), append(offsets, v.Index)
		}
	})
	return p.fold(ports, offsets)
}

// port returns false for a mapping that is at fault or is to be skipped.
func (p *parser) port(v gjson.Result) (Port, bool) {
	before := p.Failures
	// No map here: a request may hold tens of thousands of these.
	var hostPort, containerPort, protocol, hostIP gjson.Result
	isObject := p.members(v, mappingKeys, func(key string, value gjson.Result) {
		switch key {
		case "hostPort":
			hostPort = value
		case "containerPort":
			containerPort = value
		case "protocol":
			protocol = value
		default:
			hostIP = value
		}
	})
	if !isObject {
		return Port{}, false
	}
	port := Port{
		HostPort:      p.portNumber(v, "hostPort", hostPort),
		ContainerPort: p.portNumber(v, "containerPort", containerPort),
		Protocol:      p.protocol(protocol),
	}
	var usable bool
	port.HostIP, usable = p.hostIP(hostIP)
	return port, usable && p.Failures == before
}

func (p *parser) portNumber(mapping gjson.Result, key string, v gjson.Result) uint16 {
	if !v.Exists() {
		p.missing(mapping, key, "add a port from 1 to 65535")
	}
	return uint16(p.number(v, 1, math.MaxUint16))
}

func (p *parser) protocol(v gjson.Result) Protocol {
	switch s := p.Text(v); {
	case s == "" || strings.EqualFold(s, "tcp"):
		return TCP
	case strings.EqualFold(s, "udp"):
		return UDP
	case strings.EqualFold(s, "sctp"):
		return SCTP
	default:
		p.Invalid(v, "cannot be published; use tcp, udp or sctp")
		return 0
	}
}

// hostIP returns false for an address that no port can be published on. The
// reference publishes nothing there and succeeds, so under its name it is no fault.
func (p *parser) hostIP(v gjson.Result) (netip.Addr, bool) {
	s := p.Text(v)
	if s == "" {
		return netip.Addr{}, true
	}
	var why string
	switch addr, ok := parseAddr(s); {
	case !ok:
		why = "is not an IP address; write one of the host's, such as 127.0.0.1, or leave it empty for all"
	case addr == netip.IPv6Loopback():
		why = "cannot work, since the kernel does not route ::1 to a container; use 127.0.0.1"
	case addr.IsMulticast():
		why = "is a multicast address; write one of the host's, or leave it empty for all"
	default:
		return addr, true
	}
	if p.strict() {
		p.Invalid(v, "%s", why)
	}
	return netip.Addr{}, false
}

// claim is the host's side of a mapping.
type claim struct {
	addr     netip.Addr
	port     uint16
	protocol Protocol
}

// Localhosts are the loopback addresses that a port with no hostIP answers on. The second
// is the host's own name on Debian. The rest stay the host's, such as a stub resolver's 127.0.0.53.
var Localhosts = []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.AddrFrom4([4]byte{127, 0, 1, 1})}

// covering returns the host addresses whose mappings take all of addr's
// traffic, narrowest first.
func covering(addr netip.Addr) (addrs [3]netip.Addr, n int) {
	switch {
	case !addr.IsValid() || addr.IsLoopback() && !slices.Contains(Localhosts, addr):
		return [3]netip.Addr{addr}, 1
	case addr.IsUnspecified():
		return [3]netip.Addr{addr, {}}, 2
	case addr.Is4():
		return [3]netip.Addr{addr, netip.IPv4Unspecified(), {}}, 3
	default:
		return [3]netip.Addr{addr, netip.IPv6Unspecified(), {}}, 3
	}
}

// fold drops each mapping that another one covers, and refuses it if the two
// lead to different container ports. Under the reference's name the earlier
// of the two wins instead, as its rule would.
func (p *parser) fold(ports []Port, offsets []int) []Port {
	if len(ports) < 2 {
		return ports
	}
	first := make(map[claim]int, len(ports))
	for i := len(ports) - 1; i >= 0; i-- {
		first[claim{ports[i].HostIP, ports[i].HostPort, ports[i].Protocol}] = i
	}
	kept := make([]Port, 0, len(ports))
	for i, port := range ports {
		keep := true
		addrs, n := covering(port.HostIP)
		for _, addr := range addrs[:n] {
			j, ok := first[claim{addr, port.HostPort, port.Protocol}]
			if !ok || j == i {
				continue
			}
			if ports[j].ContainerPort == port.ContainerPort || !p.strict() && j < i {
				keep = false
			} else if p.strict() || port.HostIP.IsUnspecified() {
				p.Invalid(gjson.Result{Type: gjson.Number, Raw: port.String(), Index: offsets[i]},
					"leads to container port %d, but another mapping sends it to %d; pick another host port",
					port.ContainerPort, ports[j].ContainerPort)
			} else {
				break
			}
		}
		if keep {
			kept = append(kept, port)
		}
	}
	return kept
}
