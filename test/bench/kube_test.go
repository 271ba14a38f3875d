//go:build bench

package bench

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/gangway-cni/gangway/test/rig"
)

const agentPatience = 2 * time.Minute

func TestAgentImage(t *testing.T) {
	info, err := os.Stat(rig.Path(t, ".tools", "image.tar"))
	if err != nil {
		t.Fatal(err)
	}
	megabytes := float64(info.Size()) / 1e6
	other("The agent's image, compressed", "%.1f MB", megabytes).under(20, megabytes, "MB")
}

// measuredAgent is the agent on node 0 of a cluster.
type measuredAgent struct {
	*filledCluster
	process *rig.Process
	local   []*rig.Container
}

func TestAgent(t *testing.T) {
	a := &measuredAgent{filledCluster: newFilledCluster(t)}
	a.grow(8, 100, 10)
	a.start()
	conflist := a.host.ReadFile("/var/lib/net.d/10-gangway.conflist")
	for i := range localPods {
		pod := a.host.Container(fmt.Sprint("p", i))
		pod.MustAdd(conflist, rig.Pod(fmt.Sprint("ns", i), pod.Name))
		pod.Serve(80)
		a.local = append(a.local, pod)
	}
	_, small := a.measure("8 nodes, 100 pods and 10 policies", 35)
	a.stop()

	a.grow(1000, 10000, 500)
	a.host.Sh("nft flush ruleset; ip link del gw.tunnel; ip route flush proto 103; ip -6 route flush proto 103")
	took := a.start().Seconds()
	other("The agent, with 1,000 nodes: from its start on a bare node until ready", "%.1f s", took).under(10, took, "s")
	change, large := a.measure("1,000 nodes, 10,000 pods and 500 policies", 150)
	change.atMost(1.5, large/small, "100 pods")
	a.stop()
}

func (a *measuredAgent) start() time.Duration {
	return a.timed(func() {
		a.process = a.host.Start(exec.Command(rig.Path(a.t, "bin", "gangway-agent"), "--node", "n0", "--kubeconfig", a.api.Kubeconfig,
			"--cni-bin-dir", "/var/lib/bin", "--cni-conf-dir", "/var/lib/net.d"))
	}, func() bool { return a.get("/readyz") == "ok\n" })
}

func (a *measuredAgent) stop() {
	a.process.Signal(syscall.SIGTERM)
	if out := a.process.Wait(); out.ExitCode != 0 || strings.Contains(out.Stderr, "level=WARN") {
		a.t.Errorf("the agent: %v", out)
	}
}

// timed runs act, and returns how long it was until done.
func (a *measuredAgent) timed(act func(), done func() bool) time.Duration {
	a.t.Helper()
	began := time.Now()
	for act(); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > agentPatience {
			a.t.Fatalf("waited %v in vain; the agent: %v", agentPatience, a.process.Kill())
		}
	}
	return time.Since(began)
}

func (a *measuredAgent) get(path string) string {
	return a.host.Try("curl", "-s", "--noproxy", "*", "http://127.0.0.1:9642"+path).Stdout
}

func (a *measuredAgent) metric(name string) float64 {
	return numberAfter("\ngangway_agent_"+name, a.get("/metrics"))
}

func numberAfter(label, text string) float64 {
	match := regexp.MustCompile(regexp.QuoteMeta(label) + `\s*([0-9.]+)`).FindStringSubmatch(text)
	if match == nil {
		return -1
	}
	number, _ := strconv.ParseFloat(match[1], 64)
	return number
}

// proc sums a number over the files of the agent's /proc folder that match pattern.
func (a *measuredAgent) proc(pattern, label string) (sum float64) {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/%s", a.process.Cmd.Process.Pid, pattern))
	if err != nil || len(paths) == 0 {
		a.t.Fatalf("the agent has no %s (%v)", pattern, err)
	}
	for _, path := range paths {
		text, _ := os.ReadFile(path) // a thread may have ended
		sum += max(numberAfter(label, string(text)), 0)
	}
	return sum
}

// measure returns the row, and the milliseconds, of the processor time that one pod's change costs.
func (a *measuredAgent) measure(size string, goalMB float64) (*row, float64) {
	// Pod 50, on another node, goes in and out of a group that pod 0's policy admits.
	const changes, runs = 200, `task_runs_total{task="policy"}`
	before, cpu := a.metric(runs), a.proc("task/*/schedstat", "")
	for i := range changes {
		a.send(http.MethodPatch, podPath(50), fmt.Sprintf(`{"metadata": {"labels": {"app": "a%d"}}}`, 2-i%2))
		time.Sleep(30 * time.Millisecond) // so that each is a run of its own
	}
	cpu = a.proc("task/*/schedstat", "") - cpu
	perChange := cpu / 1e6 / (a.metric(runs) - before)
	change := other("The agent, with "+size+": processor time for one pod's change", "%.1f ms", perChange)

	const policies = "/apis/networking.k8s.io/v1/namespaces/ns0/networkpolicies"
	reaches := func() bool {
		_, err := a.local[1].Ask(rig.TCP(a.local[0].IPv4, 80), 20*time.Millisecond)
		return err == nil
	}
	var opened samples
	for range 10 {
		a.timed(func() {}, func() bool { return !reaches() })
		opened = append(opened, ms(a.timed(func() {
			a.send(http.MethodPost, policies, `{"metadata": {"name": "open"}, "spec": {"ingress": [{"from": [{"namespaceSelector": {"matchLabels": {"team": "t1"}}}]}]}}`)
		}, reaches)))
		a.send(http.MethodDelete, policies+"/open", "")
	}
	other("The same: a new policy until its first connection, median and slowest of 10", "%.0f ms, %.0f ms", opened.median(), opened.quantile(1)).
		under(1, opened.quantile(1)/1000, "s")

	harm := func(script string, mended func() bool) float64 {
		a.host.Sh("%s", script)
		return ms(a.timed(func() {}, mended))
	}
	routes := harm("ip route flush proto 103; ip -6 route flush proto 103", a.hasRoutes)
	bounce := harm(`ip link set eth0 down; ip link set eth0 up; ip addr add 2001:db8:18::1/64 dev eth0 nodad; ip route add default via 192.0.2.1`, a.hasRoutes)
	flush := harm("nft flush ruleset", a.hasTables)
	other("The same: mending deleted routes, a bounced uplink, a flushed ruleset", "%.0f ms, %.0f ms, %.0f ms", routes, bounce, flush).
		under(2, max(routes, bounce, flush)/1000, "s")
	highest := a.proc("status", "VmHWM:") * 1024 / 1e6
	other("The same: resident memory, at the end and at its highest", "%.1f MB, %.1f MB", a.proc("status", "VmRSS:")*1024/1e6, highest).under(goalMB, highest, "MB")
	return change, perChange
}

func (a *measuredAgent) hasRoutes() bool {
	var routes []netlink.Route
	a.host.MustDo(func() (err error) {
		routes, err = netlinksafe.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Protocol: 103}, netlink.RT_FILTER_PROTOCOL)
		return err
	})
	return len(routes) == 2*(a.nodes-1)
}

// hasTables looks for the plugin's table and the agent's, each of which is written in one transaction.
func (a *measuredAgent) hasTables() bool {
	return a.host.Do(func() error {
		var errs []error
		for _, name := range []string{"gangway", "gangway_nodes", "gangway_kube"} {
			_, err := new(nftables.Conn).ListTableOfFamily(name, nftables.TableFamilyINet)
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	}) == nil
}
