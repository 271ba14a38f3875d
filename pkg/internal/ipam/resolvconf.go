package ipam

import (
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// ReadResolvConf returns the settings in a file of resolv.conf's format.
func ReadResolvConf(path string) (types.DNS, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return types.DNS{}, cnierr.New(types.ErrInvalidNetworkConfig, "ipam.resolvConf %q: %w; name a readable file, or remove the key", path, err)
	}
	return parseResolvConf(string(text)), nil
}

func parseResolvConf(text string) types.DNS {
	var dns types.DNS
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, words[1])
		case "domain":
			dns.Domain = words[1]
		case "search":
			dns.Search = append(dns.Search, words[1:]...)
		case "options":
			dns.Options = append(dns.Options, words[1:]...)
		}
	}
	return dns
}
