//go:build bench

package bench

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/test/rig"
)

const (
	othersRules = 50000
	flows       = 50000
	openSockets = 10000
)

// makeBusy gives a host other programs' rules, conntrack entries and sockets.
func makeBusy(s *station) {
	// FORWARD leads to all the rules, so gangway has reason to read them.
	var rules strings.Builder
	rules.WriteString("*filter\n:OTHERS - [0:0]\n-A FORWARD -j OTHERS\n-A OTHERS -m conntrack --ctstate ESTABLISHED -j RETURN\n")
	for i := range othersRules {
		fmt.Fprintf(&rules, "-A OTHERS -s 198.18.%d.%d -j DROP\n", i/250, i%250)
	}
	restore := exec.Command("iptables-restore", "--noflush")
	restore.Stdin = strings.NewReader(rules.String() + "COMMIT\n")
	if out := s.host.Start(restore).Wait(); out.ExitCode != 0 {
		s.t.Fatal(out)
	}

	s.host.SetSysctl("netfilter/nf_conntrack_udp_timeout", "3600")
	s.host.MustDo(func() error {
		sender, err := net.ListenUDP("udp4", nil)
		if err != nil {
			return err
		}
		defer sender.Close()
		for i := range flows {
			if _, err := sender.WriteToUDP([]byte{0}, &net.UDPAddr{IP: rig.Localhost4.AsSlice(), Port: 10000 + i}); err != nil {
				return err
			}
		}
		return nil
	})
	if count, _ := strconv.Atoi(s.host.Sysctl("netfilter/nf_conntrack_count")); count < flows {
		s.t.Fatalf("the busy host has %d conntrack entries, not %d", count, flows)
	}

	// Listeners are the sockets that an ADD has to look through. Another process
	// holds them, since every fork of this one would pay for them.
	holder := exec.Command("sleep", "3600")
	s.host.MustDo(func() error {
		for i := range openSockets {
			kind := []int{unix.SOCK_STREAM, unix.SOCK_DGRAM}[i%2]
			fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			holder.ExtraFiles = append(holder.ExtraFiles, os.NewFile(uintptr(fd), "socket"))
			if err = unix.Bind(fd, &unix.SockaddrInet4{Port: 20000 + i}); err == nil && kind == unix.SOCK_STREAM {
				err = unix.Listen(fd, 1)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	s.host.Start(holder)
	for _, socket := range holder.ExtraFiles {
		socket.Close()
	}
}

func TestBusyHost(t *testing.T) {
	calm, loaded, used, churning := work{}, work{}, work{}, work{}
	time1 := func(s *station, into work) {
		b := s.box(1, "tcp", "udp")
		into.add(ours, s.timed("ADD", b))
		s.run("DEL", b)
	}
	// Hosts share the kernel's conntrack table, so the idle one is timed first.
	idle := ready(t, nil, ours)[0]
	for range *rounds {
		time1(idle, calm)
	}
	busy := ready(t, makeBusy, ours)[0]
	for range *rounds {
		time1(busy, loaded)
	}
	for range max(*rounds/5, 1) {
		b := busy.box(1, "tcp", "udp")
		busy.timed("ADD", b)
		busy.run("DEL", b)
		used.add(ours, busy.timed("ADD", b))
		busy.run("DEL", b)
	}
	for range max(*rounds/5, 1) {
		busy.host.Sh("nft add table inet churn; nft delete table inet churn")
		time1(busy, churning)
	}
	loaded.report("ADD, TCP and UDP, on a busy host").atMost(2, loaded.median(gangway)/calm.median(gangway), "an idle host")
	used.report("The same, where the UDP port has had traffic")
	churning.report("ADD on the busy host, after another program has changed nftables").atMost(3, churning.median(gangway)/calm.median(gangway), "an idle host")
}
