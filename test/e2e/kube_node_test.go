//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// kubePatience bounds every wait for Kubernetes, on a loaded machine.
const kubePatience = 3 * time.Minute

const (
	kubeBinDir     = "/opt/cni/bin"
	kubeConfDir    = "/etc/cni/net.d"
	kubeStaticPods = "/var/lib/node/manifests"
)

func kubeMust(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startKubeDaemon runs argv until the host ends. A test that fails shows the
// end of its log.
func startKubeDaemon(t *testing.T, host *rig.Host, wrapper []string, argv ...string) {
	t.Helper()
	if _, err := exec.LookPath(argv[0]); err != nil {
		t.Fatalf(`%v; "make e2e" fetches it`, err)
	}
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	kubeMust(t, err)
	defer log.Close()
	line := slices.Concat(wrapper, argv)
	cmd := exec.Command(line[0], line[1:]...)
	cmd.Stdout, cmd.Stderr = log, log
	host.Start(cmd)
	t.Cleanup(func() {
		if t.Failed() {
			text, _ := os.ReadFile(log.Name())
			t.Logf("%s on %s:\n%s", argv[0], host.Name, text[max(0, len(text)-4000):])
		}
	})
}

// A kubeNode is a host on which containerd, kubelet and kube-proxy can run
// without touching the real machine.
type kubeNode struct {
	*rig.Host
	t         *testing.T
	inCgroups []string
}

// newKubeNode makes a node, on the host that newHost returns, with FORWARD at
// DROP and no plugin at all.
func newKubeNode(t *testing.T, newHost func(string, ...rig.HostOption) *rig.Host, name string) *kubeNode {
	t.Helper()
	groups := newCgroups(t)
	n := &kubeNode{Host: newHost(name), t: t}
	n.inCgroups = mountCgroups(t, n.Host, groups)
	n.shieldKernel()
	n.DropForward()
	n.OwnEtc()
	n.Sh(`mkdir -p /run/opt/upper /run/opt/work %s
		mount -t overlay -o lowerdir=/opt,upperdir=/run/opt/upper,workdir=/run/opt/work overlay /opt
		for dir in /opt/cni /etc/cni /etc/containerd; do mkdir -p $dir; mount -t tmpfs tmpfs $dir; done`, kubeStaticPods)
	if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
		n.SetSysctl("bridge/bridge-nf-call-iptables", "0")
		n.SetSysctl("bridge/bridge-nf-call-ip6tables", "0")
	}
	return n
}

// shieldKernel makes the settings that no namespace covers read-only, and shows
// kubelet the values that it would otherwise write.
func (n *kubeNode) shieldKernel() {
	n.t.Helper()
	for _, dir := range []string{"/proc/sys/kernel", "/proc/sys/vm", "/proc/sys/fs", "/sys/module"} {
		n.Sh("mount --rbind %[1]s %[1]s; mount -o remount,bind,ro %[1]s", dir)
	}
	for key, value := range map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
	} {
		n.WriteFile("/run/sysctl/"+key, value+"\n")
		n.Run("mount", "--bind", "/run/sysctl/"+key, "/proc/sys/"+key)
	}
}

func (n *kubeNode) start(argv ...string) {
	n.t.Helper()
	startKubeDaemon(n.t, n.Host, n.inCgroups, argv...)
}

// installConflist gives containerd a conflist, in place of any earlier one.
func (n *kubeNode) installConflist(text string) {
	n.t.Helper()
	const source = "/run/kubernetes.conflist"
	n.WriteFile(source, text)
	n.MustGangway("install", "--no-watcher", "--dir", kubeBinDir, "--conflist", source, "--conf-dir", kubeConfDir)
}

// startContainerd starts containerd and loads the image. template is the path
// of a conf_template, or empty.
func (n *kubeNode) startContainerd(template string) {
	n.t.Helper()
	// The opt plugin writes to /opt, and an AppArmor profile is machine-wide.
	n.WriteFile("/run/containerd.toml", fmt.Sprintf(`version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %q
conf_dir = %q
conf_template = %q
`, busyboxImage, kubeBinDir, kubeConfDir, template))
	n.start("containerd", "--config", "/run/containerd.toml")
	n.WriteFile("/run/busybox.tar", busyboxArchive(n.t))
	n.importImage("/run/busybox.tar")
}

func (n *kubeNode) importImage(path string) {
	n.t.Helper()
	rig.Eventually(n.t, kubePatience, func() error {
		return kubeError(n.Try("ctr", "-n", "k8s.io", "images", "import", "--snapshotter", "native", path))
	})
}

func (n *kubeNode) startKubelet(flags ...string) {
	n.t.Helper()
	n.WriteFile("/run/kubelet.yaml", `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: `+kubeStaticPods+`
volumePluginDir: /var/lib/kubelet/volume-plugins
resolvConf: ""
nodeStatusUpdateFrequency: 2s
imageGCHighThresholdPercent: 100
authentication: {webhook: {enabled: false}, anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
protectKernelDefaults: true
oomScoreAdj: 0
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
failCgroupV1: false
evictionHard: {memory.available: "0%"}
`)
	n.start(append([]string{"kubelet", "--config", "/run/kubelet.yaml", "--node-ip", n.IPv4.String() + "," + n.IPv6.String()}, flags...)...)
}

// podTraces returns what the node holds for pods, as opposed to their network:
// veths, leases, records, and the elements of gangway's port maps.
func (n *kubeNode) podTraces() rig.Snapshot {
	n.t.Helper()
	traces := n.Snapshot().Matching("type veth", "file "+rig.StateDir).Without("link " + rig.Uplink + " ")
	for line := range strings.Lines(n.Nft("table", "inet", "gangway")) {
		if strings.Contains(line, " : 10.244.") {
			traces = append(traces, "nft "+strings.TrimSpace(line))
		}
	}
	return traces
}

// expectPodTraces is the control for expectNothingLeft, while a pod with a hostPort runs.
func (n *kubeNode) expectPodTraces() {
	n.t.Helper()
	traces := n.podTraces()
	for _, kind := range []string{"link ", "file ", "nft "} {
		if len(traces.Matching(kind)) == 0 {
			n.t.Errorf("%s: no %q among the traces of running pods:\n%v", n.Name, kind, traces)
		}
	}
}

func (n *kubeNode) awaitNoPodTraces() {
	n.t.Helper()
	rig.Eventually(n.t, kubePatience, func() error {
		if traces := n.podTraces(); len(traces) > 0 {
			return fmt.Errorf("%s still has:\n%v", n.Name, traces)
		}
		return nil
	})
}

// expectNothingLeft waits until the deleted pods have left no trace, and then
// checks that uninstalling takes the rest.
func (n *kubeNode) expectNothingLeft() {
	n.t.Helper()
	n.awaitNoPodTraces()
	n.Run(kubeBinDir+"/gangway", "uninstall")
	if left := n.Run("find", "/opt/cni", "/etc/cni", "-type", "f"); left != "" {
		n.t.Errorf("%s has, after uninstall:\n%s", n.Name, left)
	}
	now := n.Snapshot()
	if left := now.Matching("gangway", "GANGWAY", "gw-", "gw.", "route 10.244.", "route fd00:244:"); len(left) > 0 {
		n.t.Errorf("%s has, after uninstall:\n%v", n.Name, left)
	}
	if len(now.Matching("iptables :FORWARD DROP")) == 0 {
		n.t.Errorf("%s: the policy of FORWARD is no longer DROP", n.Name)
	}
}

func kubeError(out rig.Output) error {
	if out.ExitCode != 0 {
		return fmt.Errorf("%v", out)
	}
	return nil
}
