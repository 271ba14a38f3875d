package plugin

import (
	"errors"
	"net"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
)

// Under the name loopback, gangway touches only lo in the container, and keeps no record.

func (r *request) inSandbox(f func(*link.Sandbox) error) error {
	open := link.OpenNetns
	if r.command == "DEL" {
		open = link.OpenSandbox // the host's own lo must never go down
	}
	sandbox, err := open(r.Netns)
	if err != nil {
		return err
	}
	defer sandbox.Close()
	return f(sandbox)
}

func (r *request) addLoopback(parsed *config.Request) error {
	return r.inSandbox(func(sandbox *link.Sandbox) error {
		if err := sandbox.SetLoopback(true); err != nil {
			return err
		}
		if parsed.Prev != nil {
			return types.PrintResult(parsed.Prev, parsed.CNIVersion)
		}
		addresses, err := sandbox.Addresses(link.LoopbackIndex)
		if err != nil {
			return err
		}
		result := &types100.Result{
			CNIVersion: types100.ImplementedSpecVersion,
			Interfaces: []*types100.Interface{{Name: "lo", Mac: "00:00:00:00:00:00", Sandbox: r.Netns}},
		}
		for _, a := range addresses {
			if a.Prefix.Addr().IsLoopback() {
				result.IPs = append(result.IPs, &types100.IPConfig{Interface: new(0), Address: *ipconv.IPNet(a.Prefix)})
			}
		}
		return types.PrintResult(result, parsed.CNIVersion)
	})
}

func (r *request) delLoopback() error {
	err := r.inSandbox(func(sandbox *link.Sandbox) error { return sandbox.SetLoopback(false) })
	if err != nil && cnierr.Code(err) == types.ErrInvalidNetNS {
		return nil // the namespace has gone, and lo with it
	}
	return err
}

func (r *request) checkLoopback() error {
	return r.inSandbox(func(sandbox *link.Sandbox) error {
		lo, err := sandbox.Link("lo")
		if err == nil && (lo == nil || lo.Attrs().Flags&net.FlagUp == 0) {
			return errors.New("link lo in the container is down; restart the container")
		}
		return err
	})
}
