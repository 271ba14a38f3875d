package cli

import "github.com/spf13/cobra"

// newRoot builds the commands afresh on each call, so that the plugin's start
// pays for none of them. Custom cobra templates are avoided: they turn off the
// linker's removal of unused methods.
func newRoot() *cobra.Command {
	var onlyVersion bool
	root := &cobra.Command{
		Use:   "gangway",
		Short: "Egress and published ports for containers, from one CNI plugin",
		Long: `gangway gives Nomad and Kubernetes workloads egress and published ports.
Runtimes call it as a CNI plugin; the commands below are for operators.

Exit status: 0 if all is well, 1 for a failure or faults found, 2 for misuse.`,
		Example: `  gangway install --conflist nomad.conflist --conf-dir /opt/cni/config
  source <(gangway completion bash)`,
		PersistentPreRunE: refuseEmpty,
		SilenceErrors:     true,
		SilenceUsage:      true,
		// Nomad runs each plugin with no arguments, and takes the first thing
		// that looks like a version from its output.
		RunE: func(cmd *cobra.Command, _ []string) error {
			p := newPrinter(cmd.OutOrStdout())
			if p.printf("%s\n", versionLine()); !onlyVersion {
				p.printf("%s.\n\n%s", cmd.Short, cmd.UsageString())
			}
			return p.err
		},
	}
	root.Flags().BoolVarP(&onlyVersion, "version", "v", false, "print gangway's version")
	for _, newCommand := range []func() *cobra.Command{
		newStatusCommand,
		newLsCommand,
		newNetworksCommand,
		newDoctorCommand,
		newDropsCommand,
		newMetricsCommand,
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

// addBuiltins adds cobra's help and completion, which left alone take a name
// that they do not know for success. completion keeps the output that root has now.
func addBuiltins(root *cobra.Command) {
	root.InitDefaultHelpCmd()
	root.InitDefaultCompletionCmd()
	for _, cmd := range root.Commands() {
		switch cmd.Name() {
		case "help":
			cmd.Args = func(_ *cobra.Command, topic []string) error {
				_, _, err := root.Find(topic)
				return err
			}
		case "completion":
			cmd.Example = "  source <(gangway completion bash)"
			cmd.RunE = func(*cobra.Command, []string) error { return misusef("name a shell: bash, zsh, fish or powershell") }
		}
	}
}
