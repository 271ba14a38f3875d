package config

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
)

// DefaultVLAN is the VLAN that Linux gives a bridge and each of its ports.
const DefaultVLAN = 1

const maxVLAN = 4094

// VLANs is the VLANs of a container's port. The zero value leaves the port as
// the bridge makes it.
type VLANs struct {
	// Native is the VLAN of the frames that have no tag.
	Native uint16 `json:"native,omitzero"`
	// Trunk is the VLANs that pass with their tags. It is in order, and lacks Native.
	Trunk []VLANRange `json:"trunk,omitempty"`
	// KeepDefault leaves the port in the bridge's default VLAN too.
	KeepDefault bool `json:"keepDefault,omitzero"`
}

// VLANRange is the VLANs from First to Last, both included.
type VLANRange struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last"`
}

// Tagged reports whether id is in the trunk.
func (v VLANs) Tagged(id uint16) bool {
	return slices.ContainsFunc(v.Trunk, func(r VLANRange) bool { return r.First <= id && id <= r.Last })
}

// FoldVLANs returns the VLANs that have picks, as ranges in order.
func FoldVLANs(picks func(id uint16) bool) []VLANRange {
	var ranges []VLANRange
	for id := uint16(1); id <= maxVLAN; id++ {
		switch last := len(ranges) - 1; {
		case !picks(id):
		case last >= 0 && ranges[last].Last == id-1:
			ranges[last].Last = id
		default:
			ranges = append(ranges, VLANRange{id, id})
		}
	}
	return ranges
}

// HostLink names the link by which the host reaches n's containers, and which
// holds their gateway. That is the bridge, or on a VLAN "<bridge>.<vlan>".
// Running containers hang on that name, so the scheme never changes.
func (n Network) HostLink() string {
	if n.Link.GatewayVLAN == 0 {
		return n.Bridge
	}
	suffix := "." + strconv.Itoa(int(n.Link.GatewayVLAN))
	if len(n.Bridge+suffix) <= maxLinkName {
		return n.Bridge + suffix
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(n.Bridge)) // a hash never fails
	return fmt.Sprintf("%s-%05x%s", n.Bridge[:4], hash.Sum32()&0xfffff, suffix)
}

func (p *parser) vlans(top fields) VLANs {
	native, keepDefault := uint16(p.number(top["vlan"], 0, maxVLAN)), p.flag(top["preserveDefaultVlan"], false)
	var listed VLANs
	p.Each(top["vlanTrunk"], func(v gjson.Result) {
		f := p.object(v, "id", "minID", "maxID")
		id, first, last := uint16(p.number(f["id"], 1, maxVLAN)), uint16(p.number(f["minID"], 1, maxVLAN)), uint16(p.number(f["maxID"], 1, maxVLAN))
		switch {
		case f.has("minID") != f.has("maxID"):
			p.Invalid(v, "has only one end of its range; write both minID and maxID, or id")
		case first > last && last != 0:
			p.Invalid(v, "has minID above maxID; swap them")
		case first != 0:
			listed.Trunk = append(listed.Trunk, VLANRange{first, last})
		}
		if id != 0 {
			listed.Trunk = append(listed.Trunk, VLANRange{id, id})
		}
	})
	if native == 0 && len(listed.Trunk) == 0 {
		return VLANs{}
	}
	native = cmp.Or(native, DefaultVLAN)
	return VLANs{Native: native, KeepDefault: keepDefault, Trunk: FoldVLANs(func(id uint16) bool { return id != native && listed.Tagged(id) })}
}

// gatewayVLAN is 0 where the host needs no link on the VLAN. In the default one,
// the bridge itself is that link.
func gatewayVLAN(req *Request, addresses source) uint16 {
	if native := req.Interface.VLANs.Native; req.Network.Link.Gateway && addresses != sourceNone && native != DefaultVLAN {
		return native
	}
	return 0
}
