package config

import (
	"cmp"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// Versions lists the CNI versions that gangway speaks, oldest first.
var Versions = []string{"0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}

// Parse checks an ADD. Its error is the first fault found, with its CNI code.
func Parse(role Role, stdin []byte, cniArgs string) (*Request, error) {
	p := parser{Walker: Walker{Limit: 1}, role: role}
	return p.parse(stdin, cniArgs)
}

// ParseStatus is Parse for STATUS, which comes without runtimeConfig: a
// network that declares the ipRanges capability passes with no ranges.
func ParseStatus(role Role, stdin []byte) (*Request, error) {
	p := parser{Walker: Walker{Limit: 1}, role: role, offline: true}
	return p.parse(stdin, "")
}

// Inspect checks entry, one of the plugins of list, as ParseStatus would once
// a runtime had given it the list's name and version. For a file of one plugin
// the two are the same. It returns every fault and ignored key, and as much
// of the request as was valid.
func Inspect(role Role, list, entry gjson.Result) (*Request, []Fault) {
	p := parser{Walker: Walker{Root: list, Limit: maxFaults}, role: role, offline: true}
	top := p.top(entry)
	top["name"], top["cniVersion"] = Member(list, "name"), Member(list, "cniVersion")
	return p.request(entry, top, ""), p.Faults
}

func (p *parser) parse(stdin []byte, cniArgs string) (*Request, error) {
	var err error
	if p.Root, err = Decode(stdin); err != nil {
		return nil, err
	}
	req := p.request(p.Root, p.top(p.Root), cniArgs)
	if err := p.err(); err != nil {
		return nil, err
	}
	return req, nil
}

func (p *parser) top(entry gjson.Result) fields {
	if top := p.object(entry, append(p.role.Keys(), commonKeys...)...); top != nil {
		return top
	}
	return fields{}
}

// input is the places that a request's settings come from.
type input struct {
	entry gjson.Result
	// top is entry's keys, runtime is runtimeConfig's, and args is args.cni's.
	top, runtime, args fields
	env                env
}

func (p *parser) request(entry gjson.Result, top fields, cniArgs string) *Request {
	req := &Request{Role: p.role, CNIVersion: p.version(top["cniVersion"])}
	req.Prev = p.prevResult(top["prevResult"], req.CNIVersion)
	parts := p.role.Parts()
	if parts == 0 {
		return req
	}

	req.Network = Network{Name: p.networkName(p.Root, top["name"]), Parts: parts}
	in := input{entry: entry, top: top, env: p.env(cniArgs)}
	in.runtime = p.object(top["runtimeConfig"], Capabilities...)
	p.members(top["capabilities"], Capabilities, func(_ string, v gjson.Result) { p.flag(v, false) })
	req.Workload = p.workload(in.env)
	p.flag(top["repairOnCheck"], false)
	req.NeedsAgent = p.flag(top["needsAgent"], false)

	if parts.Has(PartAddress) {
		in.args = p.args(top["args"])
		req.IPAM, req.KeepLoopbackResolvers = p.ipam(in, req), !p.strict()
	}
	if parts.Has(PartLink) {
		req.Network.Bridge = p.bridgeName(top["bridge"], req.Network.Name)
		req.Network.Link = p.link(top)
		req.Network.Link.DHCP = req.IPAM.Delegate != nil && req.IPAM.Delegate.Type == "dhcp"
		req.Network.Egress = p.egress(top, req.Network.Link.Masquerade)
		req.Interface = p.iface(in, req)
		req.Network.Link.GatewayVLAN = gatewayVLAN(req, p.source(top))
		req.DNS = p.dns(in)
	}
	if parts.Has(PartFirewall) {
		req.Network.Firewall = p.firewall(top)
	}
	if parts.Has(PartPorts) {
		req.Network.Publish = p.publish(top)
		req.TakeOverHostPorts, req.TakeOverJobsPorts = p.flag(top["takeOverHostPorts"], !p.strict()), !p.strict()
		req.Ports = p.ports(in.runtime["portMappings"])
	}
	return req
}

// version returns "" for one that gangway does not speak.
func (p *parser) version(v gjson.Result) string {
	if blank(v) {
		return Versions[0]
	}
	if v.Type != gjson.String || !slices.Contains(Versions, v.Str) {
		p.Fail(types.ErrIncompatibleCNIVersion, v, `is not supported; use one of "%s"`, strings.Join(Versions, `", "`))
		return ""
	}
	return v.Str
}

func (p *parser) publish(top fields) Publish {
	p.Text(top["externalSetMarkChain"])
	publish := Publish{SNAT: p.flag(top["snat"], true), MasqAll: p.flag(top["masqAll"], false)}
	if top.has("markMasqBit") {
		p.number(top["markMasqBit"], 0, 31) // which has no effect
	}
	publish.ConditionsV4, publish.ConditionsV6 = p.conditions(top["conditionsV4"], false), p.conditions(top["conditionsV6"], true)
	return publish
}

func (p *parser) firewall(top fields) Firewall {
	chain := p.chainName(top["iptablesAdminChainName"])
	fw := Firewall{
		AdminChain: cmp.Or(chain, "CNI-ADMIN"),
		Zone:       cmp.Or(p.name(top["firewalldZone"], maxZoneName, "_", "-/"), "trusted"),
	}
	policies := []string{string(PolicyPublished), string(PolicyOpen), string(PolicySameBridge), string(PolicyIsolated)}
	if p.strict() {
		backend := p.choice(top["backend"], string(BackendIptables), string(BackendFirewalld), string(BackendNone), "nftables")
		if backend != "nftables" {
			fw.Backend = Backend(backend)
		}
		if fw.NeedsIptables = chain != ""; fw.NeedsIptables && !fw.Backend.Allows(BackendIptables) {
			p.Invalid(top["iptablesAdminChainName"], "needs iptables, but backend is %q; remove one of the two", backend)
		}
	} else {
		// The reference takes any other back end for its default.
		if backend := Backend(p.Text(top["backend"])); backend == BackendIptables || backend == BackendFirewalld {
			fw.Backend = backend
		}
		fw.AcceptFirst, policies = true, policies[1:]
	}
	fw.NeedsIptables = fw.NeedsIptables || fw.Backend == BackendIptables
	fw.Policy = Policy(cmp.Or(p.choice(top["ingressPolicy"], policies...), policies[0]))

	fw.ClusterCIDRs, fw.IngressCIDRs = p.subnets(top["clusterCIDRs"]), p.subnets(top["ingressCIDRs"])
	if len(fw.ClusterCIDRs) > 0 && !top.has("ingressCIDRs") {
		fw.IngressCIDRs = everywhere()
	}
	return fw
}
