package rig

import "net/netip"

// RemoteHost makes a host on a second LAN behind the same router. A LAN has at most one.
func (l *LAN) RemoteHost(name string, options ...HostOption) *Host {
	l.Router.t.Helper()
	net4, net6 := netip.MustParsePrefix("203.0.113.0/24"), netip.MustParsePrefix("2001:db8:3::/64")
	h := NewHost(l.Router.t, name, options...)
	l.cable(h.Node, "remote", net4, net6, l.nextSeat())
	l.Router.Sh(`ip addr add %s/24 dev remote
		ip addr add %s/64 dev remote nodad
		ip link set remote up`, nth(net4, 1), nth(net6, 1))
	l.awaitLink(h.Node, "remote")
	return h
}
