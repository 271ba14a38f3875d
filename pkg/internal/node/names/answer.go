package names

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/gangway-cni/gangway/pkg/internal/model"
)

const (
	zone = model.ServiceZone + "."
	// ttl lets a cache in the job follow a deployment too.
	ttl = 1
)

// parse takes apart [ALLOCATION.]SERVICE.NAMESPACE and _SERVICE._PROTOCOL.NAMESPACE.
func parse(labels []string) (s service, allocation string, ok bool) {
	switch len(labels) {
	case 2:
		s = service{labels[1], labels[0]}
	case 3:
		name, underscored := strings.CutPrefix(labels[0], "_")
		if protocol := strings.ToLower(labels[1]); underscored && (protocol == "_tcp" || protocol == "_udp") {
			s = service{labels[2], name}
			break
		}
		// Its length keeps the search list's guesses, such as example.com.team-a, from the servers.
		if s, allocation = (service{labels[2], labels[1]}), strings.ToLower(labels[0]); len(allocation) != len("00000000-0000-0000-0000-000000000000") {
			return s, "", false
		}
	}
	return s, allocation, model.IsLabel(s.namespace) && model.IsLabel(s.name)
}

// answer is for the names in zone.
func (s *Server) answer(q query) (*dns.Msg, result) {
	question := q.Question[0]
	labels := dns.SplitDomainName(question.Name)
	labels = labels[:len(labels)-dns.CountLabel(zone)]
	var endpoints []endpoint
	name, allocation, ok := parse(labels)
	if ok {
		var known bool
		if endpoints, known = s.endpoints(name, allocation, q.from); !known {
			if s.services.ctx.Err() != nil { // the agent is stopping, and asks the servers no more
				return nil, failed
			}
			return q.refuse(dns.RcodeServerFailure, dns.ExtendedErrorCodeNotReady, "Nomad's servers have not told this client of the service"), failed
		}
	}
	m := q.reply(dns.RcodeSuccess)
	switch question.Qtype {
	case dns.TypeA, dns.TypeAAAA, dns.TypeANY:
		m.Answer = addressRecords(question.Name, question.Qtype, endpoints...)
		if at := slices.IndexFunc(endpoints, func(e endpoint) bool { return e.alias != "" }); at >= 0 && !slices.ContainsFunc(endpoints, hasAddress) {
			return s.follow(q, endpoints[at].alias)
		}
	case dns.TypeSRV:
		m.Answer, m.Extra = serviceRecords(question.Name, name, endpoints, m.Extra)
	}
	if m.Authoritative = true; len(m.Answer) == 0 {
		m.Ns = []dns.RR{&dns.SOA{Hdr: header(zone, dns.TypeSOA), Ns: zone, Mbox: zone, Serial: 1, Minttl: ttl}}
	}
	if len(endpoints) == 0 && len(labels) > 1 { // a namespace has names below it
		m.Rcode = dns.RcodeNameError
	}
	return m, answered
}

func hasAddress(e endpoint) bool { return len(e.addrs) > 0 }

// endpoints returns those of a service, or of one allocation of it, in random order.
// Nomad tells capitals apart, and DNS does not.
func (s *Server) endpoints(name service, allocation string, from netip.Addr) (all []endpoint, known bool) {
	registrations, known := s.services.get(name, from)
	if lower := (service{strings.ToLower(name.namespace), strings.ToLower(name.name)}); len(registrations) == 0 && lower != name {
		registrations, known = s.services.get(lower, from)
	}
	directory := s.directory.Load()
	for _, r := range registrations {
		if e, ok := directory.locate(r); ok && (allocation == "" || allocation == r.Allocation) {
			all = append(all, e)
		}
	}
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all, known
}

// follow answers with an alias and, since stub resolvers do not ask again, with what that leads to.
func (s *Server) follow(q query, alias string) (*dns.Msg, result) {
	next := q
	next.Msg = q.Copy()
	next.Question[0].Name = alias
	m, outcome := s.forward(next)
	m.Question = q.Question
	m.Answer = slices.Insert(m.Answer, 0, dns.RR(&dns.CNAME{Hdr: header(q.Question[0].Name, dns.TypeCNAME), Target: alias}))
	return m, outcome
}

func header(name string, kind uint16) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: kind, Class: dns.ClassINET, Ttl: ttl}
}

func addressRecords(name string, kind uint16, endpoints ...endpoint) (records []dns.RR) {
	seen := map[netip.Addr]bool{}
	for _, e := range endpoints {
		for _, addr := range e.addrs {
			switch {
			case seen[addr]:
			case addr.Is4() && kind != dns.TypeAAAA:
				records = append(records, &dns.A{Hdr: header(name, dns.TypeA), A: addr.AsSlice()})
			case addr.Is6() && kind != dns.TypeA:
				records = append(records, &dns.AAAA{Hdr: header(name, dns.TypeAAAA), AAAA: addr.AsSlice()})
			}
			seen[addr] = true
		}
	}
	return records
}

// serviceRecords returns an SRV record for each endpoint, and extra with their targets' addresses.
func serviceRecords(name string, s service, endpoints []endpoint, extra []dns.RR) (records, _ []dns.RR) {
	for _, e := range endpoints {
		target := e.alias
		if target == "" {
			target = strings.Join([]string{e.allocation, s.name, s.namespace, zone}, ".")
		}
		records = append(records, &dns.SRV{Hdr: header(name, dns.TypeSRV), Priority: 1, Weight: 1, Port: e.port, Target: target})
		extra = append(extra, addressRecords(target, dns.TypeANY, e)...)
	}
	return records, extra
}
