package firewall

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// InputChain lets containers reach the name server that gangway gave them. No
// other traffic to the host is gangway's to admit.
const InputChain = "GANGWAY-INPUT"

// wantedInput accepts what was steered to the agent, or to the host's own resolver.
func wantedInput(networks []*kernel.Network, ipv6 bool) (want []rule) {
	at := slices.IndexFunc(networks, func(n *kernel.Network) bool { // those that have one share a bridge
		return n.NameServer.IsValid() && n.NameServer.Is6() == ipv6 && usesIptables(n, ipv6)
	})
	if at < 0 {
		return nil
	}
	for _, protocol := range []string{"udp", "tcp"} {
		for _, port := range []int{kernel.NamesPort, kernel.DNSPort} {
			match := ctstate("DNAT", "-i", networks[at].HostLink(), "-p", protocol, "--dport", fmt.Sprint(port))
			want = append(want, rule{network: "names", match: match, target: "ACCEPT"})
		}
	}
	return want
}

// verifyInput wants InputChain jumped to from INPUT, ahead of any closing catch-all.
func (f filter) verifyInput(networks []*kernel.Network) ([]drift.Fault, error) {
	want := wantedInput(networks, f.table.IPv6)
	if exists, err := f.table.Has(InputChain); err != nil || !exists && want == nil || f.table.Program() == "" {
		return nil, err
	}
	own, err := f.read(InputChain)
	if err != nil {
		return nil, err
	}
	input, err := f.read("INPUT")
	if err != nil {
		return nil, err
	}
	ours := func(r ruleset.Rule) bool { return r.Target == InputChain && !r.Selective }
	at := slices.IndexFunc(input.Rules, ours)
	belongs, err := f.closing(slices.DeleteFunc(slices.Clone(input.Rules), ours), max(at, 0))
	if err != nil {
		return nil, err
	}
	deleteJumps := func() (err error) {
		for _, r := range slices.DeleteFunc(slices.Clone(input.Rules), func(r ruleset.Rule) bool { return !ours(r) }) {
			err = errors.Join(err, f.table.DeleteJump("INPUT", r))
		}
		return err
	}
	fault := drift.Fault{Piece: drift.Firewall, Place: f.table.String(), Done: "rewrote gangway's rules in " + f.table.String()}
	if want == nil {
		fault.Text, fault.Minor = fmt.Sprintf("%s: firewall chain %s has no owner", f.table.Flavour, InputChain), true
		fault.Mend = func() error {
			return errors.Join(deleteJumps(), f.run(script{[]string{InputChain}, []string{"-X " + InputChain}}))
		}
		return []drift.Fault{fault}, nil
	}
	if stands, extra := match(want, own.Rules); at == belongs && !slices.Contains(stands, false) && extra == nil {
		return nil, nil
	}
	fault.Text = fmt.Sprintf("%s: firewall chain INPUT does not end with the accept of %s for jobs' lookups", f.table.Flavour, InputChain)
	fault.Minor = at >= 0 && at < belongs || !input.Drops && belongs == len(input.Rules)
	fault.Mend = func() error {
		if err := deleteJumps(); err != nil {
			return err
		}
		s := script{[]string{InputChain}, []string{fmt.Sprintf("-I INPUT %d -j %s", belongs+1, InputChain)}}
		for _, r := range want {
			s.lines = append(s.lines, "-A "+InputChain+" "+r.text())
		}
		return f.run(s)
	}
	return []drift.Fault{fault}, nil
}
