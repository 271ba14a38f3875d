package nomad

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The Variables. docs/state.md describes their format.
const (
	// policyRoot starts both policyPrefix and validPrefix, so that one list has the two.
	policyRoot   = "gangway/policy"
	policyPrefix = policyRoot + "/"
	validPrefix  = policyRoot + "-valid/"
	subnetPrefix = "gangway/subnets/"
	// shards is how many prefixes the subnets' Variables are spread over. A change
	// has every agent list one of them again.
	shards = 16

	format = 1
	// maxPacked leaves the other items room in the 64 KiB of a Variable.
	maxPacked = 56 << 10
	// maxUnpacked bounds the memory that one client's allocations can take.
	maxUnpacked = 4 << 20
)

func shardPrefix(shard uint32) string { return fmt.Sprintf("%s%x/", subnetPrefix, shard) }

// pathOf returns the path of the Variable of a claim's subnets.
func pathOf(c store.Claim) string {
	return shardPrefix(crc32.ChecksumIEEE([]byte(c.Key()))%shards) + c.Key()
}

// client is what a subnet's Variable holds.
type client struct {
	store.Client
	allocations []store.Allocation
}

// encode leaves out the allocations that do not fit, largest first, and returns those.
// Other clients keep them closed.
func (c client) encode() (items api.VariableItems, leftOut []store.Allocation) {
	kept := slices.Clone(c.allocations)
	packed, fits := pack(kept)
	if !fits {
		slices.SortStableFunc(kept, func(a, b store.Allocation) int { return len(encoded(a)) - len(encoded(b)) })
	}
	for ; !fits; packed, fits = pack(kept) {
		kept, leftOut = kept[:len(kept)-1], append(leftOut, kept[len(kept)-1])
	}
	return api.VariableItems{"format": strconv.Itoa(format), "client": string(encoded(c.Client)), "allocations": packed}, leftOut
}

func encoded(value any) []byte {
	data, _ := json.Marshal(value) // the store's types hold nothing that could fail
	return data
}

func pack(allocations []store.Allocation) (text string, fits bool) {
	var packed bytes.Buffer
	data, writer := encoded(allocations), gzip.NewWriter(&packed)
	_, _ = writer.Write(data) // a buffer never fails
	_ = writer.Close()
	text = base64.StdEncoding.EncodeToString(packed.Bytes())
	return text, len(text) <= maxPacked && len(data) <= maxUnpacked
}

func decode(v *api.Variable) (c client, err error) {
	if v.Items["format"] != strconv.Itoa(format) {
		return c, fmt.Errorf("it has format %q, and this agent reads %d", v.Items["format"], format)
	}
	if err := json.Unmarshal([]byte(v.Items["client"]), &c.Client); err != nil {
		return c, fmt.Errorf("its item client: %w", err)
	}
	switch {
	case len(c.Subnets) == 0, slices.ContainsFunc(c.Subnets, func(s netip.Prefix) bool { return s != subnetAt(s.Addr()) }), pathOf(c.Claim) != v.Path:
		return c, errors.New("its subnets are not those of its path")
	case slices.ContainsFunc(c.Addrs, func(addr netip.Addr) bool { return !isUsable(addr) }):
		return c, errors.New("it has an address that no client can have")
	}
	reader, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(v.Items["allocations"])))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(reader, maxUnpacked)).Decode(&c.allocations)
	}
	if err != nil {
		return c, fmt.Errorf("its item allocations: %w", err)
	}
	return c, nil
}

func isUsable(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.Is4In6() && addr.Zone() == ""
}
