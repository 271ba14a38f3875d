//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gangway-cni/gangway/test/rig"
)

// A dockerClient is a Nomad client with the drivers docker and exec, and a
// dockerd that has the image busybox:1. Its /etc and /opt are its own and outlive
// a reboot, and the plugins and conflists are in Nomad's default folders. It has
// the files of systemd-resolved, with the internet as the upstream server.
type dockerClient struct {
	*nomadClient
	cgroups []cgroup
	dockerd *rig.Process
}

// newDockerClient starts dockerd, which sets FORWARD to DROP. There are no
// plugins and no agent yet.
func (c *nomadCluster) newDockerClient(name string) *dockerClient {
	t := c.t
	t.Helper()
	d := &dockerClient{cgroups: newCgroups(t)}
	d.nomadClient = &nomadClient{nomadAgent: c.newAgent(name), binDir: "/opt/cni/bin", confDir: "/opt/cni/config"}
	t.Cleanup(func() {
		if log, _ := os.ReadFile(filepath.Join(d.dir, "dockerd.log")); t.Failed() {
			t.Logf("dockerd on %s:\n%s", name, log[max(0, len(log)-3000):])
		}
	})
	busybox, err := exec.LookPath("busybox")
	kubeMust(t, err)
	d.settings = fmt.Sprintf(`chroot_env {
		%q = "/bin/busybox"
		"/etc/passwd"          = "/etc/passwd"
		"/etc/resolv.conf"     = "/etc/resolv.conf"
		"/run/systemd/resolve" = "/run/systemd/resolve"
	}`, busybox)
	d.WriteFile(filepath.Join(d.dir, "docker.hcl"), `
		plugin "docker" {
			config {
				endpoint    = "unix:///run/docker.sock"
				infra_image = "pause:1"
				gc { image = false }
			}
		}`)
	d.furnish()
	d.Sh(`rm -rf /opt/cni /etc/docker /etc/gangway /etc/systemd/system; mkdir -p /opt/cni/config
		ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf`)
	d.startDocker()

	// Nomad's own pause container has one process, called pause, which ends on SIGTERM.
	d.WriteFile("/run/image/pause", "#!/bin/sh\ntrap exit TERM\nread -r never <>/never\n")
	d.Sh(`cd /run/image; chmod +x pause; cp pause idle; mkfifo never; mkdir bin; cp %q bin/
		for applet in $(bin/busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done
		tar -cf ../image.tar .`, busybox)
	d.docker("import", "--change", `CMD ["/idle"]`, "/run/image.tar", "busybox:1")
	d.docker("import", "--change", `CMD ["/pause"]`, "/run/image.tar", "pause:1")
	return d
}

// furnish keeps dockerd from the real machine's files, cgroups and settings.
func (d *dockerClient) furnish() {
	t := d.cluster.t
	t.Helper()
	d.inCgroups = mountCgroups(t, d.Host, d.cgroups)
	(&kubeNode{Host: d.Host, t: t}).shieldKernel()
	d.Sh(`cd %q
		for dir in etc opt; do
			mkdir -p own/$dir work/$dir
			mount -t overlay -o "lowerdir=/$dir,upperdir=$PWD/own/$dir,workdir=$PWD/work/$dir" overlay /$dir
		done
		mkdir -p own/docker /var/lib/docker; mount --bind own/docker /var/lib/docker
		if modprobe=$(command -v modprobe); then mount --bind /bin/true "$modprobe"; fi
		mount --make-rshared /`, d.dir)
	d.WriteFile("/run/systemd/resolve/stub-resolv.conf", "nameserver 127.0.0.53\noptions edns0 trust-ad\nsearch .\n")
	d.WriteFile("/run/systemd/resolve/resolv.conf", fmt.Sprintf("nameserver %s\nsearch .\n", d.cluster.Internet.IPv4))
}

// docker runs Docker's command against the host's own dockerd.
func (d *dockerClient) docker(args ...string) string {
	d.cluster.t.Helper()
	return d.Run("env", dockerCommand(args...)...)
}

func dockerCommand(args ...string) []string {
	return append([]string{"-i", "PATH=" + os.Getenv("PATH"), "HOME=/run", "docker", "--host", "unix:///run/docker.sock"}, args...)
}

