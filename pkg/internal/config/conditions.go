package config

import (
	"net"
	"net/netip"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
)

// shortOptions maps each spelling of the iptables matches that gangway knows to its short form.
var shortOptions = map[string]string{
	"-s": "-s", "--source": "-s", "--src": "-s",
	"-d": "-d", "--destination": "-d", "--dst": "-d",
	"-i": "-i", "--in-interface": "-i",
}

// conditions reads the words of an iptables command line, as in ["!", "-s", "192.0.2.0/24"].
// It stops at the first fault, after which the words have no clear meaning.
func (p *parser) conditions(list gjson.Result, ipv6 bool) Conditions {
	if list.Type == gjson.Number && list.Num == 0 { // release 0.1.0 took that for none
		return Conditions{}
	}
	before := p.Failures
	var words []gjson.Result
	p.Each(list, func(v gjson.Result) {
		p.Text(v)
		words = append(words, v)
	})
	var c Conditions
	seen := map[string]bool{}
	for len(words) > 0 && p.Failures == before {
		not := words[0].Str == "!" && len(words) > 1
		if not {
			words = words[1:]
		}
		word := words[0]
		option, text, joined := cutOption(word.Str)
		value := word
		if words = words[1:]; !joined && len(words) > 0 {
			value, text, words = words[0], words[0].Str, words[1:]
		}
		switch {
		case option == "":
			p.Fail(types.ErrUnsupportedField, word, `is a match that gangway lacks; use -s, -d and -i, as in ["!", "-d", "127.0.0.1"], or move it to the admin chain`)
		case seen[option]:
			p.Invalid(word, "is given twice; give it once, with commas between addresses")
		case text == "":
			p.Invalid(word, "has no value; add one as the next word of the list")
		case option == "-s":
			c.Source = AddressMatch{p.conditionCIDRs(value, text, ipv6), not}
		case option == "-d":
			c.Destination = AddressMatch{p.conditionCIDRs(value, text, ipv6), not}
		case text == "+" && !not: // every link
		case len(text) > maxLinkName || !madeOf(strings.TrimSuffix(text, "+"), "_.-@=~"):
			p.Invalid(value, "is not a link's name; write one such as eth0, or eth+ for all that start with eth")
		default:
			c.Link, c.NotLink = text, not
		}
		seen[option] = true
	}
	return c
}

// cutOption returns the short form of the option in word, or "", and its value
// if that is joined to it, as in --source=192.0.2.1 and -ieth0.
func cutOption(word string) (option, value string, joined bool) {
	if len(word) > 2 && word[1] != '-' {
		return shortOptions[word[:2]], word[2:], true
	}
	name, value, joined := strings.Cut(word, "=")
	return shortOptions[name], value, joined
}

func (p *parser) conditionCIDRs(v gjson.Result, text string, ipv6 bool) []netip.Prefix {
	if strings.Count(text, ",") >= maxCIDRs {
		p.Invalid(v, tooManyCIDRs, maxCIDRs)
		return nil
	}
	var prefixes []netip.Prefix
	for item := range strings.SplitSeq(text, ",") {
		prefix, ok := parseIptablesPrefix(strings.TrimSpace(item))
		switch {
		case !ok:
			p.Invalid(v, "has %s, which is no address or subnet; write one such as 192.0.2.0/24 or 2001:db8::1, and no host name", quote(item))
			return nil
		case prefix.Addr().Is6() != ipv6:
			p.Invalid(v, "has %s, which is of the other family; put IPv4 in conditionsV4 and IPv6 in conditionsV6", prefix)
			return nil
		}
		prefixes = append(prefixes, prefix)
	}
	return prefixes
}

// parseIptablesPrefix reads an address, alone or with a length or a mask. As in
// iptables, host bits do not count, and 10/8 is 10.0.0.0/8.
func parseIptablesPrefix(s string) (netip.Prefix, bool) {
	text, maskText, masked := strings.Cut(s, "/")
	if dots := strings.Count(text, "."); masked && dots < 3 && !strings.Contains(text, ":") {
		text += strings.Repeat(".0", 3-dots)
	}
	if prefix, err := netip.ParsePrefix(text + "/" + maskText); err == nil {
		return prefix.Masked(), true
	}
	addr, ok := parseAddr(text)
	if !ok || !masked {
		return ipconv.Single(addr), ok
	}
	mask, _ := parseAddr(maskText)
	ones, size := net.IPMask(mask.AsSlice()).Size()
	return netip.PrefixFrom(addr, ones).Masked(), size == addr.BitLen()
}

// Holds reports whether m holds for addr. With no CIDRs it holds for any.
func (m AddressMatch) Holds(addr netip.Addr) bool {
	return len(m.CIDRs) == 0 || ipconv.Contains(m.CIDRs, addr) != m.Not
}
