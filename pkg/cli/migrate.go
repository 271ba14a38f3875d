package cli

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/ops/migrate"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

func newMigrateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "migrate FILE",
		Short: "Fold a conflist's reference plugins into one gangway entry",
		Long: `Print a conflist, or a single .conf, with its loopback, bridge, firewall and portmap
entries folded into one gangway entry. Other plugins keep their order.

Behaviour is kept: where the reference's default is not gangway's, the old value is
written out. Better values, dropped keys and whatever will differ go to stderr.`,
		Example: `  gangway migrate /opt/cni/config/mynet.conflist
  gangway migrate -w /etc/cni/net.d/10-bridge.conf`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeConflists,
	}
	write := cmd.Flags().BoolP("write", "w", false, "rewrite FILE, and keep the old one as FILE.bak")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		file, err := validate.Read(args[0])
		if err != nil {
			return err
		}
		result, err := migrate.Fold(file)
		if err != nil {
			return err
		}
		out, notes := newPrinter(cmd.OutOrStdout()), newPrinter(cmd.ErrOrStderr())
		if !*write {
			out.printf("%s", result.Data)
		} else if !bytes.Equal(result.Data, file.Data) {
			backup, err := migrate.Rewrite(file.Path, result.Data)
			if err != nil {
				return fmt.Errorf("%s is unchanged: %w; run this as a user who may write there, or without -w", file.Path, err)
			}
			out.printf("rewrote %s; the old file is %s\n", escape(file.Path), escape(backup))
		}
		for _, note := range result.Notes {
			notes.printf("%s %s\n", notes.paint(yellow, "note:"), escape(note))
		}
		return cmp.Or(out.err, notes.err)
	}
	return cmd
}
