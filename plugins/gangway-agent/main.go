// Command gangway-agent gives a Kubernetes node its pod network and enforces
// NetworkPolicy. The plugin works without it.
package main

import (
	"os"
	"path/filepath"
	"syscall"

	"github.com/gangway-cni/gangway/pkg/agent"
)

func main() {
	syscall.Umask(0o022) // as in the plugin
	os.Exit(agent.Main(filepath.Base(os.Args[0]), os.Args[1:]))
}
