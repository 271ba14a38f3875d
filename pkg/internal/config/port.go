package config

import (
	"fmt"
	"net/netip"
	"strconv"
)

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a port can be published in.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	case SCTP:
		return "sctp"
	default:
		return strconv.Itoa(int(p))
	}
}

// Port is one published port.
type Port struct {
	Protocol Protocol
	// HostIP is zero for every address of both families, and 0.0.0.0 or ::
	// for every address of one. It is never IPv4-mapped and has no zone.
	HostIP        netip.Addr
	HostPort      uint16
	ContainerPort uint16
}

// String names the host's side, as in 8080/tcp or 192.0.2.1:8080/tcp.
func (p Port) String() string {
	if !p.HostIP.IsValid() || p.HostIP.IsUnspecified() {
		return fmt.Sprintf("%d/%s", p.HostPort, p.Protocol)
	}
	return fmt.Sprintf("%s/%s", netip.AddrPortFrom(p.HostIP, p.HostPort), p.Protocol)
}
