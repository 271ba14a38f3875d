package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/ops/doctor"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

type installOptions struct {
	dir      string
	conflist string
	confDirs []string
	dropIn   bool
}

func newInstallCommand() *cobra.Command {
	var o installOptions
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Copy gangway into the folder of CNI plugins",
		Long: `Copy gangway into the folder of CNI plugins, and also as loopback where there is
none. It is safe while runtimes are calling the plugin, so it upgrades too: every
copy of gangway in the folder is refreshed.

With --drop-in, gangway also takes the names bridge, host-local, firewall, portmap
and loopback, unless one of the host's conflists needs something that it lacks.
The files it replaces are kept in ` + install.LedgerDir + `, and uninstall puts them back.`,
		Example: `  gangway install
  gangway install --conflist nomad.conflist --conf-dir /opt/cni/config
  gangway install --dir /usr/lib/cni --drop-in`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.dir, "dir", install.UsualPluginDir, "`folder` of CNI plugins")
	flags.StringVar(&o.conflist, "conflist", "", "check this `file` and copy it to --conf-dir")
	flags.StringArrayVar(&o.confDirs, "conf-dir", nil, "`folder` of the runtime's conflists; may be repeated (default: Nomad's and Kubernetes' usual ones)")
	flags.BoolVar(&o.dropIn, "drop-in", false, "also install under the reference plugins' names")
	return cmd
}

func (o installOptions) run(cmd *cobra.Command) error {
	if o.conflist != "" && len(o.confDirs) == 0 {
		return misusef("--conflist needs --conf-dir: /opt/cni/config for Nomad, /etc/cni/net.d for Kubernetes")
	}
	conflists, err := install.ReadConflists(o.confDirs, o.conflist)
	if err != nil {
		return fmt.Errorf("%w\nnothing was installed", err)
	}
	if err := conflists.DropInErr(); o.dropIn && err != nil {
		return fmt.Errorf("%w\nnothing was installed; change what is named above, or install without --drop-in", err)
	}
	added := conflists.Incoming
	if added != nil && !added.Sound() {
		printValidated(newPrinter(cmd.ErrOrStderr()), []*validate.File{added})
	}
	// The running program, even if its file has been replaced or removed.
	binary, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	err = withLedger(cmd, func(ledger *install.Ledger) error {
		if err := ledger.Plugins(binary, o.dir, o.dropIn); err != nil || added == nil {
			return err
		}
		for _, dir := range o.confDirs {
			if err := ledger.Conflist(added, dir); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := noteLeases(conflists.LeaseDirs()); err != nil {
		cmd.PrintErrf("gangway: installed, but existing leases may outlast the next reboot: %s\n", escapeLines(err.Error()))
	}
	if doctor.NomadInstalled() {
		p := newPrinter(cmd.ErrOrStderr())
		for _, f := range doctor.RebootCover(o.dir) {
			p.printf("%s: %s\n", paintSeverity(p, f.Severity), escape(f.Message))
			printAdvice(p, "  ", f)
		}
	}
	return nil
}

// withLedger runs f on the host's ledger and prints what it changed.
func withLedger(cmd *cobra.Command, f func(*install.Ledger) error) error {
	ledger, err := install.Open(install.LedgerDir)
	if err != nil {
		return adviseRoot(err)
	}
	err = errors.Join(f(ledger), ledger.Close())
	p := newPrinter(cmd.OutOrStdout())
	for _, change := range ledger.Changes {
		p.printf("%s\n", escape(change))
	}
	return errors.Join(adviseRoot(err), p.err)
}

func adviseRoot(err error) error {
	if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		return fmt.Errorf("%w; run this as root", err)
	}
	return err
}

// noteLeases has gangway see the leases that other plugins wrote, so that it
// can free them after the next reboot.
func noteLeases(dirs []install.LeaseDir) error {
	if len(dirs) == 0 {
		return nil
	}
	host, err := attach.Open()
	if err != nil {
		return err
	}
	defer host.Close()
	var errs []error
	for _, dir := range dirs {
		errs = append(errs, host.NoteLeases(dir.Network, dir.Path))
	}
	return errors.Join(errs...)
}
