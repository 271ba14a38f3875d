package validate

import (
	"slices"

	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/config"
)

const (
	orMigrate  = "or run gangway migrate on this file"
	lacksPorts = `the portMappings capability is missing, so the runtime passes no ports and none is published; add "capabilities": {"portMappings": true}`
)

// chain checks what the entries add up to.
func (f *File) chain() {
	for _, portmap := range f.Find(config.RolePortmap) {
		if !portsCapability(portmap).Exists() && !publishes(portmap) {
			f.addf(Warning, portmap.JSON.Index, lacksPorts)
		}
	}
	for _, firewall := range f.Find(config.RoleFirewall) {
		if v := config.Member(firewall.JSON, "backend"); v.Str != "" && firewall.Request.Network.Firewall.Backend == config.BackendAll {
			f.addf(Warning, v.Index, `backend %s is not one that firewall knows, so it is ignored; write "iptables" or "firewalld", or remove it`, config.Show(v))
		}
	}
	first := slices.IndexFunc(f.Entries, makesLink)
	if first < 0 {
		return
	}
	link := f.Entries[first]
	for i, e := range f.Entries {
		chained := e.Role() == config.RoleFirewall || e.Role() == config.RolePortmap
		switch {
		case i > first && makesLink(e):
			f.addf(Error, e.JSON.Index, "%s would make the container's interface a second time; remove it, or give it a file of its own", e.Type)
		case chained && link.Role() == config.RoleGangway:
			f.addf(Warning, e.JSON.Index, "gangway does the work of %s itself; move this entry's keys into gangway's, and remove it", e.Type)
		case e.Type == "bandwidth" && link.Role() == config.RoleGangway && declaresBandwidth(link):
			f.addf(Warning, e.JSON.Index, "gangway has the bandwidth capability, so this entry fails for a container that both would limit; remove one of the two")
		case TakesRuntimeLimits(e):
			remedy := "run gangway migrate on this file"
			if link.Role() == config.RoleGangway {
				remedy = `add "bandwidth": true to gangway's capabilities, and remove this entry`
			}
			f.addf(Note, e.JSON.Index, "this plugin lets hundreds of megabytes pass before a pod's limit begins, since runtimes send it a huge burst; "+
				"for limits that hold at once, %s", remedy)
		case chained && i < first:
			f.addf(Error, e.JSON.Index, "%s needs the result of bridge; move it after that entry", e.Type)
		}
	}
	if link.Role() == config.RoleGangway {
		f.ownEntry(link)
	} else {
		f.referenceChain(link)
	}
}

func makesLink(e Entry) bool { return e.Role().Parts().Has(config.PartLink) }

func hasAddresses(e Entry) bool {
	return e.Request.IPAM.LeaseDir != "" || e.Request.IPAM.Delegate != nil
}

func portsCapability(e Entry) gjson.Result {
	return config.Member(config.Member(e.JSON, "capabilities"), "portMappings")
}

// declaresBandwidth reports whether the runtime sends e a container's limits.
func declaresBandwidth(e Entry) bool {
	return config.Member(e.JSON, "capabilities").Get("bandwidth").Type == gjson.True
}

// TakesRuntimeLimits reports whether e is a bandwidth entry with that capability
// and nothing else, whose work gangway can do.
func TakesRuntimeLimits(e Entry) bool {
	return e.Type == "bandwidth" && len(e.JSON.Map()) == 2 && declaresBandwidth(e)
}

// publishes reports whether e gets ports from the runtime, or has some written in it.
func publishes(e Entry) bool { return portsCapability(e).Bool() || len(e.Request.Ports) > 0 }

func (f *File) ownEntry(e Entry) {
	if e.Request.Network.Link.DHCP && e.Request.Network.Link.Gateway && !config.Member(e.JSON, "isGateway").Exists() {
		f.addf(Warning, e.JSON.Index, `by default the host takes the address of the router that DHCP names; on a LAN write "isGateway": false, `+
			`"ipMasq": false and "ingressPolicy": "open", and otherwise "isGateway": true`)
	}
	addressed := hasAddresses(e) || len(e.Request.IPAM.Ranges) > 0
	switch {
	case addressed && !portsCapability(e).Exists() && !publishes(e):
		f.addf(Note, e.JSON.Index, lacksPorts+", or false if none is wanted")
	case !addressed && publishes(e):
		f.addf(Note, e.JSON.Index, "ipam gives no address, so a container that asks for ports is refused; give it a subnet, or remove portMappings")
	}
}

// referenceChain says what a chain of the reference plugins leaves undone. Most
// of that is a note, since the file does not show whether its author wanted it.
func (f *File) referenceChain(bridge Entry) {
	if !hasAddresses(bridge) {
		ipam := config.Member(bridge.JSON, "ipam")
		// podman writes an empty type to ask for layer 2.
		asksForAddresses := config.Member(ipam, "subnet").Exists() || len(config.Elements(config.Member(ipam, "ranges"))) > 0
		if config.Member(ipam, "type").Str == "" && asksForAddresses {
			f.addf(Warning, ipam.Index, `ipam has no type, so bridge ignores it and gives no address; add "type": "host-local"`)
		}
		return
	}
	at := bridge.JSON.Index
	firewalls, portmaps := f.Find(config.RoleFirewall), f.Find(config.RolePortmap)
	if bridge.Request.Network.Link.Gateway && len(firewalls) == 0 {
		f.addf(Note, at, "there is no firewall entry, so containers have no egress where the host's FORWARD chain drops, "+
			"as it does once Docker runs; add one, %s", orMigrate)
	}
	if lacksDefaultRoute(bridge.Request) {
		f.addf(Note, at, `containers get no default route; if they need one, add "isDefaultGateway": true`)
	} else if !bridge.Request.Network.Link.Masquerade && bridge.Request.Network.Link.Gateway {
		f.addf(Note, at, `egress is not masqueraded, so replies need a route back to the subnet; if there is none, add "ipMasq": true`)
	}

	switch {
	case len(portmaps) == 0:
		f.addf(Note, at, `there is no portmap entry, so no port is published; add {"type": "portmap", "capabilities": {"portMappings": true}}, `+
			`%s and add that capability`, orMigrate)
	case !publishes(portmaps[0]):
	case bridge.Request.Network.Name == "nomad":
		// Nomad admits its built-in network's subnet in NOMAD-ADMIN.
	default:
		f.addfUnlessDropIn(Note, portmaps[0].JSON.Index, "published ports answer only from the host itself where its FORWARD chain drops, "+
			"as it does once Docker runs, since the reference plugins admit no new connection to them; run gangway install --drop-in, %s", orMigrate)
	}
	if len(firewalls) > 0 && slices.Contains(config.Versions[:slices.Index(config.Versions, "0.4.0")], bridge.Request.CNIVersion) {
		f.addfUnlessDropIn(Warning, firewalls[0].JSON.Index, "the reference firewall refuses cniVersion %s; use 0.4.0 or later", bridge.Request.CNIVersion)
	}
}

func lacksDefaultRoute(req *config.Request) bool {
	return req.IPAM.Delegate == nil && req.Interface.DefaultRoute == config.DefaultRouteNever &&
		!slices.ContainsFunc(req.IPAM.Routes, func(r config.Route) bool { return r.Dst.Bits() == 0 })
}
