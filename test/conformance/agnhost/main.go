// Command agnhost stands in for the two programs in cyclonus's pods, whose image
// would need a registry. "agnhost serve-hostname" answers on a port, and
// "worker --jobs JSON" probes others.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	answer  = "hello"
	timeout = time.Second
)

func main() {
	if os.Args[1] == "--jobs" {
		check(work(os.Args[2]))
		return
	}
	flags := flag.NewFlagSet(os.Args[1], flag.ExitOnError)
	flags.Bool("http", false, "ignored")
	flags.Bool("tcp", false, "serve TCP, which is the default")
	udp, port := flags.Bool("udp", false, "serve UDP"), flags.String("port", "", "the port")
	check(flags.Parse(os.Args[2:]))
	if *udp {
		serveUDP(":" + *port)
	} else {
		serveTCP(":" + *port)
	}
}

func serveTCP(address string) {
	listener, err := net.Listen("tcp", address)
	check(err)
	for {
		conn, err := listener.Accept()
		check(err)
		_, _ = conn.Write([]byte(answer)) // the probe reports a failure
		conn.Close()
	}
}

func serveUDP(address string) {
	conn, err := net.ListenPacket("udp", address)
	check(err)
	for {
		_, client, err := conn.ReadFrom(make([]byte, 64))
		check(err)
		_, _ = conn.WriteTo([]byte(answer), client) // the probe reports a failure
	}
}

type request struct {
	Key, Protocol, Host string
	Port                int
}

type result struct {
	Request request
	Error   string
}

func work(jobs string) error {
	var batch struct{ Requests []request }
	if err := json.Unmarshal([]byte(jobs), &batch); err != nil {
		return err
	}
	results := make([]result, len(batch.Requests))
	var probes sync.WaitGroup
	for i, r := range batch.Requests {
		results[i].Request = r
		probes.Go(func() {
			if err := r.probe(); err != nil {
				results[i].Error = err.Error()
			}
		})
	}
	probes.Wait()
	return json.NewEncoder(os.Stdout).Encode(results)
}

func (r request) probe() error {
	conn, err := net.DialTimeout(strings.ToLower(r.Protocol), net.JoinHostPort(r.Host, strconv.Itoa(r.Port)), timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	if r.Protocol == "TCP" {
		return nil
	}
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := conn.Write([]byte(answer)); err != nil {
		return err
	}
	_, err = conn.Read(make([]byte, 64))
	return err
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
