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

// Dump returns the words of each line that iptables -S prints for a whole
// table, and the command that printed them. The table must be loaded.
func Dump(ipv6, legacy bool, table string) (lines [][]string, name string, err error) {
	name, program := Flavour(ipv6, legacy), Program(ipv6, legacy)
	if program == "" {
		return nil, name, fmt.Errorf("%s is not installed", name)
	}
	if findProgram(name) == "" {
		name = command(ipv6)
	}
	// go-iptables lists one chain a call, and a Kubernetes node has thousands.
	out, err := exec.Command(program, "--wait", strconv.Itoa(lockSeconds), "-t", table, "-S").Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = errors.New(strings.Join(strings.Fields(string(exit.Stderr)), " "))
	}
	if err != nil {
		return nil, name, fmt.Errorf("list table %s with %s: %w", table, name, err)
	}
	for line := range strings.Lines(string(out)) {
		lines = append(lines, SplitWords(strings.TrimSuffix(line, "\n")))
	}
	return lines, name, nil
}
