package rig

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/miekg/dns"
)

// NomadStandIn is as much of Nomad's API as the agent uses: Variables, and services by
// name. Nomad itself takes a registration only from a client that runs the job.
type NomadStandIn struct {
	host *Host

	mu        sync.Mutex
	index     uint64
	away      bool
	variables map[string]api.Variable
	services  map[string][]api.ServiceRegistration
	// changed has the index of each service's last change, and under "" that of the Variables.
	changed  map[string]uint64
	requests int
}

// StartNomadStandIn serves on the host's IPv4 address.
func (h *Host) StartNomadStandIn() *NomadStandIn {
	h.t.Helper()
	address := netip.AddrPortFrom(h.IPv4, 4646).String()
	s := &NomadStandIn{
		host: h, index: 1,
		variables: map[string]api.Variable{}, services: map[string][]api.ServiceRegistration{}, changed: map[string]uint64{},
	}
	var listener net.Listener
	h.MustDo(func() (err error) { listener, err = net.Listen("tcp", address); return err })
	server := &http.Server{Handler: http.HandlerFunc(s.serve), ReadHeaderTimeout: time.Minute}
	h.t.Cleanup(func() { server.Close() })
	go func() { _ = server.Serve(listener) }()
	return s
}

// Client is NomadServer.Client.
func (s *NomadStandIn) Client(h *Host) *ClusterClient { return (&NomadServer{Host: s.host}).Client(h) }

// Register replaces a service's registrations.
func (s *NomadStandIn) Register(namespace, name string, all ...api.ServiceRegistration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.index++
	s.services[namespace+"/"+name], s.changed[namespace+"/"+name] = all, s.index
}

// SetAway has every request fail, as when a client has lost its servers.
func (s *NomadStandIn) SetAway(away bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.away = away
}

// ServiceRequests counts the requests for services so far.
func (s *NomadStandIn) ServiceRequests() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.requests
}

func (s *NomadStandIn) serve(w http.ResponseWriter, r *http.Request) {
	var written api.Variable
	_ = json.NewDecoder(r.Body).Decode(&written) // only a write has one
	s.mu.Lock()
	defer s.mu.Unlock()
	query, service := r.URL.Query(), ""
	if name, ok := strings.CutPrefix(r.URL.Path, "/v1/service/"); ok {
		service, s.requests = query.Get("namespace")+"/"+name, s.requests+1
	}
	after, _ := strconv.ParseUint(query.Get("index"), 10, 64)
	for after > 0 && s.changed[service] <= after && !s.away && r.Context().Err() == nil {
		s.mu.Unlock()
		time.Sleep(50 * time.Millisecond)
		s.mu.Lock()
	}
	path, isVariable := strings.CutPrefix(r.URL.Path, "/v1/var/")
	old, exists := s.variables[path]
	status, body := http.StatusOK, any(old)
	switch {
	case s.away:
		status, body = http.StatusInternalServerError, "no servers"
	case service != "":
		body = s.services[service]
	case r.URL.Path == "/v1/vars":
		var all []*api.VariableMetadata
		for path, v := range s.variables {
			if strings.HasPrefix(path, query.Get("prefix")) {
				all = append(all, v.Metadata())
			}
		}
		body = all
	case !isVariable, r.Method == http.MethodGet && !exists:
		status = http.StatusNotFound
	case r.Method == http.MethodGet:
	case query.Get("cas") != fmt.Sprint(old.ModifyIndex):
		status = http.StatusConflict
	default:
		s.index++
		written.ModifyIndex, s.changed[""] = s.index, s.index
		if s.variables[path], body = written, written; r.Method == http.MethodDelete {
			delete(s.variables, path)
		}
	}
	w.Header().Set("X-Nomad-Index", fmt.Sprint(s.index))
	w.Header().Set("X-Nomad-LastContact", "0")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

// ServeDNS answers every name with one IPv4 address, over UDP and TCP, until stop is called.
func (n *Node) ServeDNS(address string, answer netip.Addr) (stop func()) {
	n.t.Helper()
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, q *dns.Msg) {
		m := new(dns.Msg).SetReply(q)
		if m.RecursionAvailable = true; q.Question[0].Qtype == dns.TypeA {
			m.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET}, A: answer.AsSlice()}}
		}
		_ = w.WriteMsg(m)
	})
	udp, tcp := &dns.Server{Handler: handler}, &dns.Server{Handler: handler}
	n.MustDo(func() (err error) { udp.PacketConn, err = net.ListenPacket("udp", address); return err })
	n.MustDo(func() (err error) { tcp.Listener, err = net.Listen("tcp", address); return err })
	go func() { _ = udp.ActivateAndServe() }()
	go func() { _ = tcp.ActivateAndServe() }()
	stop = func() { udp.PacketConn.Close(); tcp.Listener.Close() }
	n.t.Cleanup(stop)
	return stop
}

// DialDNS returns a socket to a name server, over "udp" or "tcp".
func (n *Node) DialDNS(network string, server netip.AddrPort, timeout time.Duration) (conn *dns.Conn, err error) {
	err = n.Do(func() error { conn, err = dns.DialTimeout(network, server.String(), timeout); return err })
	return conn, err
}

// Exchange sends one question over conn.
func Exchange(conn *dns.Conn, name string, kind uint16, timeout time.Duration) (*dns.Msg, error) {
	m, _, err := (&dns.Client{Timeout: timeout}).ExchangeWithConn(new(dns.Msg).SetQuestion(dns.Fqdn(name), kind), conn)
	return m, err
}
