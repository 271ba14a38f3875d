package plugin

import (
	"cmp"
	"encoding/json"
	"errors"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/modules"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

type verb struct {
	run                  func(*request) error
	needsKey, needsNetns bool
}

func verbs() map[string]verb {
	return map[string]verb{
		"ADD":    {(*request).add, true, true},
		"CHECK":  {(*request).check, true, true},
		"DEL":    {(*request).del, true, false},
		"GC":     {(*request).gc, false, false},
		"STATUS": {(*request).status, false, false},
	}
}

func onHost(f func(*attach.Host) error) error {
	_, err := attach.With(func(host *attach.Host) (any, error) { return nil, f(host) })
	return err
}

// prepareEncoders has encoding/json study the types that an ADD reads and writes.
// That takes a tenth of the ADD's time, and another core can do it meanwhile.
func prepareEncoders() {
	for _, value := range []any{&store.Plan{}, &store.Record{}, &types100.Result{IPs: []*types100.IPConfig{{}}, Routes: []*types.Route{{}}}} {
		_, _ = json.Marshal(value)
	}
}

func (r *request) add() error {
	go prepareEncoders()
	parsed, err := config.Parse(r.Role, r.stdin, r.Args)
	switch {
	case err != nil:
		return err
	case r.Role == config.RoleLoopback:
		return r.addLoopback(parsed)
	case r.Role.Parts().Has(config.PartAddress):
	case parsed.Prev == nil:
		return cnierr.New(types.ErrInvalidNetworkConfig, "%s has no prevResult; put it after the plugin that makes the link, such as bridge", r.Role)
	case r.Role == config.RolePortmap && (len(parsed.Ports) == 0 || len(ipam.InResult(parsed.Prev, r.Key.IfName)) == 0),
		len(parsed.Prev.IPs) == 0 && !parsed.Network.Closed():
		return types.PrintResult(r.result(parsed, attach.Outcome{}), parsed.CNIVersion)
	}
	return onHost(func(host *attach.Host) error {
		outcome, err := host.Add(r.Call, parsed)
		if err != nil {
			return modules.Explain(err, r.Role.Parts())
		}
		// A result that the runtime does not get must not stand.
		if err := types.PrintResult(r.result(parsed, outcome), parsed.CNIVersion); err != nil {
			return errors.Join(cnierr.New(types.ErrIncompatibleCNIVersion, "write the result as CNI %s: %w", parsed.CNIVersion, err), host.Del(r.Call, config.Hints{}))
		}
		return nil
	})
}

func (r *request) del() error {
	if r.Role == config.RoleLoopback {
		return r.delLoopback()
	}
	err := onHost(func(host *attach.Host) error { return host.Del(r.Call, config.Salvage(r.Role, r.stdin)) })
	if errors.Is(err, ruleset.ErrNoNftables) {
		return nil // no ADD can have worked
	}
	return err
}

func (r *request) check() error {
	hints, err := r.hintsSince("0.4.0")
	if err != nil {
		return err
	}
	if r.Role == config.RoleLoopback {
		return r.checkLoopback()
	}
	return onHost(func(host *attach.Host) error { return host.Check(r.Call, hints) })
}

func (r *request) gc() error {
	hints, err := r.hintsSince("1.1.0")
	if err != nil || r.Role == config.RoleLoopback {
		return err
	}
	if hints.Network == "" {
		return cnierr.New(types.ErrInvalidNetworkConfig, "name is missing or invalid; GC needs the name of the network to collect")
	}
	return onHost(func(host *attach.Host) error { return host.GC(r.Call, hints) })
}

func (r *request) status() error {
	if _, err := r.hintsSince("1.1.0"); err != nil || r.Role == config.RoleLoopback {
		return err
	}
	parsed, err := config.ParseStatus(r.Role, r.stdin)
	if err != nil {
		return err
	}
	if err := modules.Require(r.Role.Parts()); err != nil {
		return err
	}
	return onHost(func(host *attach.Host) error { return host.Status(r.Call, parsed) })
}

// hintsSince reads the request for a verb that came with a later CNI version.
func (r *request) hintsSince(first string) (config.Hints, error) {
	hints := config.Salvage(r.Role, r.stdin)
	if has, _ := cniversion.GreaterThanOrEqualTo(cmp.Or(hints.CNIVersion, "0.1.0"), first); !has {
		return hints, cnierr.New(types.ErrIncompatibleCNIVersion, "cniVersion %q has no %s; use a version from %s to %s",
			hints.CNIVersion, r.command, first, cniversion.Current())
	}
	return hints, nil
}
