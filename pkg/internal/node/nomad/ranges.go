package nomad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
)

// A client's subnets have these prefix lengths.
const subnetBits4, subnetBits6 = 24, 64

// maxClients bounds how many subnets of a range are used.
const maxClients = 1 << 16

// Ranges are where clients' subnets come from: one of each family at most, IPv4 first.
type Ranges []netip.Prefix

// ParseRanges checks the job's variable cidrs.
func ParseRanges(texts []string) (Ranges, error) {
	var ranges Ranges
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		switch {
		case err != nil || !isUsable(prefix.Addr()):
			return nil, fmt.Errorf("cidrs has %q, which is no range of unicast addresses; write one such as 10.46.0.0/16", text)
		case prefix != prefix.Masked():
			return nil, fmt.Errorf("cidrs has %s, which has host bits set; write %s", prefix, prefix.Masked())
		case prefix.Bits() > subnetAt(prefix.Addr()).Bits():
			return nil, fmt.Errorf("cidrs has %s, and each client needs a /%d; write a wider range", prefix, subnetAt(prefix.Addr()).Bits())
		case slices.ContainsFunc(ranges, func(other netip.Prefix) bool { return other.Addr().Is6() == prefix.Addr().Is6() }):
			return nil, fmt.Errorf("cidrs has %s and another range of its family; write one of each family at most", prefix)
		}
		ranges = append(ranges, prefix)
	}
	if ranges == nil {
		return nil, errors.New("cidrs is empty; write a range such as 10.46.0.0/16")
	}
	slices.SortFunc(ranges, netip.Prefix.Compare)
	return ranges, nil
}

// subnetAt returns the client's subnet that addr lies in.
func subnetAt(addr netip.Addr) netip.Prefix {
	if addr.Is6() {
		return netip.PrefixFrom(addr, subnetBits6).Masked()
	}
	return netip.PrefixFrom(addr, subnetBits4).Masked()
}

// number counts the subnets of addr's family that come before its own.
func number(addr netip.Addr) uint64 {
	if addr.Is6() {
		return binary.BigEndian.Uint64(addr.AsSlice())
	}
	return uint64(binary.BigEndian.Uint32(addr.AsSlice()) >> (32 - subnetBits4))
}

// size counts the subnets of a range that are used.
func size(r netip.Prefix) uint64 {
	return min(uint64(1)<<min(subnetAt(r.Addr()).Bits()-r.Bits(), 32), maxClients)
}

// nth returns a range's n-th subnet, going round.
func nth(r netip.Prefix, n uint64) netip.Prefix {
	n = number(r.Addr()) + n%size(r)
	if r.Addr().Is6() {
		return subnetAt(netip.AddrFrom16([16]byte(append(binary.BigEndian.AppendUint64(nil, n), make([]byte, 8)...))))
	}
	return subnetAt(netip.AddrFrom4([4]byte(binary.BigEndian.AppendUint32(nil, uint32(n)<<(32-subnetBits4)))))
}

// capacity is how many clients r has room for.
func (r Ranges) capacity() uint64 { return min(size(r[0]), size(r[len(r)-1])) }

// with returns the subnets that go with first, which is the one that is claimed. Those of
// two clients differ as long as their first ones lie within capacity of each other.
func (r Ranges) with(first netip.Prefix) []netip.Prefix {
	if last := r[len(r)-1]; first.Addr().Is4() && last.Addr().Is6() {
		return []netip.Prefix{first, nth(last, number(first.Addr())%size(r[0]))}
	}
	return []netip.Prefix{first}
}

// offers reports whether first is one of the subnets that r gives out.
func (r Ranges) offers(first netip.Prefix) bool {
	return r[0].Contains(first.Addr()) && number(first.Addr())-number(r[0].Addr()) < r.capacity()
}

// keep returns what becomes of the subnets that a client holds. It takes none from an
// allocation and none from another client, and says so if that leaves them unlike r's.
func (r Ranges) keep(held []netip.Prefix, m machine) ([]netip.Prefix, *daemon.Warning) {
	if err := m.clash(r); err != nil {
		return held, &daemon.Warning{
			Message: err.Error(), Effect: "this client keeps the subnets and the ranges that it had", Remedy: "run the job gangway again with other cidrs",
		}
	}
	want := r.with(held[0])
	last := want[len(want)-1]
	inUse := len(m.allocations) > 0 && !slices.Contains(want, held[len(held)-1])
	taken := slices.ContainsFunc(m.others, func(c *client) bool { return slices.Contains(c.Subnets, last) })
	if r.offers(held[0]) && (slices.Equal(want, held) || !inUse && !taken) {
		return want, nil
	}
	return held, &daemon.Warning{
		Message: fmt.Sprintf("this client's subnets %v are not those that cidrs gives it", held), Minor: true,
		Effect: "it keeps them while it has allocations, or another client has the new ones", Remedy: "drain each client that says this",
	}
}

// free returns the subnets of the first client from start on, going round, of which none is taken.
func (r Ranges) free(start uint64, taken func([]netip.Prefix) bool) ([]netip.Prefix, error) {
	for i := range r.capacity() {
		if subnets := r.with(nth(r[0], (start+i)%r.capacity())); !taken(subnets) {
			return subnets, nil
		}
	}
	return nil, fmt.Errorf("the range %s is full, with %d clients; widen cidrs, or run `gangway-agent nomad free` for a client that has gone for good",
		slices.MinFunc(r, func(a, b netip.Prefix) int { return int(size(a)) - int(size(b)) }), r.capacity())
}
