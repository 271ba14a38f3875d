// Command man writes the man pages of gangway's commands and of the agent. It is
// a program of its own, so that the plugin links none of the generator.
//
//	man AGENT FOLDER
package main

import (
	"errors"
	"log"
	"os"
	"os/exec"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/gangway-cni/gangway/pkg/cli"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: man AGENT FOLDER")
	}
	help, err := exec.Command(os.Args[1], "--help").Output()
	if err != nil {
		log.Fatal(err)
	}
	agent := &cobra.Command{
		Use:   "gangway-agent",
		Short: "Join a node to a cluster's network, and enforce the cluster's policy",
		Long:  "```\n" + string(help) + "```",
	}
	if err := errors.Join(write(cli.Commands(), os.Args[2]), write(agent, os.Args[2])); err != nil {
		log.Fatal(err)
	}
}

func write(root *cobra.Command, dir string) error {
	root.DisableAutoGenTag = true
	return doc.GenManTree(root, &doc.GenManHeader{Source: "gangway " + os.Getenv("VERSION"), Manual: "gangway"}, dir)
}
