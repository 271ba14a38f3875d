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
	files := validate.ReadDirs(dirs)
	for _, file := range files {
		if file.Err() != nil { // which validate reports
			continue
		}
		for _, entry := range file.Find(config.RoleGangway) {
			n := entry.Request.Network
			if !n.Link.Gateway || entry.Request.IPAM.Ranges == nil || !ownsBridge(n, file, files) || h.Links().Exists(n.Bridge) {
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

// ownsBridge reports whether nobody else can be about to make the bridge of file's network.
// One that the conflist names may be a network manager's. The exception is the reference's
// default, which migrate writes out: only a plugin makes that, and only for a conflist.
func ownsBridge(n config.Network, file *validate.File, all []*validate.File) bool {
	if n.Bridge != config.ReferenceBridge {
		return n.Bridge == config.DefaultBridge(n.Name)
	}
	onAnother := func(e validate.Entry) bool {
		return e.Request != nil && e.Request.Network.OwnsLinks() && e.Request.Network.Bridge != n.Bridge
	}
	for _, other := range all {
		same := other.Root.Raw == file.Root.Raw // as where one folder is a link to another
		onlyLoopback := len(other.Entries) == 1 && other.Entries[0].Role() == config.RoleLoopback
		// A plugin that gangway does not know, such as flannel, may use it without naming it.
		if !same && !onlyLoopback && !slices.ContainsFunc(other.Entries, onAnother) {
			return false
		}
	}
	return true
}
