package cli

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove the files, rules, bridges and state that gangway made",
		Long: `Remove gangway's watcher, rules, bridges and state, and the files that install put
in place, and put back the files that those replaced. A file that has changed since
it was installed is left. While containers are attached, nothing is removed.`,
		Example: `  gangway uninstall
  gangway uninstall --dir /usr/lib/cni`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dirs := cmd.Flags().StringArray("dir", nil, "remove files from this `folder` only; may be repeated (default: wherever they were installed)")
	keepConflists := cmd.Flags().Bool("keep-conflists", false, "leave the conflists that install put in place")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Left running, the watcher would write its state again.
		restart := install.WatcherActive()
		if restart {
			if err := install.StopWatcher(); err != nil {
				return adviseRoot(err)
			}
		}
		err := withLedger(cmd, func(ledger *install.Ledger) error {
			paths, err := ledger.Files(*dirs...)
			if err != nil {
				return err
			}
			if *keepConflists {
				paths = slices.DeleteFunc(paths, validate.Loaded)
			}
			if err := purgeHost(ledger); err != nil {
				return err
			}
			err = ledger.Uninstall(paths)
			if len(*dirs) == 0 || ledger.WatcherLeftWithout(*dirs) {
				restart, err = false, errors.Join(err, ledger.RemoveWatcher())
			}
			return err
		})
		if restart {
			err = errors.Join(err, install.RestartWatcher())
		}
		return err
	}
	return cmd
}

// purgeHost removes gangway's rules, bridges and state, unless containers are attached.
func purgeHost(ledger *install.Ledger) error {
	host, err := attach.Open()
	if err != nil && neverRan() {
		return nil // as in an image's build, with no right to the network
	} else if err != nil {
		return err
	}
	defer host.Close()
	hadAgent := overlay.Present(host.Ruleset())
	if err := host.Purge(); err != nil {
		return err
	}
	if hadAgent {
		if err := overlay.Remove(host.Ruleset()); err != nil {
			return err
		}
	}
	ledger.Changes = append(ledger.Changes, "removed gangway's rules, bridges and state")
	return nil
}

// neverRan reports whether the host has none of the state that any ADD leaves.
func neverRan() bool {
	_, records := os.Lstat(store.RecordDir)
	_, locks := os.Lstat(store.RunDir)
	return errors.Is(records, fs.ErrNotExist) && errors.Is(locks, fs.ErrNotExist)
}
