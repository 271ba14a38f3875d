package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/tidwall/gjson"
)

func (p *parser) prevResult(v gjson.Result, version string) *types100.Result {
	if !p.Is(v, v.IsObject(), "an earlier plugin's result") {
		return nil
	}
	result, err := decodeResult(v, cmp.Or(Member(v, "cniVersion").Str, version))
	if err != nil {
		p.Fail(types.ErrDecodingFailure, v, "is not a CNI result (%s); check the plugin before this one", quote(err.Error()))
		return nil
	}
	return result
}

func decodeResult(v gjson.Result, version string) (*types100.Result, error) {
	if !slices.Contains(Versions, version) {
		return nil, fmt.Errorf("unknown cniVersion %s", version)
	}
	// A result may leave its version to the request. The library needs it
	// inside, and follows the pointers in the lists without looking.
	members := map[string]json.RawMessage{"cniVersion": []byte(`"` + version + `"`)}
	for _, key := range []string{"interfaces", "ips", "routes", "dns", "ip4", "ip6"} {
		member := Member(v, key)
		if slices.ContainsFunc(Elements(member), func(e gjson.Result) bool { return !e.IsObject() }) {
			return nil, fmt.Errorf("an entry of %s is not an object", key)
		}
		if member.Exists() {
			members[key] = []byte(member.Raw)
		}
	}
	data, err := json.Marshal(members)
	if err != nil {
		return nil, err
	}
	sent, err := create.Create(version, data)
	if err != nil {
		return nil, err
	}
	result, err := types100.NewResultFromResult(sent)
	if err != nil {
		return nil, err
	}
	for _, ip := range result.IPs {
		if ip.Address.IP == nil {
			return nil, errors.New("an entry of ips has no address")
		}
		if ip.Interface != nil && (*ip.Interface < 0 || *ip.Interface >= len(result.Interfaces)) {
			ip.Interface = nil
		}
	}
	if slices.ContainsFunc(result.Routes, func(r *types.Route) bool { return r.Dst.IP == nil }) {
		return nil, errors.New("an entry of routes has no dst")
	}
	return result, nil
}
