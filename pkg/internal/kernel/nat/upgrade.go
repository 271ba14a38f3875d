package nat

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// This file reads the table that release 0.1.0 wrote. That table stands until
// the first ADD or repair of a later release.

// hasOldLayout reports whether the maps of ports on one address are still whole.
func (t *Tables) hasOldLayout() (bool, error) {
	whole, err := t.reader.HasSet(Inet, ip4.portMap(true))
	if !whole {
		return false, err
	}
	split, err := t.reader.HasSet(Inet, partOf(ip4.portMap(true), config.TCP))
	return !split, err
}

// asUpgrade makes one minor fault of the differences from an old table, which
// works as it is. They stay faults if one of its chains has lost its rules.
func (t *Tables) asUpgrade(faults []drift.Fault) ([]drift.Fault, error) {
	for _, chain := range []string{publishChain, "prerouting", "output", "forward"} {
		if rules, err := t.reader.Rules(Inet, chain); len(rules) == 0 {
			return faults, err
		}
	}
	return []drift.Fault{{
		Piece: drift.NAT, Minor: true, Mend: faults[0].Mend,
		Text: fmt.Sprintf("nftables table %s has the rules of an older release", Inet),
	}}, nil
}

// oldRule is what one of a network's rules compares.
type oldRule struct {
	purpose               string
	ipv6                  bool
	links                 []string
	sources, destinations []netip.Prefix
}

type oldRules []oldRule

func (rules oldRules) called(purpose string) oldRules {
	return slices.DeleteFunc(slices.Clone(rules), func(r oldRule) bool { return !strings.HasPrefix(r.purpose, purpose) })
}

func (rules oldRules) has(purpose string) bool { return len(rules.called(purpose)) > 0 }

// recallOld is Recall for a table with no settings chain. The rules of 0.1.0
// name their network and their purpose, and hold the lists themselves.
func (t *Tables) recallOld(n *store.Network) error {
	if old, err := t.hasOldLayout(); !old {
		return err
	}
	var rules oldRules
	for _, chain := range []string{"guard", "forward", closedChain, "postrouting"} {
		found, err := t.reader.Rules(Inet, chain)
		if err != nil {
			return err
		}
		for _, r := range found {
			label, _ := nft.Label(r.Comment)
			purpose, named := strings.CutPrefix(label, fmt.Sprintf("%.40s: ", n.Name))
			if rule := readOldRule(purpose, r); named && rule.concerns(n) {
				rules = append(rules, rule)
			}
		}
	}
	if rules.has("guard") {
		rules.recall(&n.Network)
	}
	return nil
}

// concerns tells n's rules from those of a network whose name starts alike.
func (r oldRule) concerns(n *store.Network) bool {
	if len(r.links) > 0 {
		return slices.Contains(r.links, n.Bridge)
	}
	return len(n.Subnets) == 0 || slices.ContainsFunc(n.Subnets, func(s store.Subnet) bool { return strings.HasSuffix(r.purpose, " "+s.Prefix.String()) })
}

func (rules oldRules) recall(n *config.Network) {
	hairpins, egress := rules.called("masquerade hairpin"), rules.called("masquerade egress")
	n.Publish.SNAT = len(hairpins) > 0
	n.Publish.MasqAll = n.Publish.SNAT && len(hairpins[0].sources) == 0
	n.Link.Masquerade = len(egress) > 0

	// Egress leaves out the network's subnets, its cluster, and what stays on the link.
	known := slices.Concat(ip4.onLink, ip6.onLink)
	for _, r := range egress {
		known = append(known, r.sources...)
	}
	unknown := func(prefixes []netip.Prefix) []netip.Prefix {
		found := slices.DeleteFunc(slices.Clone(prefixes), func(p netip.Prefix) bool { return slices.Contains(known, p) })
		known = append(known, found...)
		return found
	}
	fw := &n.Firewall
	fw.ClusterCIDRs, fw.IngressCIDRs = nil, nil
	for _, r := range egress {
		fw.ClusterCIDRs = append(fw.ClusterCIDRs, unknown(r.destinations)...)
	}

	isolated, publishedOnly := rules.has("no route to neighbours"), rules.called("published ports only")
	switch {
	case rules.has("same bridge only") && isolated:
		fw.Policy, isolated = config.PolicyIsolated, false
	case rules.has("same bridge only"):
		fw.Policy = config.PolicySameBridge
	case len(publishedOnly) > 0 || len(fw.ClusterCIDRs) > 0: // a cluster admits every source by default
		fw.Policy, known = config.PolicyPublished, slices.Clone(fw.ClusterCIDRs)
		for _, f := range families {
			// A family in which every source is admitted has no rule.
			admitted := []netip.Prefix{f.everywhere()}
			if at := slices.IndexFunc(publishedOnly, func(r oldRule) bool { return r.ipv6 == f.IPv6 }); at >= 0 {
				admitted = publishedOnly[at].sources
			}
			fw.IngressCIDRs = append(fw.IngressCIDRs, unknown(admitted)...)
		}
	default:
		fw.Policy = config.PolicyOpen
	}
	n.Link.PortIsolation = n.Link.PortIsolation || isolated
}

// readOldRule follows each load, through any mask, to its comparison. When nft
// reloads a rule, it loads only the leading bytes of a prefix such as a /16.
func readOldRule(purpose string, r ruleset.Rule) oldRule {
	rule := oldRule{purpose: purpose}
	var kind string
	var load, mask nlquery.Attrs
	for _, word := range r.Exprs.All() {
		data := word.Get(unix.NFTA_EXPR_DATA)
		switch name := word.Get(unix.NFTA_EXPR_NAME).Text(); name {
		case "bitwise":
			mask = data.Get(unix.NFTA_BITWISE_MASK, unix.NFTA_DATA_VALUE)
		case "cmp":
			if value := data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE); kind == "meta" {
				rule.readMeta(load.Get(unix.NFTA_META_KEY).Number(), value)
			} else if kind == "payload" {
				rule.readAddress(load.Get(unix.NFTA_PAYLOAD_OFFSET).Number(), mask, value)
			}
		default:
			kind, load, mask = name, data, nil
		}
	}
	return rule
}

func (r *oldRule) readMeta(key uint64, value nlquery.Attrs) {
	switch key {
	case unix.NFT_META_IIFNAME, unix.NFT_META_OIFNAME:
		r.links = append(r.links, value.Text())
	case unix.NFT_META_NFPROTO:
		r.ipv6 = value.Number() == unix.NFPROTO_IPV6
	}
}

func (r *oldRule) readAddress(offset uint64, mask, value []byte) {
	var padded [16]byte
	copy(padded[:], value)
	addr, isSource := netip.AddrFrom4([4]byte(padded[:])), offset == 12
	if r.ipv6 {
		addr, isSource = netip.AddrFrom16(padded), offset == 8
	}
	bits := 8 * len(value)
	if mask != nil {
		bits, _ = net.IPMask(mask).Size()
	}
	if prefix := netip.PrefixFrom(addr, bits); isSource {
		r.sources = append(r.sources, prefix)
	} else {
		r.destinations = append(r.destinations, prefix)
	}
}
