package iptables

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	goiptables "github.com/coreos/go-iptables/iptables"
	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

const (
	// lockSeconds bounds the wait for the xtables lock.
	lockSeconds = 8
	// runLimit ends an iptables-nft that others' commits keep sending back to its start.
	runLimit = 30 * time.Second
)

func (t *Table) requireProgram() error {
	if t.Program() == "" {
		return fmt.Errorf("table %s needs %s, which is not installed", t.Name, t.Flavour)
	}
	return nil
}

// Restore applies lines of iptables-restore's format in one transaction, and
// leaves the rest of t alone. go-iptables would start a process for each.
func (t *Table) Restore(lines []string) error {
	t.forget()
	_, err := t.restore(lines)
	return err
}

func (t *Table) restore(lines []string) (string, error) {
	if err := t.requireProgram(); err != nil {
		return "", err
	}
	name := t.String() + "-restore"
	program := findProgram(name)
	if program == "" { // a host with one flavour may have only the plain name
		program = t.Program() + "-restore"
	}
	out, err := execute(program, fmt.Sprintf("*%s\n%s\nCOMMIT\n", t.Name, strings.Join(lines, "\n")), "--noflush")
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return out, nil
}

// execute runs one of iptables' programs, and returns what it prints.
func execute(program, input string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, append(args, "--wait", strconv.Itoa(lockSeconds))...)
	cmd.Stdin, cmd.WaitDelay = strings.NewReader(input), lockSeconds*time.Second
	out, err := cmd.Output()
	if err != nil && ctx.Err() != nil {
		return "", cnierr.New(types.ErrTryAgainLater, "it did not end within %v, as when other programs keep changing nftables; try again", runLimit)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, oneLine(exit.Stderr))
	}
	return string(out), err
}

// oneLine shortens a program's complaint, which may have a line for each of thousands of rules.
func oneLine(out []byte) string {
	return fmt.Sprintf("%.400s", strings.Join(strings.Fields(string(out)), " "))
}

// run makes one change through go-iptables.
func (t *Table) run(change func(*goiptables.IPTables) error) error {
	if err := t.requireProgram(); err != nil {
		return err
	}
	t.forget()
	if t.tool == nil {
		protocol := goiptables.ProtocolIPv4
		if t.IPv6 {
			protocol = goiptables.ProtocolIPv6
		}
		tool, err := goiptables.New(goiptables.Path(t.Program()), goiptables.IPFamily(protocol), goiptables.Timeout(lockSeconds))
		if err != nil {
			return fmt.Errorf("start %s: %w", t.Program(), err)
		}
		t.tool = tool
	}
	return change(t.tool)
}

// EnsureChain makes a chain unless it exists. Unlike the line ":name", it
// never empties one that another program has just made.
func (t *Table) EnsureChain(name string) error {
	if chain, err := t.Chain(name); err != nil || chain.Exists {
		return err
	}
	err := t.Restore([]string{"-N " + name})
	if err == nil {
		return nil
	}
	if chain, _ := t.Chain(name); chain.Exists {
		return nil
	}
	return err
}

// DeleteChain deletes an empty chain.
func (t *Table) DeleteChain(name string) error {
	return t.run(func(tool *goiptables.IPTables) error { return tool.DeleteChain(t.Name, name) })
}

// InsertJump puts a jump that has no match after so many rules of a chain.
func (t *Table) InsertJump(chain string, after int, jump ruleset.Rule) error {
	return t.run(func(tool *goiptables.IPTables) error { return tool.Insert(t.Name, chain, after+1, jumpWords(jump)...) })
}

// DeleteJump takes such a jump, as Chain returned it, out of a chain if it is still there.
//
// It never goes by number, as others write the chain too. iptables-nft cannot
// search a chain that holds a native rule, so there it goes by handle, which
// leaves nothing in the table that the program could not read.
func (t *Table) DeleteJump(chain string, jump ruleset.Rule) error {
	var err error
	if t.Legacy {
		err = t.run(func(tool *goiptables.IPTables) error { return tool.DeleteIfExists(t.Name, chain, jumpWords(jump)...) })
	} else {
		t.forget()
		err = ruleset.Delete(func(conn *nftables.Conn) error {
			table := &nftables.Table{Family: nftables.TableFamily(t.Family()), Name: t.Name}
			return conn.DelRule(&nftables.Rule{Table: table, Chain: &nftables.Chain{Name: chain}, Handle: jump.Handle})
		})
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete the jump to %s: %w", jump.Target, err)
	}
	return nil
}

func jumpWords(jump ruleset.Rule) []string {
	if jump.Comment == "" {
		return []string{"-j", jump.Target}
	}
	return []string{"-m", "comment", "--comment", jump.Comment, "-j", jump.Target}
}
