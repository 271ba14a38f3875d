package test

import (
	"debug/elf"
	"os"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestBinaryIsStaticAndSmall(t *testing.T) {
	t.Parallel()
	binary, err := elf.Open(rig.Gangway(t))
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close()
	for _, segment := range binary.Progs {
		if segment.Type == elf.PT_INTERP {
			t.Error("the binary needs a dynamic loader")
		}
	}
	info, err := os.Stat(rig.Gangway(t))
	if err != nil {
		t.Fatal(err)
	}
	if info.Size() >= 12_000_000 {
		t.Errorf("the binary is %d bytes, want under 12 MB", info.Size())
	}
}

func TestUsualAddStartsNoProcess(t *testing.T) {
	s := newSite(t)
	if strings.Contains(s.host.Run("iptables", "--version"), "legacy") {
		t.Skip("this machine has iptables-legacy, whose rules only its own program can read")
	}
	programsRun := func(name, conflist string, options ...rig.Option) []string {
		t.Helper()
		call := s.host.Container(name).Call("ADD", conflist, options...)
		call.Wrapper = []string{"strace", "--follow-forks", "-qq", "--signal=none", "--trace=execve,execveat,ioctl", "--output=/run/trace"}
		if _, err := s.host.Invoke(call); err != nil {
			t.Fatal(err)
		}
		// A kernel with modules runs modprobe when an ioctl names a link that is missing.
		return rig.Snapshot(strings.Split(s.host.ReadFile("/run/trace"), "\n")).Matching("execve(", "execveat(", "ENODEV")
	}
	// The first ADD shows that the trace sees other programs.
	wantText(t, strings.Join(programsRun("first", mynet), "\n"), "iptables")
	s.attach("stranger", othernet)
	s.attach("gone", mynet).MustDel(mynet)
	s.host.Sh("iptables -A CNI-ADMIN -s 203.0.113.0/24 -j DROP")

	if run := programsRun("web", mynet, rig.Publish(8080, 80)); len(run) != 1 {
		t.Errorf("want gangway alone, got:\n%s", strings.Join(run, "\n"))
	}
}
