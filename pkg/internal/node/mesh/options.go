package mesh

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/spf13/pflag"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
)

// Options are the settings that every agent has for the network between nodes.
type Options struct {
	Tunnel     overlay.Mode
	TunnelPort uint16
	// MTU is the workloads', or 0 to take it from the routes to the other nodes.
	MTU int
	// IngressCIDRs may reach the workloads' addresses, beside nodes and workloads.
	IngressCIDRs []netip.Prefix
	// NonMasqueradeCIDRs see the workloads' own addresses.
	NonMasqueradeCIDRs []netip.Prefix
}

// The least MTU that IPv4 hosts must take, and the most that a veth does.
const minMTU, maxMTU = 576, 65535

// AddFlags gives o its flags and their defaults. Call finish once they are parsed.
func (o *Options) AddFlags(flags *pflag.FlagSet) (finish func() error) {
	flags.StringVar((*string)(&o.Tunnel), "tunnel", "auto", "`when` to use VXLAN: auto (to nodes on other links), always or never")
	flags.Uint16Var(&o.TunnelPort, "tunnel-port", 4789, "UDP `port` of the tunnel, the same on every node")
	flags.IntVar(&o.MTU, "mtu", 0, "the workloads' MTU in `bytes` (default: what fits the routes to the other nodes)")
	ingress := flags.StringSlice("ingress-cidr", nil, "`range` that may reach workloads' addresses, beside nodes and workloads; may be repeated")
	unmasqueraded := flags.StringSlice("non-masquerade-cidr", nil, "`range` that sees workloads' own addresses; may be repeated")
	return func() (err error) {
		if o.IngressCIDRs, err = parseRanges("--ingress-cidr", *ingress); err != nil {
			return err
		}
		if o.NonMasqueradeCIDRs, err = parseRanges("--non-masquerade-cidr", *unmasqueraded); err != nil {
			return err
		}
		return o.validate()
	}
}

func (o *Options) validate() error {
	switch {
	case !slices.Contains([]overlay.Mode{overlay.Auto, overlay.Always, overlay.Never}, o.Tunnel):
		return fmt.Errorf("--tunnel %q is unknown; write auto, always or never", o.Tunnel)
	case o.TunnelPort == 0:
		return errors.New("--tunnel-port is 0; write a port from 1 to 65535")
	case o.MTU == 0:
		return nil
	case o.MTU < minMTU || o.MTU > maxMTU:
		return fmt.Errorf("--mtu is %d; write a number from %d to %d", o.MTU, minMTU, maxMTU)
	}
	return nil
}

func parseRanges(flag string, texts []string) ([]netip.Prefix, error) {
	var ranges []netip.Prefix
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(text)
		if err != nil || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("%s %q is no range; write one such as 192.0.2.0/24", flag, text)
		}
		if prefix != prefix.Masked() {
			return nil, fmt.Errorf("%s %q has host bits set; write %s", flag, text, prefix.Masked())
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}
