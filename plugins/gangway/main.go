// Command gangway is a CNI plugin that gives containers egress and published
// ports, and the operator's commands for it.
package main

import (
	"os"
	"path/filepath"
	"syscall"

	"github.com/gangway-cni/gangway/pkg/cli"
	"github.com/gangway-cni/gangway/pkg/plugin"
)

func main() {
	// Other programs read the folders and files that gangway makes, whatever the
	// caller's umask. What is private is made with a mode of its own.
	syscall.Umask(0o022)
	name := filepath.Base(os.Args[0])
	if os.Getenv("CNI_COMMAND") != "" && len(os.Args) == 1 || plugin.StandsIn(name) {
		os.Exit(plugin.Main(name))
	}
	os.Exit(cli.Main(os.Args[1:]))
}
