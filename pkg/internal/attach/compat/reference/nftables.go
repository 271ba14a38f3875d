package reference

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// On nftables, a container's rules are told by their comments:
//
//	ip, ip6 cni_hostport         hostports, hostip_hostports, masquerading  ID
//	inet cni_plugins_masquerade  masq_checks  <hash>-<hash>, net: NET, if: IFNAME, id: ID
//	bridge nat                   PREROUTING   macspoofchk-ID-IFNAME, a jump to two chains of its own
const (
	portsTable      = "cni_hostport"
	hairpinChain    = "masquerading"
	masqueradeTable = "cni_plugins_masquerade"
	spoofPrefix     = "macspoofchk-"
)

func masqueradeLabel(network string, key kernel.Key) string {
	return digest(network, 16) + "-" + digest(key.IfName+":"+key.ContainerID, 16)
}

func spoofLabel(key kernel.Key) string { return spoofPrefix + key.ContainerID + "-" + key.IfName }

type nativeRule struct {
	chain  string
	handle uint64
}

func findNative(reader ruleset.Reader, parts config.Parts) (found []Group, err error) {
	// read adds the group that describe makes of each rule, or adds the rule to one that is there.
	read := func(table ruleset.Table, chain string, describe func(ruleset.Rule) Group) {
		rules, readErr := reader.Rules(table, chain)
		err = errors.Join(err, readErr)
		for _, r := range rules {
			g := describe(r)
			if r.Comment == "" || !parts.Has(g.Part) {
				continue
			}
			at := slices.IndexFunc(found, func(f Group) bool {
				return f.removal.table == table && f.label == g.label && f.ContainerID == g.ContainerID && f.Addr == g.Addr
			})
			if at < 0 {
				g.removal.table = table
				at, found = len(found), append(found, g)
			} else {
				found[at].Ports = append(found[at].Ports, g.Ports...)
			}
			found[at].removal.rules = append(found[at].removal.rules, nativeRule{chain, r.Handle})
		}
	}
	if parts.Has(config.PartLink) {
		read(ruleset.Table{Family: unix.NFPROTO_INET, Name: masqueradeTable}, "masq_checks", describeMasquerade)
		read(ruleset.Table{Family: unix.NFPROTO_BRIDGE, Name: "nat"}, "PREROUTING", describeSpoofCheck)
	}
	for _, family := range []uint8{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6} {
		table := ruleset.Table{Family: family, Name: portsTable}
		if !parts.Has(config.PartPorts) {
			break
		}
		if state, readErr := reader.Table(table); !state.Exists {
			err = errors.Join(err, readErr)
			continue
		}
		read(table, "hostip_hostports", describePort)
		read(table, "hostports", describePort)
		read(table, hairpinChain, describeHairpin)
	}
	return found, err
}

func describeMasquerade(r ruleset.Rule) Group {
	label, rest, _ := strings.Cut(r.Comment, ", net: ")
	g := Group{Part: config.PartLink, label: label, Addr: readTerms(r).source}
	if network, _, whole := strings.Cut(rest, ", if: "); whole { // a long comment is cut short
		g.Network = network
	}
	return g
}

func describeSpoofCheck(r ruleset.Rule) Group {
	if !r.Jumps || !strings.HasPrefix(r.Comment, spoofPrefix) {
		return Group{}
	}
	return Group{Part: config.PartLink, Link: readTerms(r).link, label: r.Comment, removal: removal{chains: []string{r.Target, r.Target + "-mac"}}}
}

func describePort(r ruleset.Rule) Group {
	t := readTerms(r)
	return Group{Part: config.PartPorts, ContainerID: r.Comment, Addr: t.target, Ports: []config.Port{
		{Protocol: t.protocol, HostIP: t.destination, HostPort: t.port, ContainerPort: t.targetPort},
	}}
}

func describeHairpin(r ruleset.Rule) Group {
	return Group{Part: config.PartPorts, ContainerID: r.Comment, Addr: readTerms(r).destination}
}

// terms is what one of the reference's rules matches, and where its DNAT leads.
type terms struct {
	source, destination, target netip.Addr
	protocol                    config.Protocol
	port, targetPort            uint16
	link                        string
}

func readTerms(r ruleset.Rule) (t terms) {
	// Where the addresses lie in the headers of IPv4 and IPv6.
	const source4, source6, destination4, destination6 = 12, 8, 16, 24
	// loaded names the last expression that filled a register, and from says from where.
	var loaded string
	var from nlquery.Attrs
	for _, expr := range r.Exprs.All() {
		name, data := expr.Get(unix.NFTA_EXPR_NAME).Text(), expr.Get(unix.NFTA_EXPR_DATA)
		switch name {
		case "cmp":
			value := data.Get(unix.NFTA_CMP_DATA, unix.NFTA_DATA_VALUE)
			addr, _ := netip.AddrFromSlice(value)
			offset := from.Get(unix.NFTA_PAYLOAD_OFFSET).Number()
			switch {
			case loaded == "meta" && from.Get(unix.NFTA_META_KEY).Number() == unix.NFT_META_L4PROTO:
				t.protocol = config.Protocol(value.Number())
			case loaded == "meta" && from.Get(unix.NFTA_META_KEY).Number() == unix.NFT_META_IIFNAME:
				t.link = value.Text()
			case loaded != "payload":
			case from.Get(unix.NFTA_PAYLOAD_BASE).Number() == unix.NFT_PAYLOAD_TRANSPORT_HEADER:
				t.port = uint16(value.Number())
			case offset == source4 || offset == source6:
				t.source = addr
			case offset == destination4 || offset == destination6:
				t.destination = addr
			}
		case "immediate":
			value := data.Get(unix.NFTA_IMMEDIATE_DATA, unix.NFTA_DATA_VALUE)
			if addr, ok := netip.AddrFromSlice(value); ok {
				t.target = addr
			} else {
				t.targetPort = uint16(value.Number())
			}
		default:
			loaded, from = name, data
		}
	}
	return t
}

func removeNative(removals []removal) error {
	var edits []func(*nftables.Conn) error
	for _, r := range removals {
		table := &nftables.Table{Family: nftables.TableFamily(r.table.Family), Name: r.table.Name}
		for _, rule := range r.rules {
			edits = append(edits, func(c *nftables.Conn) error {
				return c.DelRule(&nftables.Rule{Table: table, Chain: &nftables.Chain{Name: rule.chain}, Handle: rule.handle})
			})
		}
		for _, name := range r.chains {
			edits = append(edits, func(c *nftables.Conn) error {
				chain := &nftables.Chain{Table: table, Name: name}
				c.FlushChain(chain)
				c.DelChain(chain)
				return nil
			})
		}
	}
	return ruleset.Delete(edits...)
}
