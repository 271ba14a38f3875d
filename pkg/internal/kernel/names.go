package kernel

import "net/netip"

const (
	// NamesPort is the agent's, on the gateway. Only root can take it while the agent is away.
	NamesPort = 653
	// DNSPort is everyone else's.
	DNSPort = 53
)

// NameServer returns the address that a cluster's jobs send their lookups to. It is
// no host's, so that a job can publish port 53.
func NameServer(ipv6 bool) netip.Addr {
	if ipv6 {
		return netip.AddrFrom16([16]byte{0xfd, 0x67, 0x67, 0x77, 0, 0x46, 15: 0x53})
	}
	return netip.AddrFrom4([4]byte{169, 254, 46, 53})
}
