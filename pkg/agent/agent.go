// Package agent is the command line of gangway-agent.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/gangway-cni/gangway/pkg/internal/node/kube"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

const usage = `gangway-agent gives a Kubernetes node its pod network and enforces NetworkPolicy.
It is meant to run from conflist-examples/kubernetes-daemonset.yaml. Paths are the node's.

Usage:
  gangway-agent [flags]
  gangway-agent nomad [flags]    joins a Nomad client to its cluster; see gangway-agent nomad --help

Flags:
`

type settings struct {
	kube.Options
	kubeconfig, apiServer string
	help, version         bool
}

// Main runs the agent, and returns the exit status. Under the name gangway, as
// in the image, it runs that command on the node instead.
func Main(name string, args []string) int {
	var err error
	if name == "gangway" {
		err = runGangway(args)
	} else if len(args) > 0 && args[0] == "nomad" {
		return nomadMain(args[1:])
	} else {
		s, flags, misuse := parse(args)
		switch {
		case misuse != nil:
			fmt.Fprintf(os.Stderr, "gangway-agent: %v\n", misuse)
			return 2
		case s.help:
			fmt.Print(usage, flags.FlagUsages())
		case s.version:
			fmt.Println("gangway-agent", version.Version)
		default:
			err = run(s)
		}
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "gangway-agent: %v\n", err)
		return 1
	}
	return 0
}

func parse(args []string) (s settings, flags *pflag.FlagSet, err error) {
	flags = pflag.NewFlagSet("gangway-agent", pflag.ContinueOnError)
	flags.StringVar(&s.Node, "node", os.Getenv("NODE_NAME"), "`name` of this node's Node object (default $NODE_NAME)")
	finishMesh := s.Mesh.AddFlags(flags)
	nodeAddress := flags.String("node-address", "internal", "`type` of address at which nodes reach each other: internal or external")
	flags.BoolVar(&s.NetworkPolicy, "network-policy", true, "enforce NetworkPolicy; write --network-policy=false to leave it to another controller")
	flags.StringVar(&s.BinDir, "cni-bin-dir", "/opt/cni/bin", "the runtime's `folder` of CNI plugins")
	flags.StringVar(&s.ConfDir, "cni-conf-dir", "/etc/cni/net.d", "the runtime's `folder` of conflists")
	flags.StringVar(&s.Listen, "listen", ":9642", "`address` of /readyz and /metrics; empty for none")
	flags.StringVar(&s.apiServer, "api-server", "", "`URL` of the API server (default: the Service kubernetes, or the kubeconfig's)")
	flags.StringVar(&s.kubeconfig, "kubeconfig", "", "`file` of credentials, in place of the pod's service account")
	flags.BoolVarP(&s.help, "help", "h", false, "print this text")
	flags.BoolVarP(&s.version, "version", "v", false, "print the agent's version")
	if err := flags.Parse(args); err != nil {
		return s, flags, fmt.Errorf("%w; see gangway-agent --help", err)
	}
	s.PreferExternal = *nodeAddress == "external"
	if err := finishMesh(); err != nil {
		return s, flags, err
	}
	switch {
	case s.help || s.version:
	case flags.NArg() > 0:
		err = fmt.Errorf("%q is no flag; write values as in --network-policy=false", flags.Arg(0))
	case !slices.Contains([]string{"internal", "external"}, *nodeAddress):
		err = fmt.Errorf("--node-address %q is unknown; write internal or external", *nodeAddress)
	case s.Node == "":
		err = errors.New("the node has no name; give --node, or set NODE_NAME")
	case !filepath.IsAbs(s.BinDir) || !filepath.IsAbs(s.ConfDir) || !filepath.IsAbs(cmp.Or(s.kubeconfig, "/")):
		err = errors.New("--cni-bin-dir, --cni-conf-dir and --kubeconfig are paths on the node; write them from /")
	}
	return s, flags, err
}

// pluginPath returns the plugin that came with the agent.
func pluginPath() (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), "gangway"), err
}

func runGangway(args []string) error {
	plugin, err := pluginPath()
	if err == nil {
		err = kube.EnterNode(&plugin)
	}
	if err != nil {
		return err
	}
	return syscall.Exec(plugin, append([]string{"gangway"}, args...), os.Environ())
}

// setUpProcess sets the log and the collector up for a life as a daemon.
func setUpProcess(gcPercent int) {
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent) // every node pays for the agent's memory, and it is mostly idle
	}
}

func run(s settings) (err error) {
	setUpProcess(50)
	klog.SetSlogLogger(slog.Default())
	if s.Plugin, err = pluginPath(); err != nil {
		return err
	}
	if s.kubeconfig != "" {
		err = enterWithKubeconfig(&s)
	} else {
		err = enterWithServiceAccount(&s)
	}
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	slog.Info("gangway-agent", "version", version.Version, "node", s.Node)
	return kube.Run(ctx, s.Options)
}

func enterWithKubeconfig(s *settings) (err error) {
	if err := kube.EnterNode(&s.Plugin); err != nil {
		return err
	}
	if s.API, err = clientcmd.BuildConfigFromFlags(s.apiServer, s.kubeconfig); err != nil {
		return fmt.Errorf("--kubeconfig: %w", err)
	}
	return nil
}

// enterWithServiceAccount keeps the way to the token's folder, as kubelet renews the token.
func enterWithServiceAccount(s *settings) error {
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	if host == "" && s.apiServer == "" {
		return errors.New("KUBERNETES_SERVICE_HOST is not set, so this is no pod; give --kubeconfig")
	}
	account := "/var/run/secrets/kubernetes.io/serviceaccount"
	if err := kube.EnterNode(&s.Plugin, &account); err != nil {
		return err
	}
	s.API = &rest.Config{
		Host:            cmp.Or(s.apiServer, "https://"+net.JoinHostPort(host, port)),
		BearerTokenFile: account + "/token",
		TLSClientConfig: rest.TLSClientConfig{CAFile: account + "/ca.crt"},
	}
	return nil
}
