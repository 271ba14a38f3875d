package nomad

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	cniversion "github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// leastNomad is the first release whose jobs cannot choose the names that the plugin is told.
const leastNomad = "1.9.4"

// requireNomad refuses an older release than leastNomad. One that is not known passes.
func requireNomad(release string) error {
	number := strings.FieldsFunc(strings.TrimPrefix(release, "v"), func(r rune) bool { return r == '-' || r == '+' })
	if len(number) == 0 {
		return nil
	}
	if recent, err := cniversion.GreaterThanOrEqualTo(number[0], leastNomad); err == nil && !recent {
		return fmt.Errorf("this client runs Nomad %s, and a cluster needs %s or later, which names each job to the plugin; upgrade Nomad", release, leastNomad)
	}
	return nil
}

// nomadRelease asks the agent at NOMAD_ADDR, which a token with only the job's rights may not.
func (s servers) nomadRelease(ctx context.Context) string {
	var self struct {
		Config struct{ Version struct{ Version string } }
	}
	_ = s.get(ctx, "/v1/agent/self", &self)
	return self.Config.Version.Version
}

// checkPlugin fails unless Nomad would call the plugin of this release. An earlier one
// knows nothing of the cluster's policies, and would start jobs open.
func (a *agent) checkPlugin(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	plugin := filepath.Join(a.BinDir, "gangway")
	out, err := exec.CommandContext(ctx, plugin, "version").Output()
	if err != nil {
		return fmt.Errorf("run the plugin: %w; run `gangway install`, or give the agent Nomad's cni_path as --cni-bin-dir", err)
	}
	if found := strings.TrimSpace(string(out)); found != "gangway v"+version.Version {
		return fmt.Errorf("%s is %s, and the agent is v%s; install the same release of both", plugin, found, version.Version)
	}
	if a.Bridge {
		a.loop.Warn("bridge", warnOfOtherBridge(ctx, filepath.Join(a.BinDir, "bridge")))
	}
	return nil
}

// warnOfOtherBridge runs a plugin as Nomad does, to see its version. It is only a
// warning, since the jobs on the cluster's own network still need the agent.
func warnOfOtherBridge(ctx context.Context, plugin string) *daemon.Warning {
	out, _ := exec.CommandContext(ctx, plugin).CombinedOutput() // one that is missing prints nothing
	if strings.Contains(string(out), "+gangway."+version.Version+"\n") {
		return nil
	}
	return &daemon.Warning{
		Message: fmt.Sprintf("bridge is true, and %s is not gangway v%s", plugin, version.Version),
		Effect:  `mode = "bridge" jobs on this client do not join the cluster, and its policy does not cover them`,
		Remedy:  "run `gangway install --drop-in`",
	}
}

// ErrReplaced ends an agent whose program has been upgraded, so that Nomad or systemd starts the new one.
var ErrReplaced = errors.New("the agent's program was replaced, so it ends to be started again")

func replaced(program string) bool {
	running, _ := os.Stat("/proc/self/exe")
	installed, err := os.Stat(program)
	return err == nil && !os.SameFile(running, installed)
}

// announce has Nomad read its conflists again, which it does for a new one only on SIGHUP.
func (a *agent) announce() error {
	if !a.unannounced {
		return nil
	}
	if a.Socket == "" {
		slog.Info("the network is new; send the Nomad client SIGHUP, so that it places jobs on it")
	} else if err := signalListener(a.Socket); err != nil {
		return fmt.Errorf("tell Nomad of the new network: %w; send the client SIGHUP", err)
	}
	a.unannounced = false
	return nil
}

// signalListener sends SIGHUP to the process that listens on a socket.
func signalListener(socket string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: socket}); err != nil {
		return err
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	if peer.Pid <= 0 { // to kill(2), that is a whole group
		return errors.New("it runs in another PID namespace")
	}
	return unix.Kill(int(peer.Pid), unix.SIGHUP)
}
