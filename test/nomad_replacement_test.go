package test

import (
	"net"
	"os/exec"
	"path"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// In a job update Nomad may send the new allocation's ADD first, and then holds
// back the old one's DEL until the ADD has succeeded or failed for good.
func TestNomadsReplacementTakesOverBeforeTheDEL(t *testing.T) {
	t.Parallel()
	const oldID, newID = "0a0a0a0a-0000-4000-8000-000000000001", "0b0b0b0b-0000-4000-8000-000000000002"
	port, address := rig.Publish(8080, 80), rig.Arg("IP", "172.22.0.53")
	for _, tc := range []struct {
		name           string
		wants          []rig.Option
		caller, job    string
		process        string // left in the old allocation
		old, takesOver bool
		// listens is for a server that /proc does not show, blind for a caller that may
		// not look into other processes, and moved for a path that now names another namespace.
		listens, blind, moved bool
		// socket is one that Nomad listens on, in its folder of allocations.
		socket string
	}{
		{name: "port", wants: []rig.Option{port}, caller: "nomad", job: "web", takesOver: true},
		{name: "port and address", wants: []rig.Option{port, address}, caller: "nomad", job: "web", takesOver: true},
		{name: "address", wants: []rig.Option{address}, caller: "nomad", job: "web", old: true, takesOver: true},
		{name: "under Docker", wants: []rig.Option{port}, caller: "nomad", job: "web", process: "pause", takesOver: true},
		{name: "address of one that is starting", wants: []rig.Option{address}, caller: "nomad", job: "web"},
		{name: "address of one that pulls its image", wants: []rig.Option{address}, caller: "nomad", job: "web", old: true, socket: oldID + "/task/secrets/api.sock"},
		{name: "address beside another's task", wants: []rig.Option{address}, caller: "nomad", job: "web", old: true, socket: newID + "/task/secrets/api.sock", takesOver: true},
		{name: "address of one whose Consul socket awaits the DEL", wants: []rig.Option{address}, caller: "nomad", job: "web", old: true, socket: oldID + "/alloc/tmp/consul_grpc.sock", takesOver: true},
		{name: "a task still runs", wants: []rig.Option{port, address}, caller: "nomad", job: "web", process: "task", old: true},
		{name: "a task in another PID namespace", wants: []rig.Option{port}, caller: "nomad", job: "web", listens: true},
		{name: "a task that may not be looked at", wants: []rig.Option{port}, caller: "nomad", job: "web", process: "task", blind: true},
		{name: "a task whose namespace was replaced", wants: []rig.Option{port}, caller: "nomad", job: "web", process: "task", moved: true},
		{name: "another job", wants: []rig.Option{port}, caller: "nomad", job: "other"},
		{name: "another runtime", wants: []rig.Option{port}, caller: "runtime", job: "web"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			host, conflist := rig.NewHost(t, "host"), rig.Example(t, "nomad.conflist")
			old, replacement := host.Container("old"), host.Container("replacement")
			old.ID, replacement.ID = oldID, newID
			if tc.listens {
				old.Serve(80)
			}
			replacement.Serve(80)
			old.MustAdd(conflist, append(tc.wants, rig.Arg("NOMAD_JOB_ID", "web"))...)
			year := "2999"
			if tc.old {
				year = "2001"
			}
			host.Sh(`sed -i 's/"created":"[0-9]*/"created":"%s/' $(grep -rl '"created":"' /var/lib/cni/gangway)`, year)
			// A process takes the name of the link that it was started by.
			if tc.process != "" {
				host.Sh(`ln -s "$(command -v sleep)" /run/%s`, tc.process)
				old.Start(&exec.Cmd{Path: "/run/" + tc.process, Args: []string{"sleep", "600"}})
			}
			if tc.socket != "" {
				socket := "/run/alloc/" + tc.socket
				host.Run("mkdir", "-p", path.Dir(socket))
				host.MustDo(func() error {
					listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
					if err == nil {
						listener.SetUnlinkOnClose(false) // the path is the host's, not this machine's
						t.Cleanup(func() { listener.Close() })
					}
					return err
				})
			}
			host.WriteFile("/run/"+tc.caller, "#!/bin/sh\n\"$1\"\nexit\n")
			host.Run("chmod", "+x", "/run/"+tc.caller)

			call := replacement.Call("ADD", conflist, append(tc.wants, rig.Arg("NOMAD_JOB_ID", tc.job))...)
			call.Wrapper = []string{"/run/" + tc.caller}
			if tc.blind {
				call.Wrapper = append([]string{"setpriv", "--bounding-set", "-sys_ptrace"}, call.Wrapper...)
			}
			if tc.moved {
				host.Run("mount", "--bind", host.Container("empty").NetNS, old.NetNS)
			}
			_, err := host.Invoke(call)
			if !tc.listens {
				old.Serve(80)
			}
			target := rig.TCP(rig.Localhost4, 8080)
			if strings.HasPrefix(tc.name, "address") {
				target = rig.TCP(old.IPv4, 80)
			}
			if !tc.takesOver {
				if err == nil || !strings.Contains(err.Error(), "container 0a0a0a0a") {
					t.Errorf("got %v, want a refusal that names the old allocation", err)
				}
				host.Reaches(target, "old")
				return
			}
			if err != nil {
				t.Fatal(err)
			}
			old.MustDel(conflist)
			host.Reaches(target, "replacement")
		})
	}
}
