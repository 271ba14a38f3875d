package test

import (
	"slices"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// A tenancy is a site whose containers are Nomad's jobs.
type tenancy struct {
	*site
	conflist string
	// ports holds the host port that leads to each job's port 80.
	ports map[*rig.Container]int
}

func newTenancy(t *testing.T) *tenancy {
	return &tenancy{site: newSite(t), conflist: mynet, ports: map[*rig.Container]int{}}
}

// eachMode runs test for mode = "cni/mynet", and for mode = "bridge" under the reference's names.
func eachMode(t *testing.T, test func(*tenancy)) {
	t.Parallel()
	t.Run("cni", func(t *testing.T) { test(newTenancy(t)) })
	t.Run("bridge", func(t *testing.T) {
		s := newTenancy(t)
		s.conflist = namesChain
		useNames(t, s.host)
		test(s)
	})
}

// job starts a container that serves on ports 53 and 80, and publishes 80.
func (s *tenancy) job(namespace, id string, options ...rig.Option) *rig.Container {
	s.t.Helper()
	c := s.host.Container(namespace + "-" + id)
	c.Serve(53, 80)
	s.ports[c] = 8000 + len(s.ports)
	c.MustAdd(s.conflist, append(options, rig.Job(namespace, id), rig.Publish(s.ports[c], 80))...)
	return c
}

// published returns c's port 80 as the host publishes it.
func (s *tenancy) published(c *rig.Container) []rig.Target { return s.host.Port(s.ports[c]) }

// everyWayTo returns c's port 80 at its own addresses and at the host's.
func (s *tenancy) everyWayTo(c *rig.Container) []rig.Target {
	return slices.Concat(c.Port(80), s.published(c))
}

// apply writes the host's one policy file, and repairs.
func (s *tenancy) apply(text string) {
	s.t.Helper()
	s.host.WritePolicy("jobs.json", text)
	s.host.MustGangway("repair")
}

func policyRecipe(t *testing.T, name string) string {
	return rig.Recipe(t, "policy.md", `{"name": "`+name+`"`)
}

func onlyTCP(targets []rig.Target) []rig.Target {
	return slices.DeleteFunc(targets, func(target rig.Target) bool { return target.Protocol != "tcp" })
}

func TestPolicyKeepsNamespacesApart(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		web, other := s.job("team-a", "web"), s.job("team-b", "web")
		other.ReachesAll(s.everyWayTo(web), web.Name)
		s.apply(policyRecipe(s.t, "tenants"))
		db, open := s.job("team-a", "db"), s.job("default", "open")

		web.ReachesAll(s.everyWayTo(db), db.Name)
		db.ReachesAll(s.everyWayTo(web), web.Name)
		other.ReachesAll(s.everyWayTo(open), open.Name)
		s.host.ReachesAll(s.everyWayTo(web), web.Name)
		s.client.ReachesAll(s.published(open), open.Name)
		s.wantEgress(web)
		closed := slices.Concat(s.everyWayTo(web), s.everyWayTo(db))
		other.Blocked(closed...)
		open.Blocked(closed...)
		s.client.Blocked(s.published(web)...)
		s.host.MustGangway("doctor")
	})
}

func TestPolicyOpensOnePortToTheOffice(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		office := s.lan.Client("office")
		office.Sh(`ip addr flush dev eth0 scope global; ip addr add 192.0.2.70/24 dev eth0; ip addr add 2001:db8:1::46/64 dev eth0 nodad`)
		s.host.WritePolicy("jobs.json", policyRecipe(s.t, "pihole"))
		pihole, web := s.job("infra", "pihole", rig.Publish(53, 53)), s.job("default", "pihole")

		office.ReachesAll(onlyTCP(s.published(pihole)), pihole.Name)
		office.Blocked(rig.UDP(s.host.IPv4, s.ports[pihole]), rig.UDP(s.host.IPv6, s.ports[pihole]))
		s.client.Blocked(s.published(pihole)...)
		web.Blocked(s.everyWayTo(pihole)...)
		s.client.ReachesAll(s.host.Port(53), pihole.Name)
		web.ReachesAll(pihole.Port(53), pihole.Name)
		s.client.ReachesAll(s.published(web), web.Name)
	})
}

func TestPolicyLimitsBuilds(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		s.internet.Serve(22)
		s.client.Serve(443)
		s.host.Serve(443, 4646)
		s.host.WritePolicy("jobs.json", policyRecipe(s.t, "builds"))
		build, pihole := s.job("ci", "build"), s.job("infra", "pihole")

		build.ReachesAll(onlyTCP(s.internet.Port(443)), "internet")
		build.ReachesAll(pihole.Port(53), pihole.Name)
		s.client.ReachesAll(s.published(build), build.Name)
		host := slices.Concat(s.host.Port(443), s.host.Port(4646), rig.Targets(4646, mynetGateways...))
		pihole.ReachesAll(host, "host")
		pihole.ReachesAll(s.client.Port(443), "client")
		pihole.ReachesAll(s.internet.Port(22), "internet")
		build.Blocked(slices.Concat(host, s.client.Port(443), s.internet.Port(22), s.everyWayTo(pihole))...)
	})
}

func TestExamplePolicy(t *testing.T) {
	eachMode(t, func(s *tenancy) {
		s.host.WritePolicy("jobs.json", rig.Example(s.t, "policy.json"))
		s.host.MustGangway("validate", rig.PolicyDir)
		for _, name := range []string{"tenants", "pihole", "builds", "monitoring"} {
			recipe := policyRecipe(s.t, name)
			wantText(s.t, rig.Example(s.t, "policy.json"), recipe[len(`{"policies": [`):len(recipe)-len("\n]}\n")])
		}
		prometheus, impostor := s.job("infra", "prometheus"), s.job("team-b", "prometheus")
		var all []rig.Target
		for _, c := range []*rig.Container{s.job("team-a", "web"), s.job("infra", "pihole"), s.job("ci", "build"), s.job("default", "web")} {
			prometheus.ReachesAll(s.everyWayTo(c), c.Name)
			all = append(all, s.everyWayTo(c)...)
		}
		impostor.Blocked(all...)
	})
}

func TestPolicyLetsAJobReachItself(t *testing.T) {
	s := newTenancy(t)
	s.apply(`{"policies": [{"name": "shut", "select": {}, "ingress": [], "egress": []}]}`)
	web, db := s.job("a", "web"), s.job("a", "db")
	web.ReachesAll(s.published(web), web.Name)
	s.host.ReachesAll(s.everyWayTo(db), db.Name)
	web.Blocked(s.everyWayTo(db)...)
}