func (d *dockerClient) startDocker(flags ...string) {
	d.cluster.t.Helper()
	// With "container" set, dockerd loads no AppArmor profile, which would be machine-wide.
	d.dockerd = d.daemon("dockerd.log", append([]string{
		"env", "container=test", "dockerd", "--host", "unix:///run/docker.sock", "--oom-score-adjust=0",
		"--storage-driver", "overlay2", "--exec-opt", "native.cgroupdriver=cgroupfs",
	}, flags...)...)
	rig.Eventually(d.cluster.t, nomadPatience, func() error { return kubeError(d.Try("env", dockerCommand("ps")...)) })
}

// restartDocker is "systemctl restart docker". The agent is held still meanwhile:
// a task that it restarted before dockerd was back would fail for good.
func (d *dockerClient) restartDocker(flags ...string) {
	d.cluster.t.Helper()
	d.process.Signal(syscall.SIGSTOP)
	defer d.process.Signal(syscall.SIGCONT)
	d.dockerd.Signal(syscall.SIGTERM)
	d.dockerd.Wait()
	d.startDocker(flags...)
}

// reboot ends the host, and starts it again with a service, if one is given,
// and then dockerd. The caller starts the agent.
func (d *dockerClient) reboot(service ...string) {
	d.cluster.t.Helper()
	d.stop()
	d.Reboot()
	// Nomad kills whatever has the process ID of a task it cannot get back.
	d.Sh("echo 20000 >/proc/sys/kernel/ns_last_pid")
	d.furnish()
	if len(service) > 0 {
		d.daemon("service.log", service...)
	}
	d.startDocker()
}

// runDocker is run for a job whose one task, "main", idles in a container. job
// is a name or "namespace/name", and group has the group's network block.
func (d *dockerClient) runDocker(job, group string) *nomadAlloc {
	d.cluster.t.Helper()
	namespace, name := path.Split(job)
	d.submit(fmt.Sprintf(`
		job %q {
			namespace = %q
			group "main" {
				update { max_parallel = 0 }
				restart {
					delay    = "1s"
					attempts = 20
				}
				%s
				task "main" {
					driver = "docker"
					logs { disabled = true }
					config { image = "busybox:1" }
				}
			}
		}`, name, strings.TrimSuffix(namespace, "/"), group))
	return d.awaitDocker(job)
}

func (d *dockerClient) submit(job string) {
	d.cluster.t.Helper()
	d.cluster.server.WriteFile("/run/job.nomad.hcl", job)
	d.cluster.nomad("job", "run", "-detach", "/run/job.nomad.hcl")
}

// awaitDocker waits until the job's one task has a running container, and
// returns that container's namespace, whether or not it is attached. IPv4 is
// the address that Nomad believes it to have.
func (d *dockerClient) awaitDocker(job string) *nomadAlloc {
	t := d.cluster.t
	t.Helper()
	a := &nomadAlloc{client: d.nomadClient, ports: map[string]int{}}
	var status nomadAllocStatus
	var addr netip.Addr
	rig.Eventually(t, nomadPatience, func() (err error) {
		status = d.cluster.running(job)
		if a.pid = d.taskProcess(status); a.pid == "" {
			return fmt.Errorf("job %s has no running container: %v", job, status.TaskStates)
		}
		addr, err = netip.ParseAddr(status.NetworkStatus.Address)
		return err
	})
	for _, port := range status.AllocatedResources.Shared.Ports {
		a.ports[port.Label] = port.Value
	}
	a.id, a.Node = status.ID, d.Enter(job, "/proc/"+a.pid+"/ns/net")
	a.IPv4 = addr
	return a
}

// taskProcess returns the process ID of the allocation's task, or "".
func (d *dockerClient) taskProcess(alloc nomadAllocStatus) string {
	for task := range alloc.TaskStates {
		out := d.Try("env", dockerCommand("inspect", "--format", "{{if .State.Running}}{{.State.Pid}}{{end}}", task+"-"+alloc.ID)...)
		return strings.TrimSpace(out.Stdout)
	}
	return ""
}
