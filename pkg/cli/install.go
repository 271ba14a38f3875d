package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/ops/doctor"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

type installOptions struct {
	dir       string
	conflist  string
	confDirs  []string
	dropIn    bool
	noWatcher bool
}

func newInstallCommand() *cobra.Command {
	var o installOptions
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Copy gangway into the folder of CNI plugins, and start the watcher",
		Long: `Copy gangway into the folder of CNI plugins, and also as loopback where there is
none. It is safe while runtimes are calling the plugin, so it upgrades too: every
copy of gangway in the folder is refreshed. Without --dir it goes to
/opt/cni/bin, and also to /usr/lib/cni, /usr/libexec/cni and the folders of
earlier installs, where those exist.

Under systemd it enables and starts the watcher, ` + install.WatcherUnit + `, which
restores the rules after a firewall flush. A later install restarts the watcher,
but leaves one that is disabled or declined as it is.

With --drop-in, gangway also takes the names bridge, host-local, firewall, portmap
and loopback, unless one of the host's conflists needs something that it lacks.
The files it replaces are kept in ` + install.LedgerDir + `, and uninstall puts them back.`,
		Example: `  gangway install
  gangway install --conflist nomad.conflist --conf-dir /opt/cni/config
  gangway install --drop-in
  gangway install --dir /srv/cni --no-watcher`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.dir, "dir", "", "`folder` of CNI plugins (default: /opt/cni/bin and the distribution's)")
	flags.StringVar(&o.conflist, "conflist", "", "check this `file` and copy it to --conf-dir")
	flags.StringArrayVar(&o.confDirs, "conf-dir", nil, "`folder` of the runtime's conflists; may be repeated (default: Nomad's and Kubernetes' usual ones)")
	flags.BoolVar(&o.dropIn, "drop-in", false, "also install under the reference plugins' names")
	flags.BoolVar(&o.noWatcher, "no-watcher", false, "do not set the watcher up, now or at a later install")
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
	var dirs []string
	var enabled bool
	err = withLedger(cmd, func(ledger *install.Ledger) (err error) {
		if dirs, err = ledger.Dirs(o.dir); err != nil {
			return err
		}
		if err := o.copyFiles(ledger, dirs, added); err != nil {
			return err
		}
		if o.noWatcher {
			return ledger.DeclineWatcher()
		}
		enabled, err = ledger.Watcher(dirs[0])
		return watcherFailed(err)
	})
	if err != nil {
		return err
	}
	if err := noteLeases(conflists.LeaseDirs()); err != nil {
		cmd.PrintErrf("gangway: installed, but existing leases may outlast the next reboot: %s\n", escapeLines(err.Error()))
	}
	// A watcher that runs is still the program that was installed before.
	if enabled || install.WatcherActive() {
		if err := install.RestartWatcher(); err != nil {
			return watcherFailed(err)
		}
		newPrinter(cmd.OutOrStdout()).printf("started %s\n", install.WatcherUnit)
	}
	printWhatIsLeft(newPrinter(cmd.ErrOrStderr()), dirs)
	return nil
}

func (o installOptions) copyFiles(ledger *install.Ledger, dirs []string, conflist *validate.File) error {
	// The running program, even if its file has been replaced or removed.
	binary, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		if err := ledger.Plugins(binary, dir, o.dropIn); err != nil {
			return err
		}
	}
	if conflist == nil {
		return nil
	}
	for _, dir := range o.confDirs {
		if err := ledger.Conflist(conflist, dir); err != nil {
			return err
		}
	}
	return nil
}

func watcherFailed(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the plugin is installed, but the watcher is not running: %w", err)
}

// printWhatIsLeft prints what doctor would say of this install.
func printWhatIsLeft(p *printer, dirs []string) {
	found := doctor.Installed()
	if doctor.NomadInstalled() {
		found = slices.Concat(found, doctor.RebootCover(dirs...))
	}
	for _, f := range found {
		p.printf("%s: %s\n", paintSeverity(p, f.Severity), escape(f.Message))
		printAdvice(p, "  ", f)
	}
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
	if inEmptyNetwork() {
		return errors.New("this is not the host's network namespace; run `gangway install` there")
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

// inEmptyNetwork reports whether this process was cut off from the host's network, as a
// package's script may be. A namespace with a link up is a host of its own.
func inEmptyNetwork() bool {
	own, _ := os.Readlink("/proc/self/ns/net")
	first, err := os.Readlink("/proc/1/ns/net")
	links, _ := net.Interfaces()
	return err == nil && first != own && !slices.ContainsFunc(links, func(l net.Interface) bool { return l.Flags&(net.FlagUp|net.FlagLoopback) == net.FlagUp })
}
