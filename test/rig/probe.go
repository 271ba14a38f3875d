package rig

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// patience bounds the wait for what should work, on a loaded machine.
	patience = 10 * time.Second
	// firstTry ends just before the kernel repeats a SYN, an ARP request or a
	// neighbour solicitation, and before DAD could finish.
	firstTry = 950 * time.Millisecond
	// silence is how long a blocked probe waits.
	silence = 300 * time.Millisecond
)

// A Target is somewhere to send or to listen.
type Target struct {
	Protocol string // "tcp" or "udp"
	netip.AddrPort
}

// TCP returns a TCP target.
func TCP(addr netip.Addr, port int) Target {
	return Target{"tcp", netip.AddrPortFrom(addr, uint16(port))}
}

// UDP returns a UDP target.
func UDP(addr netip.Addr, port int) Target {
	return Target{"udp", netip.AddrPortFrom(addr, uint16(port))}
}

// Targets returns port over TCP and UDP at each of addrs.
func Targets(port int, addrs ...netip.Addr) []Target {
	var targets []Target
	for _, addr := range addrs {
		targets = append(targets, TCP(addr, port), UDP(addr, port))
	}
	return targets
}

// Port returns port over TCP and UDP at each of the node's addresses.
func (n *Node) Port(port int) []Target {
	n.t.Helper()
	if len(n.Addrs()) == 0 {
		n.t.Fatalf("%s has no address", n.Name)
	}
	return Targets(port, n.Addrs()...)
}

func (t Target) String() string { return t.AddrPort.String() + "/" + t.Protocol }

func (t Target) network() string {
	if t.Addr().Is4() {
		return t.Protocol + "4"
	}
	return t.Protocol + "6"
}

// An Answer is what a Server said.
type Answer struct {
	// Name is that of the server's node.
	Name string
	// Client is the source address that the server saw.
	Client netip.Addr
}

// Reaches fails the test unless the node called name answers at target, soon.
// It returns the client address that the server saw.
func (n *Node) Reaches(target Target, name string) netip.Addr {
	n.t.Helper()
	var answer Answer
	err := retry(patience, func() (err error) {
		answer, err = n.Ask(target, firstTry)
		return err
	})
	return n.expect(target, name, answer, err)
}

// ReachesAll is Reaches for each of targets.
func (n *Node) ReachesAll(targets []Target, name string) {
	n.t.Helper()
	for _, target := range targets {
		n.Reaches(target, name)
	}
}

// ReachesAtOnce is Reaches with a single try, in which no packet may be lost.
func (n *Node) ReachesAtOnce(target Target, name string) netip.Addr {
	n.t.Helper()
	answer, err := n.Ask(target, firstTry)
	return n.expect(target, name, answer, err)
}

func (n *Node) expect(target Target, name string, answer Answer, err error) netip.Addr {
	n.t.Helper()
	if err != nil {
		n.t.Fatalf("%s does not reach %s at %v: %v", n.Name, name, target, err)
	}
	if answer.Name != name {
		n.t.Fatalf("%s reaches %s at %v, want %s", n.Name, answer.Name, target, name)
	}
	return answer.Client
}

// Blocked fails the test if a server answers at any of targets. It proves
// something only beside a control that gets through.
func (n *Node) Blocked(targets ...Target) {
	n.t.Helper()
	n.MustDo(func() error { return nil }) // from a destroyed node, everything would seem blocked
	answers := make([]Answer, len(targets))
	var probes sync.WaitGroup
	for i, target := range targets {
		if !target.IsValid() {
			n.t.Fatalf("%s: target %d has no address", n.Name, i)
		}
		probes.Go(func() { answers[i], _ = n.Ask(target, silence) })
	}
	probes.Wait()
	for i, answer := range answers {
		if answer.Name != "" {
			n.t.Errorf("%s reaches %s at %v, want it blocked", n.Name, answer.Name, targets[i])
		}
	}
}

// Ask puts one question to target, over a new connection.
func (n *Node) Ask(target Target, timeout time.Duration) (Answer, error) {
	conn, err := n.dial(netip.AddrPort{}, target, timeout)
	if err != nil {
		return Answer{}, err
	}
	defer conn.Close()
	return conn.Ask(timeout)
}

// A Conn is a lasting TCP connection or UDP flow to a Server.
type Conn struct {
	net.Conn
	answers *bufio.Reader
	asked   int
}

// Dial opens a connection, which lasts until it is closed or the node ends. A
// UDP one keeps its source port, and needs no server yet.
func (n *Node) Dial(target Target) *Conn {
	n.t.Helper()
	return n.DialFrom(netip.AddrPort{}, target)
}

// DialFrom is Dial from a chosen address and port.
func (n *Node) DialFrom(source netip.AddrPort, target Target) *Conn {
	n.t.Helper()
	conn, err := n.dial(source, target, patience)
	if err != nil {
		n.t.Fatalf("%s: %v", n.Name, err)
	}
	n.own(conn)
	return conn
}

func (n *Node) dial(source netip.AddrPort, target Target, timeout time.Duration) (*Conn, error) {
	dialer := net.Dialer{Timeout: timeout}
	if source.IsValid() && target.Protocol == "tcp" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(source)
	} else if source.IsValid() {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(source)
	}
	var conn net.Conn
	// With a literal address, Go opens the socket on the calling thread.
	err := n.Do(func() (err error) {
		conn, err = dialer.Dial(target.network(), target.AddrPort.String())
		return err
	})
	if err != nil {
		return nil, err
	}
	closeAbruptly(conn)
	return &Conn{Conn: conn, answers: bufio.NewReader(conn)}, nil
}

// Ask sends one question and waits for its answer, passing over late answers
// to earlier ones.
func (c *Conn) Ask(timeout time.Duration) (Answer, error) {
	c.asked++
	question := strconv.Itoa(c.asked)
	if err := c.SetDeadline(time.Now().Add(timeout)); err != nil {
		return Answer{}, err
	}
	if _, err := fmt.Fprintln(c, question); err != nil {
		return Answer{}, err
	}
	for {
		line, err := c.answers.ReadString('\n')
		if err != nil {
			return Answer{}, err
		}
		fields := strings.SplitN(strings.TrimSpace(line), " ", 3)
		if len(fields) < 3 {
			return Answer{}, fmt.Errorf("unexpected answer %q", line)
		}
		if fields[0] == question {
			client, err := netip.ParseAddr(fields[1])
			return Answer{fields[2], client}, err
		}
	}
}
