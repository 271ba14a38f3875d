package cli

import (
	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// newRoot builds the commands afresh on each call, so that the plugin's start
// pays for none of them. Custom cobra templates are avoided: they turn off the
// linker's removal of unused methods.
func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "gangway",
		Short: "Egress and published ports for containers, from one CNI plugin",
		Long: `gangway gives Nomad and Kubernetes workloads egress and published ports.
Runtimes call it as a CNI plugin; the commands below are for operators.

Exit status: 0 if all is well, 1 for a failure or faults found, 2 for misuse.`,
		Example: `  gangway install --conflist nomad.conflist --conf-dir /opt/cni/config
  source <(gangway completion bash)`,
		Version:       "v" + version.Version,
		SilenceErrors: true,
		SilenceUsage:  true,
		// Nomad runs each plugin with no arguments, and takes the first thing
		// that looks like a version from its output.
		RunE: func(cmd *cobra.Command, _ []string) error {
			p := newPrinter(cmd.OutOrStdout())
			p.printf("%s\n%s.\n\n%s", versionLine(), cmd.Short, cmd.UsageString())
			return p.err
		},
	}
	for _, newCommand := range []func() *cobra.Command{
		newLsCommand,
		newNetworksCommand,
		newDoctorCommand,
		newRepairCommand,
		newGCCommand,
		newDetachCommand,
		newValidateCommand,
		newMigrateCommand,
		newInstallCommand,
		newUninstallCommand,
		newVersionCommand,
	} {
		root.AddCommand(newCommand())
	}
	return root
}
