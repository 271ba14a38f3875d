package drops

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nflog"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
)

// Drop is a connection that policy refused, or under audit would have. It is also the form of drops --json.
type Drop struct {
	Time      time.Time `json:"time"`
	Audit     bool      `json:"audit"`
	Direction string    `json:"direction"`
	Protocol  string    `json:"protocol"`
	Client    End       `json:"client"`
	Server    End       `json:"server"`
	Policies  []string  `json:"policies"`
}

// End is a client or a server. All but its address and port are empty if gangway does not know it.
type End struct {
	Address netip.Addr `json:"address"`
	Port    uint16     `json:"port"`
	// Name is the WORKLOAD of ls, or "host".
	Name        string `json:"name"`
	Group       string `json:"group"`
	ContainerID string `json:"containerID"`
	Network     string `json:"network"`
}

// connection is what tells one Drop from another.
type connection struct {
	report         policy.Report
	protocol       uint8
	client, server netip.AddrPort
	toHost         bool
}

func connectionOf(p nflog.Packet) (connection, bool) {
	report, ours := policy.ParseReport(p.Prefix)
	// What the host opens meets no policy.
	c := connection{report, p.Protocol, p.Source, p.Destination, !p.Forwarded}
	if report.Reply {
		c.report.Reply, c.client, c.server = false, c.server, c.client
	}
	if report.Reply && c.toHost && c.client.Port() == kernel.NamesPort && c.server.Port() == kernel.NamesPort { // the agent's notice of a lookup
		c.client, c.server = netip.AddrPortFrom(c.client.Addr(), 0), netip.AddrPortFrom(kernel.NameServer(c.client.Addr().Is6()), kernel.DNSPort)
	}
	return c, ours
}

func (c connection) named(holders attach.Holders) Drop {
	end := func(at netip.AddrPort) End {
		e := End{Address: at.Addr(), Port: at.Port()}
		if r := holders.ByAddress[at.Addr()]; r != nil {
			e.Name, e.Group, e.ContainerID, e.Network = attach.WorkloadName(r), r.Workload.Group, r.ContainerID, r.Network.Name
		}
		return e
	}
	selected := c.server
	if c.report.Direction == policy.Egress {
		selected = c.client
	}
	d := Drop{time.Now(), c.report.Audit, c.report.Direction.String(), protocolName(c.protocol), end(c.client), end(c.server), holders.Policies(selected.Addr(), c.report)}
	if c.toHost {
		d.Server.Name = "host"
	}
	return d
}

func protocolName(number uint8) string {
	if number == unix.IPPROTO_ICMP || number == unix.IPPROTO_ICMPV6 {
		return "icmp"
	}
	return cmp.Or(policy.Protocol(number).String(), strconv.Itoa(int(number)))
}

func (e End) String() string {
	switch {
	case e.Name == "":
		return e.Address.String()
	case e.Group == "":
		return fmt.Sprintf("%s (%s)", e.Name, e.Address)
	}
	return fmt.Sprintf("%s (group %s, %s)", e.Name, e.Group, e.Address)
}

// String escapes nothing.
func (d Drop) String() string {
	verdict, port, policies := "refused", "protocol "+d.Protocol, ""
	if d.Audit {
		verdict = "would refuse"
	}
	if d.Server.Port != 0 {
		port = fmt.Sprintf("port %d/%s", d.Server.Port, d.Protocol)
	}
	if len(d.Policies) > 0 {
		policies = " under " + strings.Join(d.Policies, ", ")
	}
	return fmt.Sprintf("%s %s -> %s %s: %s%s", verdict, d.Client, d.Server, port, d.Direction, policies)
}

// LeftOut words a count of packets that were not shown.
func LeftOut(packets uint64) string {
	return fmt.Sprintf("left out %d refused or audited packets, as there were too many to show", packets)
}
