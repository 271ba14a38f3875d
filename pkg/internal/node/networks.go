package node

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/ops/install"
	"github.com/gangway-cni/gangway/pkg/internal/ops/validate"
)

const networksTask, withdrawTask = "networks", "withdraw"

// addNetworks adds the task that sets up the installed conflists' networks ahead of
// their first container, so that a service of the host can listen on a gateway's
// address from boot. It reports its own failures: an ADD would meet and explain them too.
func (l *Loop) addNetworks() {
	dirs, reporter := install.ConfDirs(), reporter{report: l.options.Report}
	var pause time.Duration
	l.Add(Task{Name: networksTask, Needs: []string{RepairTask}, Paths: dirs, Background: true, Run: func() error {
		made, err := attach.With(func(h *attach.Host) ([]string, error) { return setUpNetworks(h.Resident(), dirs) })
		reporter.tell(attach.Repaired{Applied: made}, err)
		if err != nil {
			pause = doubled(pause, firstDelay, longestDelay)
			l.RequestAfter(pause, networksTask)
		}
		return nil
	}})
	l.addWithdraw()
}

// addWithdraw adds the task that takes such a network away again when the host gets an
// address in it. The networks task then says why, and sets it up once there is room.
func (l *Loop) addWithdraw() {
	reporter := reporter{report: l.options.Report}
	l.Add(Task{Name: withdrawTask, Needs: []string{networksTask}, Background: true, Run: func() error {
		gone, err := attach.With(func(h *attach.Host) ([]string, error) { return h.Resident().Withdraw() })
		reporter.tell(attach.Repaired{}, err)
		if len(gone) > 0 {
			l.Request(networksTask)
		}
		return nil
	}})
	l.Listen(func(event Event) {
		if a, ok := event.(Address); ok && !a.Removed && a.Scope != unix.RT_SCOPE_LINK || event == (Lost{}) {
			l.RequestAfter(settle, withdrawTask)
		}
	})
}

// setUpNetworks leaves a network that the host has alone: an edit of its conflist waits for the next ADD.
func setUpNetworks(h *attach.Host, dirs []string) (made []string, errs error) {
	for _, file := range readConflists(dirs) {
		for _, entry := range file.Find(config.RoleGangway) {
			n := entry.Request.Network
			if !makesOwnGateway(entry.Request) || h.Links().Exists(n.Bridge) {
				continue
			}
			view, err := h.View()
			if err == nil && !slices.ContainsFunc(view.Networks, func(have *kernel.Network) bool { return standsFor(have, entry.Request) }) {
				if _, err = h.SetUp(entry.Request); err == nil {
					made = append(made, fmt.Sprintf("network %s of %s", n.Name, file.Path))
				}
			}
			if err != nil {
				errs = errors.Join(errs, fmt.Errorf("set up network %s of %s: %w", n.Name, file.Path, err))
			}
		}
	}
	return made, errs
}

// standsFor reports whether the host's network has r's name or one of its gateways. Of
// two conflists with one subnet, only an ADD shows which is in use.
func standsFor(have *kernel.Network, r *config.Request) bool {
	return have.Name == r.Network.Name || slices.ContainsFunc(kernel.SubnetsIn(r.IPAM.Ranges), func(s kernel.Subnet) bool {
		return slices.Contains(have.Gateways(), s.GatewayAddress())
	})
}

// readConflists returns the valid files. validate and doctor report the others.
func readConflists(dirs []string) []*validate.File {
	var valid []*validate.File
	for _, dir := range dirs {
		paths, _ := validate.ConfFiles(dir) // most of the folders do not exist
		for _, path := range slices.DeleteFunc(paths, func(path string) bool { return !validate.Loaded(path) }) {
			if file, err := validate.Read(path); err == nil && file.Err() == nil {
				valid = append(valid, file)
			}
		}
	}
	return valid
}

// makesOwnGateway goes by the bridge's name. One that the conflist names may be a
// network manager's, which has yet to make it.
func makesOwnGateway(r *config.Request) bool {
	return r.Network.Bridge == config.DefaultBridge(r.Network.Name) && r.Network.Link.Gateway && r.IPAM.Ranges != nil
}
