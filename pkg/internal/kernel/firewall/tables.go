package firewall

import (
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
)

// Flavour returns the name of the program for one flavour of iptables.
func Flavour(ipv6, legacy bool) string { return (&Filter{IPv6: ipv6, Legacy: legacy}).String() }

// Dump returns what iptables -S prints for a whole table, and the command that
// printed it. A legacy table must be loaded.
func Dump(ipv6, legacy bool, table string) (listing, name string, err error) {
	name, program := Flavour(ipv6, legacy), Program(ipv6, legacy)
	if program == "" {
		return "", name, fmt.Errorf("table %s cannot be listed, as %s is not installed", table, name)
	}
	if findProgram(name) == "" {
		name = command(ipv6)
	}
	// go-iptables lists one chain a call, and a Kubernetes node has thousands.
	out, err := exec.Command(program, "--wait", strconv.Itoa(lockSeconds), "-t", table, "-S").Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, strings.Join(strings.Fields(string(exit.Stderr)), " "))
	}
	if err != nil {
		return "", name, fmt.Errorf("list table %s with %s: %w", table, name, err)
	}
	return string(out), name, nil
}

// Restore applies lines of iptables-restore's format to a table in one
// transaction, and leaves the rest of it alone. go-iptables would start a
// process for each.
func Restore(ipv6, legacy bool, table string, lines []string) error {
	name := Flavour(ipv6, legacy) + "-restore"
	program := findProgram(name)
	if program == "" { // a host with one flavour may have only the plain name
		program = Program(ipv6, legacy) + "-restore"
	}
	restore := exec.Command(program, "--noflush", "--wait", strconv.Itoa(lockSeconds))
	restore.Stdin = strings.NewReader(fmt.Sprintf("*%s\n%s\nCOMMIT\n", table, strings.Join(lines, "\n")))
	if out, err := restore.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, strings.Join(strings.Fields(string(out)), " "))
	}
	return nil
}
