package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os/signal"
	"sync"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/ops/doctor"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

// repairReport is the output of repair --json.
type repairReport struct {
	Mended  []mendedFault `json:"mended"`
	Applied []string      `json:"applied,omitempty"`
	Error   string        `json:"error"`
}

type mendedFault struct {
	Check   string `json:"check"`
	Network string `json:"network"`
	Message string `json:"message"`
	Action  string `json:"action"`
}

func newRepairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Restore what running containers need on the host",
		Long: `Restore the rules, published ports, bridges, gateway addresses, sysctls, leases and
records that running containers need, and remove rules that have no owner. It prints
what it mended, and changes nothing on a sound host. It also attaches the namespaces
that Docker has made again for Nomad's jobs, after a reboot or a restart of dockerd.

With --watch it stays, sleeps until the kernel reports a change, and mends within a
second. It also sets up the networks of the installed conflists. It ends on SIGTERM or SIGINT.

With --conflist it first sets that file's network up, though no container is attached.
A Kubernetes node then forwards NodePorts before it has had a pod.`,
		Example: `  gangway repair
  gangway repair --json
  gangway repair --watch
  gangway repair --conflist /etc/cni/net.d/10-gangway.conflist`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	stay, asJSON := cmd.Flags().Bool("watch", false, "stay, and repair whenever the host is damaged"), jsonFlag(cmd)
	conflist := cmd.Flags().String("conflist", "", "also set up the network in this `file`")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		p := newPrinter(cmd.OutOrStdout())
		if *conflist != "" {
			if err := setUp(newPrinter(cmd.ErrOrStderr()), *conflist); err != nil {
				printRepair(p, *asJSON, attach.Repaired{}, err)
				return err
			}
		}
		if *stay {
			return keepRepairing(cmd, *asJSON)
		}
		done, err := attach.With(func(h *attach.Host) (attach.Repaired, error) {
			done, err := h.Repair()
			resumed, resumeErr := h.Resume(nil)
			done.Mended = append(done.Mended, resumed.Mended...)
			return done, errors.Join(err, resumeErr)
		})
		printRepair(p, *asJSON, done, err)
		return cmp.Or(err, p.err)
	}
	return cmd
}

func setUp(notes *printer, path string) error {
	file, err := validate.Read(path)
	if err == nil {
		err = file.Err()
	}
	if err != nil {
		return err
	}
	entries := file.Find(config.RoleGangway)
	if len(entries) == 0 {
		return fmt.Errorf("%s has no entry of type gangway; convert it with `gangway migrate`", path)
	}
	request := entries[0].Request
	if request.IPAM.Ranges == nil {
		return fmt.Errorf("%s names no subnet of its own, so only an ADD can set its network up", path)
	}
	needed, err := attach.With(func(h *attach.Host) (bool, error) { return h.SetUp(request) })
	if needed && err == nil {
		notes.printf("set up network %s\n", request.Network.Name)
	}
	return err
}

// keepRepairing outlives a repair that fails: the next one may not.
func keepRepairing(cmd *cobra.Command, asJSON bool) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	out, notes := newPrinter(cmd.OutOrStdout()), newPrinter(cmd.ErrOrStderr())
	var printing sync.Mutex
	report := func(done attach.Repaired, err error) {
		printing.Lock()
		defer printing.Unlock()
		if len(done.Mended) > 0 { // nobody was there to run doctor first
			notes.printf("found: %s\n", escape(drift.Summary(done.Mended)))
		}
		printRepair(out, asJSON, done, err)
		if err != nil {
			notes.printf("gangway: %s\n", escapeLines(err.Error()))
		}
	}
	note := func(line string) {
		printing.Lock()
		defer printing.Unlock()
		notes.printf("%s\n", escape(line))
	}
	return node.Watch(ctx, report, note, func() {
		note("watching for damage")
		_, _ = daemon.SdNotify(true, daemon.SdNotifyReady) // systemd reports a unit that never says so
	})
}

func printRepair(p *printer, asJSON bool, done attach.Repaired, failure error) {
	if asJSON {
		report := repairReport{[]mendedFault{}, done.Applied, errorText(failure)}
		for _, f := range done.Mended {
			check, _ := doctor.CheckOf(f.Piece)
			report.Mended = append(report.Mended, mendedFault{check, f.Network, f.Text, cmp.Or(f.Done, f.Text)})
		}
		p.err = p.json(report)
		return
	}
	for _, action := range drift.Actions(done.Mended) {
		p.printf("%s: %s\n", p.paint(green, "mended"), escape(action))
	}
	for _, text := range done.Applied {
		p.printf("%s: %s\n", p.paint(green, "applied"), escape(text))
	}
	if len(done.Mended)+len(done.Applied) == 0 && failure == nil {
		p.printf("nothing to mend\n")
	}
}
