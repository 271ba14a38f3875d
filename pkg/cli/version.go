package cli

import (
	"runtime"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/version"
)

func versionLine() string { return "gangway v" + version.Version }

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print gangway's version",
		Example: `  gangway version
  gangway version --json`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		p := newPrinter(cmd.OutOrStdout())
		if *asJSON {
			return p.json(struct {
				Version   string `json:"version"`
				GoVersion string `json:"goVersion"`
				Platform  string `json:"platform"`
			}{version.Version, runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH})
		}
		p.printf("%s\n", versionLine())
		return p.err
	}
	return cmd
}
