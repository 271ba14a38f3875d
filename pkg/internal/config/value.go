package config

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// Decode checks that data is one JSON object and returns it. Every value
// reached from it by ForEach has its offset in data as Index.
func Decode(data []byte) (gjson.Result, error) {
	// gjson's own check recurses without bound, and says nothing of the cause.
	if !json.Valid(data) {
		err := json.Unmarshal(data, new(json.RawMessage))
		return gjson.Result{}, cnierr.New(types.ErrDecodingFailure,
			"the configuration is not JSON: %w; run gangway validate on the file", err)
	}
	root := gjson.ParseBytes(data)
	if !root.IsObject() {
		return gjson.Result{}, cnierr.New(types.ErrDecodingFailure,
			"the configuration is not a JSON object; write it between { and }")
	}
	return root, nil
}

// Member returns object's value for key as the parser sees it: case does not
// matter, the last of several wins, and null is the same as absent.
func Member(object gjson.Result, key string) (value gjson.Result) {
	if object.IsObject() {
		object.ForEach(func(k, v gjson.Result) bool {
			if v.Type != gjson.Null && strings.EqualFold(k.Str, key) {
				value = v
			}
			return true
		})
	}
	return value
}

// Elements returns the values of list, with their offsets, or nil if it is
// not a list.
func Elements(list gjson.Result) (values []gjson.Result) {
	if list.IsArray() {
		list.ForEach(func(_, v gjson.Result) bool {
			values = append(values, v)
			return true
		})
	}
	return values
}

// fields holds an object's values under the proper spelling of their keys.
type fields map[string]gjson.Result

func (f fields) has(key string) bool { return f[key].Exists() }

// is reports whether v is present and ok, and notes a fault if it is only present.
func (p *parser) is(v gjson.Result, ok bool, want string) bool {
	if !ok && v.Exists() {
		p.fail(types.ErrDecodingFailure, v, "has the wrong type; write %s", want)
	}
	return ok
}

// members calls visit for each of v's keys that is among known and not null.
func (p *parser) members(v gjson.Result, known []string, visit func(key string, value gjson.Result)) bool {
	if !p.is(v, v.IsObject(), "an object, in { }") {
		return false
	}
	v.ForEach(func(key, value gjson.Result) bool {
		i := slices.IndexFunc(known, func(k string) bool { return strings.EqualFold(k, key.Str) })
		if i < 0 {
			p.unknown(key, known)
		} else if value.Type != gjson.Null {
			visit(known[i], value)
		}
		return true
	})
	return true
}

// object returns v's known keys, or nil if v is not an object.
func (p *parser) object(v gjson.Result, known ...string) fields {
	f := fields{}
	if !p.members(v, known, func(key string, value gjson.Result) { f[key] = value }) {
		return nil
	}
	return f
}

func (p *parser) each(list gjson.Result, visit func(gjson.Result)) {
	if p.is(list, list.IsArray(), "a list, in [ ]") {
		list.ForEach(func(_, v gjson.Result) bool {
			visit(v)
			return true
		})
	}
}

func (p *parser) text(v gjson.Result) string {
	if !p.is(v, v.Type == gjson.String, "a string, in double quotes") {
		return ""
	}
	return v.Str
}

func (p *parser) flag(v gjson.Result, absent bool) bool {
	if !p.is(v, v.IsBool(), "true or false, without quotes") {
		return absent
	}
	return v.Type == gjson.True
}

// number returns v if it is a whole number from low to high, and otherwise 0.
func (p *parser) number(v gjson.Result, low, high int) int {
	if !p.is(v, v.Type == gjson.Number && v.Num == math.Trunc(v.Num), "a whole number, without quotes") {
		return 0
	}
	if v.Num < float64(low) || v.Num > float64(high) {
		p.invalid(v, "is out of range; use %d to %d", low, high)
		return 0
	}
	return int(v.Num)
}

// choice returns v if it is among values, and otherwise "".
func (p *parser) choice(v gjson.Result, values ...string) string {
	s := p.text(v)
	if s != "" && !slices.Contains(values, s) {
		p.invalid(v, "is not known; use one of %s", strings.Join(values, ", "))
		return ""
	}
	return s
}

// parseAddr accepts what net.ParseIP does, and unmaps it.
func parseAddr(s string) (netip.Addr, bool) {
	addr, err := netip.ParseAddr(s)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, false
	}
	return addr.Unmap(), true
}

const notAnAddress = "is not an IP address; write one such as 192.0.2.1 or 2001:db8::1"

// addr returns the zero address for an absent or empty value.
func (p *parser) addr(v gjson.Result) netip.Addr {
	s := p.text(v)
	if s == "" {
		return netip.Addr{}
	}
	addr, ok := parseAddr(s)
	if !ok {
		p.invalid(v, notAnAddress)
	}
	return addr
}

// cidr reads an address with a prefix length.
func (p *parser) cidr(v gjson.Result) netip.Prefix {
	if !p.is(v, v.Type == gjson.String, "a subnet in double quotes") {
		return netip.Prefix{}
	}
	prefix, err := netip.ParsePrefix(v.Str)
	switch {
	case err != nil && strings.Contains(v.Str, "{{"):
		p.invalid(v, "is a template that was not filled in; give the file to containerd as its conf_template, or write the subnet")
	case err != nil:
		p.invalid(v, "is not a subnet; write an address and a prefix length, such as 172.22.0.0/16")
	case prefix.Addr().Is4In6():
		p.invalid(v, "is IPv4 written as IPv6; write the IPv4 subnet")
	default:
		return prefix
	}
	return netip.Prefix{}
}

// subnet is cidr without host bits.
func (p *parser) subnet(v gjson.Result) netip.Prefix {
	prefix := p.cidr(v)
	if prefix != prefix.Masked() {
		p.invalid(v, "has host bits set; write %s", prefix.Masked())
	}
	return prefix.Masked()
}

// maxCIDRs is the most entries in a list that goes into a rule.
const (
	maxCIDRs     = 20000
	tooManyCIDRs = "has more than %d entries; join neighbours into wider subnets"
)

func (p *parser) subnets(list gjson.Result) (prefixes []netip.Prefix) {
	if list.IsArray() && list.Get("#").Int() > maxCIDRs {
		p.invalid(list, tooManyCIDRs, maxCIDRs)
		return nil
	}
	seen := map[netip.Prefix]bool{}
	p.each(list, func(v gjson.Result) {
		if prefix := p.subnet(v); prefix.IsValid() && !seen[prefix] {
			seen[prefix] = true
			prefixes = append(prefixes, prefix)
		}
	})
	return prefixes
}

// unknown refuses a near miss of a known key, and lets other keys pass.
func (p *parser) unknown(key gjson.Result, known []string) {
	if p.limit == 0 || p.limit == 1 && (!p.strict() || p.failures > 0) {
		return
	}
	var code uint
	meant := NearMiss(key.Str, known)
	if meant != "" && p.strict() {
		code = types.ErrInvalidNetworkConfig
	}
	p.report(code, key.Index, func() string {
		remedy := "it has no effect here, so move or remove it"
		if meant != "" {
			remedy = fmt.Sprintf("did you mean %q?", meant)
		}
		return fmt.Sprintf("%s is not a key of %s; %s", Path(p.root, key.Index), p.role, remedy)
	})
}
