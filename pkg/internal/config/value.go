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

// members calls visit for each of v's keys that is among known and not null.
func (p *parser) members(v gjson.Result, known []string, visit func(key string, value gjson.Result)) bool {
	if !p.IsObject(v) {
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

func (p *parser) flag(v gjson.Result, absent bool) bool {
	if !p.Is(v, v.IsBool(), "true or false, without quotes") {
		return absent
	}
	return v.Type == gjson.True
}

// number returns v if it is a whole number from low to high, and otherwise 0.
func (p *parser) number(v gjson.Result, low, high int) int {
	if !p.Is(v, v.Type == gjson.Number && v.Num == math.Trunc(v.Num), "a whole number, without quotes") {
		return 0
	}
	if v.Num < float64(low) || v.Num > float64(high) {
		p.Invalid(v, "is out of range; use %d to %d", low, high)
		return 0
	}
	return int(v.Num)
}

// choice returns v if it is among values, and otherwise "".
func (p *parser) choice(v gjson.Result, values ...string) string {
	s := p.Text(v)
	if s != "" && !slices.Contains(values, s) {
		p.Invalid(v, "is not known; use one of %s", strings.Join(values, ", "))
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
	s := p.Text(v)
	if s == "" {
		return netip.Addr{}
	}
	addr, ok := parseAddr(s)
	if !ok {
		p.Invalid(v, notAnAddress)
	}
	return addr
}

// maxCIDRs is the most entries in a list that goes into a rule.
const (
	maxCIDRs     = 20000
	tooManyCIDRs = "has more than %d entries; join neighbours into wider subnets"
)

func (p *parser) subnets(list gjson.Result) (prefixes []netip.Prefix) {
	if list.IsArray() && list.Get("#").Int() > maxCIDRs {
		p.Invalid(list, tooManyCIDRs, maxCIDRs)
		return nil
	}
	seen := map[netip.Prefix]bool{}
	p.Each(list, func(v gjson.Result) {
		if prefix := p.Subnet(v); prefix.IsValid() && !seen[prefix] {
			seen[prefix] = true
			prefixes = append(prefixes, prefix)
		}
	})
	return prefixes
}

// unknown refuses a near miss of a known key, and lets other keys pass.
func (p *parser) unknown(key gjson.Result, known []string) {
	if p.Limit == 0 || p.Limit == 1 && (!p.strict() || p.Failures > 0) {
		return
	}
	var code uint
	meant := NearMiss(key.Str, known)
	if meant != "" && p.strict() {
		code = types.ErrInvalidNetworkConfig
	}
	p.Report(code, key.Index, func() string {
		remedy := "it has no effect here, so move or remove it"
		if meant != "" {
			remedy = fmt.Sprintf("did you mean %q?", meant)
		}
		return fmt.Sprintf("%s is not a key of %s; %s", Path(p.Root, key.Index), p.role, remedy)
	})
}
