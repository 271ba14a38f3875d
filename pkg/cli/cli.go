// Package cli is gangway's command line for operators.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// The exit statuses of every command.
const (
	exitFine   = 0
	exitFaults = 1
	exitMisuse = 2
)

// errFaults ends a command with exit status 1 and no further message: the
// command has printed what it found.
var errFaults = errors.New("faults found")

// misuseError ends a command with exit status 2.
type misuseError struct{ error }

// misusef reports arguments or flags that make no sense.
func misusef(format string, args ...any) error {
	return misuseError{fmt.Errorf(format, args...)}
}

// Main runs the command that args name, given without the program's name. It
// returns the exit status: 0 if all is well, 1 for a failure or faults found,
// and 2 for misuse.
func Main(args []string) int {
	return run(args, os.Stdout, os.Stderr)
}

func run(args []string, stdout, stderr io.Writer) int {
	root := newRoot()
	// Given nil, cobra would read os.Args.
	root.SetArgs(append([]string{}, args...))
	root.SetOut(stdout)
	root.SetErr(stderr)
	addBuiltins(root)

	var started bool
	onStart(root, func() { started = true })
	cmd, err := root.ExecuteC()
	if err == nil {
		return exitFine
	}
	if errors.Is(err, errFaults) {
		return exitFaults
	}
	p := newPrinter(stderr)
	p.printf("gangway: %s\n", escapeLines(err.Error()))
	if _, misuse := errors.AsType[misuseError](err); misuse || !started {
		p.printf("Run '%s --help' for usage.\n", cmd.CommandPath())
		return exitMisuse
	}
	return exitFaults
}

// onStart calls f when the body of cmd, or of a command below it, begins.
// Cobra's own errors have no type, but all of them come before that.
func onStart(cmd *cobra.Command, f func()) {
	if body := cmd.RunE; body != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
			defer cnierr.Recover(&err)
			f()
			return body(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		onStart(sub, f)
	}
}
