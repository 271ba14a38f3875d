package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
)

// snatAddresses checks that the host still has the addresses that n's egress takes.
func (e *exam) snatAddresses(n *kernel.Network) []Finding {
	var found []Finding
	for _, addr := range n.Egress.SNATAddresses {
		if len(n.Prefixes(addr.Is6())) > 0 && !slices.ContainsFunc(e.addresses, func(a link.Address) bool { return a.Prefix.Addr() == addr }) {
			found = append(found, Finding{
				Check: "snat-address", Severity: Fault, Network: n.Name,
				Message: fmt.Sprintf("snatAddresses has %s, which the host does not have", addr),
				Effect:  "replies to the containers' egress do not come back",
				Remedy:  "give the host that address again, or change snatAddresses",
			})
		}
	}
	return found
}

// conditions says which clients n's conditions leave to ports.
func conditions(n *kernel.Network, ports []published) []Finding {
	var found []Finding
	for _, p := range ports {
		key, ipv6 := "conditionsV4", p.Target.Addr().Is6()
		if ipv6 {
			key = "conditionsV6"
		}
		c := n.Publish.Conditions(ipv6)
		if !c.Any() {
			continue
		}
		f := Finding{
			Check: "conditions", Severity: Note, Network: n.Name, Message: fmt.Sprintf("%s keeps the port to packets %s", key, describeConditions(c)),
			Effect: "other packets go to the host itself", Remedy: "change " + key + " if the client is not among those",
		}
		if host := p.Host.Addr(); !host.IsUnspecified() && !c.Destination.Holds(host) {
			f.Severity, f.Effect = Fault, fmt.Sprintf("nobody can connect, since the port is published on %s", host)
		}
		found = append(found, f)
	}
	return found
}

func describeConditions(c config.Conditions) string {
	var parts []string
	add := func(not bool, how, values string) {
		if not {
			how = "not " + how
		}
		if values != "" {
			parts = append(parts, how+" "+values)
		}
	}
	add(c.Source.Not, "from", listOf(c.Source.CIDRs))
	add(c.Destination.Not, "to", listOf(c.Destination.CIDRs))
	add(c.NotLink, "by", c.Link)
	return strings.Join(parts, " and ")
}
