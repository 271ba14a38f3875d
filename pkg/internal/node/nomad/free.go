package nomad

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"
)

// Free deletes the Variable of the one client that has a name or a subnet, and says which that was.
func Free(ctx context.Context, config *api.Config, what string) (string, error) {
	s, err := connect(config)
	if err != nil {
		return "", err
	}
	all, err := (&watch{servers: s, prefix: subnetPrefix, known: map[string]uint64{}}).next(ctx)
	if err != nil {
		return "", err
	}
	subnet, _ := netip.ParsePrefix(what) // a name is none
	var found []*api.Variable
	var described []string
	for _, v := range all {
		if v == nil {
			continue
		}
		if c, err := decode(v); err == nil && (c.Name == what || slices.Contains(c.Subnets, subnet)) {
			found = append(found, v)
			described = append(described, fmt.Sprintf("%s of client %s at %v, last started %s", c.Subnets[0], c.Name, c.Addrs, c.Since.Format("2006-01-02 15:04 MST")))
		}
	}
	slices.Sort(described)
	switch len(found) {
	case 0:
		return "", fmt.Errorf("no client has the name or the subnet %q; see `gangway ls` on a client", what)
	case 1:
		return described[0], s.replace(ctx, found[0].Path, found[0], nil)
	default:
		return "", fmt.Errorf("%q fits %s; give the subnet", what, strings.Join(described, ", and "))
	}
}
