package doctor

import (
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
)

// refusedTransit names the step that a program needs if it counts on the host to route for it.
func (e *exam) refusedTransit() []Finding {
	conn := nft.New(e.host.Ruleset())
	defer conn.Close()
	var found []Finding
	for _, global := range []link.Sysctl{link.Forwarding4, link.Forwarding6} {
		ipv6 := global == link.Forwarding6
		at := slices.IndexFunc(e.view.Networks, func(n *kernel.Network) bool { return n.Forwards(ipv6) })
		if at < 0 {
			continue
		}
		packets, err := conn.Counted(nat.Inet, nat.NoRouterChain(ipv6))
		if e.failed(err); packets == 0 {
			continue
		}
		f := Finding{
			Check: "router", Severity: Note, Message: fmt.Sprintf("%s is not 1, so gangway has refused to route %d packets for other machines", global, packets),
			Effect:   "the host routes only for containers, and for what a NAT translates",
			Remedy:   "if a VPN server, VMs or another program need a router, ask for one, and keep that in /etc/sysctl.d",
			Commands: []string{fmt.Sprintf("sysctl -w %s=1", global), "gangway repair"},
		}
		if e.view.Networks[at].Transit(ipv6).All {
			f.Message = fmt.Sprintf("%s was turned on after gangway's last repair, and gangway has refused to route %d packets for other machines", global, packets)
			f.Severity, f.Remedy, f.Commands = Fault, "have gangway lift its drop; the watcher does that at once", f.Commands[1:]
		}
		found = append(found, f)
	}
	return found
}
