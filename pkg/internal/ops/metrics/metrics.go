// Package metrics reports the host's figures in Prometheus's text format. It takes
// no lock, so reading holds up no ADD.
package metrics

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nft"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/policy"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// Collect returns the host's metrics.
func Collect(h *attach.Host) (*Page, error) {
	view, err := h.Peek()
	if err != nil {
		return nil, err
	}
	page := &Page{}
	page.Metric("build_info", Gauge, "The release of gangway.").Add(1, "version", version.Version)
	err = errors.Join(workloads(h, page, view), drops(h, page, view), inForce(h, page), addresses(page, view))
	attachments(page, view)
	policyFiles(page)
	events(page)
	return page, err
}

func labelsOf(a attach.Attachment) []string {
	return []string{
		"network", a.Network.Name, "workload_namespace", a.Workload.Namespace, "workload", a.Workload.Name,
		"container", a.ContainerID, "interface", a.IfName, "link", a.Name,
	}
}

// workloads counts from the container's side, which is the other way round from its host veth.
func workloads(h *attach.Host, page *Page, view attach.View) error {
	links, err := h.Links().Links()
	if err != nil {
		return err
	}
	counted := map[string]*netlink.LinkStatistics{}
	for _, l := range links {
		counted[l.Attrs().Name] = l.Attrs().Statistics
	}
	receivedBytes := page.Metric("workload_receive_bytes_total", Counter, "Bytes that a workload has received.")
	sentBytes := page.Metric("workload_transmit_bytes_total", Counter, "Bytes that a workload has sent.")
	received := page.Metric("workload_receive_packets_total", Counter, "Packets that a workload has received.")
	sent := page.Metric("workload_transmit_packets_total", Counter, "Packets that a workload has sent.")
	for _, a := range view.Attachments {
		if veth, labels := counted[a.Name], labelsOf(a); veth != nil {
			receivedBytes.Add(float64(veth.TxBytes), labels...)
			sentBytes.Add(float64(veth.RxBytes), labels...)
			received.Add(float64(veth.TxPackets), labels...)
			sent.Add(float64(veth.RxPackets), labels...)
		}
	}
	return nil
}

// drops adds up those of the policy files and of the agent's NetworkPolicy.
func drops(h *attach.Host, page *Page, view attach.View) error {
	m := page.Metric("workload_policy_drops_total", Counter, "Packets to or from a workload that no policy allowed.")
	var enforcers []*policy.Enforcer
	for _, table := range []string{model.PolicyTable, overlay.PolicyTable} {
		if found, _ := h.Ruleset().Table(ruleset.Table{Family: unix.NFPROTO_INET, Name: table}); found.Exists {
			enforcers = append(enforcers, policy.NewEnforcer(table, nft.New(h.Ruleset())))
		}
	}
	for _, a := range view.Attachments {
		if a.Life != attach.Alive || !a.OwnsLink() || len(enforcers) == 0 {
			continue
		}
		var addrs []netip.Addr
		for _, own := range a.Addresses {
			addrs = append(addrs, own.Prefix.Addr())
		}
		var sum policy.Drops
		for _, e := range enforcers {
			drops, err := e.DropsAt(addrs)
			if err != nil {
				return err
			}
			for d, count := range drops {
				sum[d] += count
			}
		}
		for _, d := range policy.Directions {
			m.Add(float64(sum[d]), append(labelsOf(a), "direction", d.String())...)
		}
	}
	return nil
}

func addresses(page *Page, view attach.View) error {
	used := page.Metric("addresses_used", Gauge, "Addresses of a subnet that are given out.")
	reclaimable := page.Metric("addresses_reclaimable", Gauge, "Used addresses whose containers have ended, and that a full range would take back.")
	free := page.Metric("addresses_free", Gauge, "Addresses of a subnet's ranges that are free.")
	for _, n := range view.Networks {
		usages, err := view.Usage(n)
		if err != nil {
			return err
		}
		// A subnet whose gateway has changed is there twice, and its current self counts.
		for i, u := range usages {
			superseded := slices.ContainsFunc(usages, func(other attach.Usage) bool { return other.Prefix == u.Prefix && u.Retired && !other.Retired })
			if superseded || slices.ContainsFunc(usages[:i], func(other attach.Usage) bool { return other.Prefix == u.Prefix && other.Retired == u.Retired }) {
				continue
			}
			labels := []string{"network", n.Name, "bridge", n.Bridge, "subnet", u.Prefix.String()}
			used.Add(float64(u.Used), labels...)
			if u.Counted && !u.Retired {
				reclaimable.Add(float64(u.Reclaimable), labels...)
				free.Add(float64(u.Free), labels...)
			}
		}
	}
	return nil
}

func attachments(page *Page, view attach.View) {
	m := page.Metric("attachments", Gauge, "Attachments, by the state that gangway ls shows.")
	for _, life := range []attach.Life{attach.Alive, attach.Dead, attach.Waiting, attach.Elsewhere} {
		count := 0
		for _, a := range view.Attachments {
			if a.Life == life {
				count++
			}
		}
		m.Add(float64(count), "state", string(life))
	}
}

func policyFiles(page *Page) {
	invalid := map[string]bool{}
	for _, fault := range append(files.Inspect(files.Read(files.Dir), nil), files.Unread(files.Dir)...) {
		if !fault.Warning {
			invalid[fault.File] = true
		}
	}
	page.Metric("policy_files_invalid", Gauge, "Policy files that have an error, or are not read.").Add(float64(len(invalid)))
}

func events(page *Page) {
	failures := page.Metric("failures_total", Counter, "CNI calls and repairs that failed since the host started.")
	for _, verb := range []string{"ADD", "DEL", "CHECK", "GC", "STATUS"} {
		failures.Add(float64(journal.Failed(verb).Total()), "operation", verb)
	}
	failures.Add(float64(journal.FailedRepair.Total()), "operation", "repair")
	page.Metric("reclaims_total", Counter, "Attachments that gangway removed without a DEL since the host started.").Add(float64(journal.Reclaim.Total()))
	page.Metric("repairs_total", Counter, "Repairs that mended something since the host started.").Add(float64(journal.Repair.Total()))
}

func inForce(h *attach.Host, page *Page) error {
	policies, err := h.PoliciesInForce()
	m := page.Metric("policy_in_force", Gauge, "Always 1, for each policy that is in force.")
	for _, source := range slices.Sorted(maps.Keys(policies.BySource)) {
		for _, name := range policies.BySource[source] {
			m.Add(1, "policy", name, "source", source)
		}
	}
	return err
}
