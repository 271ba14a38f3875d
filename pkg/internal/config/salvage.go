package config

import (
	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// Salvage reads what it can of a DEL, CHECK or GC. Each hint stands alone: a
// fault in one key costs only the hints that depend on it.
func Salvage(role Role, stdin []byte) Hints {
	hints := Hints{RepairOnCheck: role != RoleGangway}
	root, err := Decode(stdin)
	if err != nil {
		return hints
	}
	p := parser{Walker: Walker{Root: root}, role: role, offline: true}
	top := p.top(root)
	hints.CNIVersion = p.version(top["cniVersion"])
	hints.Network = p.networkName(root, top["name"])
	if role.Parts().Has(PartLink) && hints.Network != "" {
		hints.Bridge = p.bridgeName(top["bridge"], hints.Network)
	}
	hints.RepairOnCheck = p.flag(top["repairOnCheck"], hints.RepairOnCheck)
	hints.Prev = p.prevResult(top["prevResult"], hints.CNIVersion)
	if top.has(validKey) {
		hints.Valid = validAttachments(top[validKey])
	} else {
		hints.Valid = validAttachments(top[validKeyLibcni])
	}
	if ipam := top["ipam"]; ipam.IsObject() {
		switch p.source(top) {
		case sourceRanges:
			hints.LeaseDir = p.leaseDir(Member(ipam, "dataDir"), hints.Network)
		case sourceDelegate:
			hints.Delegate = p.delegate(root, ipam)
		case sourceNone:
		}
	}
	return hints
}

// validAttachments returns the whole list or nil, because GC removes whatever
// a list leaves out.
func validAttachments(list gjson.Result) []types.GCAttachment {
	if !list.IsArray() {
		return nil
	}
	valid := []types.GCAttachment{}
	for _, v := range Elements(list) {
		id, ifName := Member(v, "containerID").Str, Member(v, "ifname").Str
		if id == "" || ifName == "" {
			return nil
		}
		valid = append(valid, types.GCAttachment{ContainerID: id, IfName: ifName})
	}
	return valid
}
