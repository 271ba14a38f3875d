package cli

import (
	"errors"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/overlay"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func newUninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove the files, rules, bridges and state that gangway made",
		Long: `Remove gangway's rules, bridges and state, and the files that install put in
place, and put back the files that those replaced. A file that has changed since
it was installed is left. While containers are attached, nothing is removed.`,
		Example: `  gangway uninstall
  gangway uninstall --dir /usr/lib/cni`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dirs := cmd.Flags().StringArray("dir", nil, "remove files from this `folder` only; may be repeated (default: wherever they were installed)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return withLedger(cmd, func(ledger *install.Ledger) error {
			paths, err := ledger.Files(*dirs...)
			if err != nil {
				return err
			}
			host, err := attach.Open()
			if err != nil && neverRan() {
				return ledger.Uninstall(paths) // as in an image's build, with no right to the network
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
			return ledger.Uninstall(paths)
		})
	}
	return cmd
}

// neverRan reports whether the host has none of the state that any ADD leaves.
func neverRan() bool {
	_, records := os.Lstat(store.RecordDir)
	_, locks := os.Lstat(store.RunDir)
	return errors.Is(records, fs.ErrNotExist) && errors.Is(locks, fs.ErrNotExist)
}
