package firewall

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// usage is what a filter table means for containers.
type usage struct {
	// written says that gangway has its chains there.
	written bool
	// closed says that FORWARD drops what no rule accepts.
	closed bool
	// native says that nft wrote accepts in FORWARD. On a host with no iptables
	// that makes it a table like any other of nftables, which its owner opens.
	native bool
}

func (f filter) survey() (usage, error) {
	own, err := f.read(ForwardChain)
	if err != nil {
		return usage{}, err
	}
	forward, err := f.read("FORWARD")
	if err != nil {
		return usage{}, err
	}
	use := usage{written: own.Exists, closed: forward.Drops}
	for _, r := range forward.Rules {
		effect, err := f.read.effect(r, maxDepth)
		if err != nil {
			return usage{}, err
		}
		use.closed = use.closed || effect.DropsAll
		use.native = use.native || !r.Counted && (r.Target == "ACCEPT" || r.Jumps)
	}
	return use, nil
}

// lack is what keeps gangway from writing in a table.
type lack struct{ cause, remedy string }

func (f filter) noProgram() *lack {
	return &lack{f.table.String() + " is not in reach", "install it, or put it on the PATH of the runtime and of gangway"}
}

func (f filter) lack(want rules) *lack {
	if f.table.Program() == "" {
		return f.noProgram()
	}
	if len(want[AdminChain])+len(want[ForwardChain]) == 0 {
		return nil
	}
	if module := f.table.MissingModule("comment", "conntrack"); module != "" {
		return &lack{"the kernel has no module " + module, "install the package that has it, such as kernel-modules-extra on RHEL"}
	}
	return nil
}

// fault says that the table is in some state, which gangway cannot mend for a network.
func (l *lack) fault(f filter, network string, minor bool, state string) drift.Fault {
	failure := cnierr.New(types.ErrPluginNotAvailable, `%s; or accept the network's traffic in FORWARD yourself, and set "backend": "none"`, l.remedy)
	return drift.Fault{
		Piece: drift.Firewall, Place: f.table.String(), Network: network, Minor: minor, Mend: func() error { return failure },
		Text: fmt.Sprintf("%s: %s, and gangway cannot write its rules there, as %s", f.table.Flavour, state, l.cause),
	}
}

// unwritable returns a fault for each network that needs edits which cannot be
// made. A table that drops nothing needs none.
func (f filter) unwritable(networks []*kernel.Network, edits []edit, l *lack) ([]drift.Fault, error) {
	use, err := f.survey()
	if err != nil {
		return nil, err
	}
	var faults []drift.Fault
	for _, n := range networks {
		if !usesIptables(n, f.table.IPv6) {
			continue
		}
		admin, err := f.read(n.Firewall.AdminChain)
		if err != nil {
			return nil, err
		}
		own := slices.DeleteFunc(slices.Clone(edits), func(e edit) bool { return e.text == "" || e.network != "" && e.network != n.Name })
		minor := !slices.ContainsFunc(own, func(e edit) bool { return !e.minor })
		switch {
		case len(own) == 0:
		case use.closed && (use.written || !use.native || f.table.Program() != ""):
			faults = append(faults, l.fault(f, n.Name, minor, "FORWARD drops by default"))
		case slices.ContainsFunc(admin.Rules, func(r ruleset.Rule) bool { return r.Target != "ACCEPT" }):
			faults = append(faults, l.fault(f, n.Name, minor, "the admin chain "+n.Firewall.AdminChain+" has rules"))
		}
	}
	if len(faults) == 0 && use.written {
		faults = append(faults, l.fault(f, "", true, "gangway's chains are out of date"))
	}
	return faults, nil
}

// unreadable is unwritable for a legacy table with no program, which cannot be
// listed either. It goes by FORWARD's policy, and by the names that the table holds.
func (f filter) unreadable(networks []*kernel.Network, want rules) ([]drift.Fault, error) {
	drops, err := f.table.ForwardDrops()
	if err != nil {
		return nil, err
	}
	// With the table in hand, the questions below cannot fail.
	lacking := map[string]bool{}
	for _, r := range slices.Concat(want[AdminChain], want[ForwardChain]) {
		if stands, _ := f.table.Mentions(r.comment() + "\x00"); !stands {
			lacking[r.network] = true
		}
	}
	var faults []drift.Fault
	for _, n := range networks {
		switch hasAdmin, _ := f.table.Has(n.Firewall.AdminChain); {
		case !lacking[n.Name]:
		case !usesIptables(n, f.table.IPv6): // it lacks only DHCP's accepts, which the reference does without
		case drops:
			faults = append(faults, f.noProgram().fault(f, n.Name, false, "FORWARD drops by default"))
		case hasAdmin && n.Firewall.AdminChain != "":
			faults = append(faults, f.noProgram().fault(f, n.Name, false, "the admin chain "+n.Firewall.AdminChain+" may have rules"))
		}
	}
	return faults, nil
}
