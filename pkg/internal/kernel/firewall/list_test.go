package firewall

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// accepts walks c as the kernel would, and counts the rules that addr meets.
func (c *listChain) accepts(addr netip.Addr) (accepted bool, met int) {
	for _, b := range c.branches {
		met++
		if !b.prefix.Contains(addr) {
			continue
		}
		if b.next == nil {
			return true, met
		}
		accepted, below := b.next.accepts(addr)
		met += below
		if accepted {
			return true, met
		}
	}
	return false, met
}

func (c *listChain) depth() int {
	deepest := 0
	for _, b := range c.branches {
		if b.next != nil {
			deepest = max(deepest, b.next.depth())
		}
	}
	return deepest + 1
}

func TestTreeAcceptsExactlyItsList(t *testing.T) {
	dice := rand.New(rand.NewPCG(1, 2))
	random := func(size, zeros int) netip.Addr {
		raw := make([]byte, size)
		for i := range raw {
			raw[i] = byte(dice.Uint32()) & byte(0xff>>min(max(zeros-8*i, 0), 8))
		}
		addr, _ := netip.AddrFromSlice(raw)
		return addr
	}
	for name, pick := range map[string]func() netip.Prefix{
		"scattered":   func() netip.Prefix { return netip.PrefixFrom(random(4, 0), 20+dice.IntN(13)) },
		"overlapping": func() netip.Prefix { return netip.PrefixFrom(random(4, 14), 27+dice.IntN(6)) },
		"IPv6":        func() netip.Prefix { return netip.PrefixFrom(random(16, 3), 32+dice.IntN(97)) },
		"lopsided":    func() netip.Prefix { return netip.PrefixFrom(random(16, dice.IntN(120)), 128) },
	} {
		for _, size := range []int{longestInline + 1, fanOut + 1, 10000} {
			var list []netip.Prefix
			for range size {
				list = append(list, pick().Masked())
			}
			tree := newTree("-s", list)
			for range 300 {
				entry := list[dice.IntN(size)].Addr()
				for _, addr := range []netip.Addr{entry, entry.Prev(), entry.Next(), pick().Addr()} {
					want := slices.ContainsFunc(list, func(p netip.Prefix) bool { return p.Contains(addr) })
					if got, met := tree.accepts(addr); got != want || met > 6*fanOut {
						t.Fatalf("%s, %d entries: %v is accepted: %t, after %d rules", name, size, addr, got, met)
					}
				}
			}
			// nftables allows 16 levels of jumps.
			if depth := tree.depth(); depth > 8 {
				t.Errorf("%s, %d entries: the tree is %d deep", name, size, depth)
			}
			slices.Reverse(list)
			if newTree("-s", list).name != tree.name || newTree("-d", list).name == tree.name {
				t.Errorf("%s, %d entries: the name does not follow from the content", name, size)
			}
		}
	}
}
