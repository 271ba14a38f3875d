package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/hashicorp/nomad/api"
	"github.com/spf13/pflag"

	"github.com/gangway-cni/gangway/pkg/internal/node/nomad"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

const nomadUsage = `gangway-agent nomad joins a Nomad client to its cluster's network, and has the cluster's policy enforced.
It is meant to run from conflist-examples/gangway.nomad.hcl. Outside a job, set NOMAD_ADDR and NOMAD_TOKEN.

Usage:
  gangway-agent nomad [flags]
  gangway-agent nomad free CLIENT|SUBNET    frees the subnet of a client that has gone for good

Flags:
`

// nomadMain runs "gangway-agent nomad", and returns the exit status.
func nomadMain(args []string) int {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	options, flags, err := parseNomad(args)
	status := 1
	switch {
	case errors.Is(err, pflag.ErrHelp):
		fmt.Print(nomadUsage, flags.FlagUsages())
		return 0
	case err != nil:
		status = 2
	case flags.NArg() > 0:
		err = freeSubnet(ctx, flags.Arg(1))
	default:
		err = runNomad(ctx, options)
	}
	if err == nil {
		return 0
	}
	fmt.Fprintf(os.Stderr, "gangway-agent: %v\n", err)
	return status
}

func parseNomad(args []string) (o nomad.Options, flags *pflag.FlagSet, err error) {
	flags = pflag.NewFlagSet("gangway-agent nomad", pflag.ContinueOnError)
	flags.Usage = func() {}
	cidrs := flags.StringSlice("cidrs", []string{"10.46.0.0/16"}, "`ranges` of which each client gets a /24 or a /64, one of each family at most")
	flags.BoolVar(&o.Bridge, "bridge", false, `have mode = "bridge" jobs join the cluster; it needs "gangway install --drop-in"`)
	flags.BoolVar(&o.DNS, "dns", true, "serve the names of Nomad's services to the cluster's jobs")
	flags.StringVar(&o.Name, "node", "", "`name` of this client (default: the host's name)")
	address := flags.String("address", "", "`address` at which the other clients reach this one, while it has it (default: that of the default route)")
	flags.StringVar(&o.NomadVersion, "nomad-version", "", "`release` of this client's Nomad (default: what NOMAD_ADDR says)")
	finishMesh := o.Mesh.AddFlags(flags)
	flags.StringVar(&o.BinDir, "cni-bin-dir", "/opt/cni/bin", "the `folder` that is Nomad's cni_path")
	flags.StringVar(&o.ConfDir, "cni-conf-dir", "/opt/cni/config", "the `folder` that is Nomad's cni_config_dir")
	flags.StringVar(&o.Listen, "listen", ":9642", "`address` of /readyz and /metrics; empty for none")
	if err := flags.Parse(args); err != nil {
		return o, flags, fmt.Errorf("%w; see gangway-agent nomad --help", err)
	}
	if o.Ranges, err = nomad.ParseRanges(*cidrs); err != nil {
		return o, flags, err
	}
	o.Address, err = netip.ParseAddr(*address)
	switch frees := flags.Arg(0) == "free"; {
	case err != nil && *address != "":
		return o, flags, fmt.Errorf("--address %q is no address; write one such as 192.0.2.11", *address)
	case frees && flags.NArg() != 2:
		return o, flags, errors.New("free takes one client's name or subnet")
	case !frees && flags.NArg() > 0:
		return o, flags, fmt.Errorf("%q is no flag; write values as in --bridge=true", flags.Arg(0))
	case !filepath.IsAbs(o.BinDir) || !filepath.IsAbs(o.ConfDir):
		return o, flags, errors.New("--cni-bin-dir and --cni-conf-dir must start with /")
	}
	return o, flags, finishMesh()
}

func freeSubnet(ctx context.Context, what string) error {
	freed, err := nomad.Free(ctx, api.DefaultConfig(), what)
	if err == nil {
		fmt.Println("freed", freed)
	}
	return err
}

func runNomad(ctx context.Context, o nomad.Options) (err error) {
	setUpProcess(20)         // a full diff holds every allocation's rules for a moment
	host, _ := os.Hostname() // Linux always has one
	o.Name, o.API = cmp.Or(o.Name, host), api.DefaultConfig()
	// A task inherits the environment of its client, which may name another way to the API.
	if secrets := os.Getenv("NOMAD_SECRETS_DIR"); secrets != "" {
		o.Socket = filepath.Join(secrets, "api.sock")
		o.API.Address, o.API.TLSConfig = "unix://"+o.Socket, &api.TLSConfig{}
	}
	if o.Program, err = os.Executable(); err != nil {
		return err
	}
	slog.Info("gangway-agent", "version", version.Version, "client", o.Name)
	return nomad.Run(ctx, o)
}
