package config

import (
	"fmt"
	"hash/fnv"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// The longest names that a file system, the kernel, iptables and firewalld take.
const (
	maxFileName  = 255
	maxLinkName  = 15
	maxChainName = 28
	maxZoneName  = 96
)

// reservedChains holds gangway's own chains, and iptables' built-in chains and
// targets: a jump to one of those would be a verdict or a loop.
const reservedChains = `GANGWAY-ADMIN GANGWAY-FORWARD GANGWAY-INPUT INPUT FORWARD OUTPUT PREROUTING POSTROUTING
	ACCEPT DROP QUEUE RETURN ERROR AUDIT CHECKSUM CLASSIFY CLUSTERIP CONNMARK CONNSECMARK CT DNAT DNPT DSCP
	ECN HL HMARK IDLETIMER LED LOG MARK MASQUERADE NETMAP NFLOG NFQUEUE NOTRACK RATEEST REDIRECT REJECT
	SECMARK SET SNAT SNPT SYNPROXY TCPMSS TCPOPTSTRIP TEE TOS TPROXY TRACE TTL ULOG standard`

// ListChainPrefix starts the names of the chains that hold long lists of addresses.
// gangway deletes any such chain that no list needs.
const ListChainPrefix = "GANGWAY-LIST-"

// madeOf reports whether s is one or more ASCII letters, digits and runes of extra.
func madeOf(s, extra string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		alphanumeric := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
		return !alphanumeric && !strings.ContainsRune(extra, r)
	})
}

// name returns v if it is safe as a path element and as a word of a command
// or rule, and otherwise "". It may start with a letter, a digit or a rune of
// first, and go on with those or a rune of rest.
func (p *parser) name(v gjson.Result, maxLen int, first, rest string) string {
	s := p.Text(v)
	switch {
	case s == "":
	case !madeOf(s, first+rest):
		p.Invalid(v, "has a character that is not allowed; use only letters, digits and any of %s", first+rest)
	case !madeOf(s[:1], first):
		p.Invalid(v, "starts with %q; start it with a letter or a digit", s[:1])
	case len(s) > maxLen:
		p.Invalid(v, "is %d bytes long; shorten it to %d", len(s), maxLen)
	default:
		return s
	}
	return ""
}

func (p *parser) networkName(object, v gjson.Result) string {
	if blank(v) {
		p.missing(object, "name", `give the network one, such as "name": "mynet"`)
	}
	return p.name(v, maxFileName, "", "_.-")
}

// blank reports whether v is absent or the empty string.
func blank(v gjson.Result) bool { return !v.Exists() || v.Type == gjson.String && v.Str == "" }

func (p *parser) bridgeName(v gjson.Result, network string) string {
	switch name := p.name(v, maxLinkName, "_", ".-@=~"); {
	case name == "all" || name == "default" || name == "lo":
		p.Invalid(v, "is a name that the kernel keeps for itself; pick another")
		return ""
	case !blank(v):
		return name
	case p.strict():
		return DefaultBridge(network)
	default:
		return ReferenceBridge
	}
}

// ReferenceBridge is the reference plugin's bridge for a conflist that names none.
const ReferenceBridge = "cni0"

// DefaultBridge names a network's bridge. Running containers hang on that
// name, so the scheme never changes.
func DefaultBridge(network string) string {
	name := "gw-" + network
	if len(name) <= maxLinkName {
		return name
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(network)) // a hash never fails
	sum := hash.Sum32()
	return fmt.Sprintf("%s-%06x", name[:maxLinkName-7], (sum>>24^sum)&0xffffff)
}

func (p *parser) chainName(v gjson.Result) string {
	name := p.name(v, maxChainName, "_", ".-:")
	if slices.Contains(strings.Fields(reservedChains), name) || strings.HasPrefix(name, ListChainPrefix) {
		p.Invalid(v, "is a chain or target of iptables or of gangway; name a chain of your own, such as CNI-ADMIN")
		return ""
	}
	return name
}

// path reads a file's or folder's name.
func (p *parser) path(v gjson.Result) string {
	s := p.Text(v)
	switch {
	case strings.ContainsRune(s, 0):
		p.Invalid(v, "holds a NUL; remove it")
	case s != "" && p.strict() && !filepath.IsAbs(s):
		p.Invalid(v, "would depend on the runtime's working folder; write an absolute path")
	default:
		return s
	}
	return ""
}
