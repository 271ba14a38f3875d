package nomad

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/policy/files"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

type variables = map[string]store.PolicyVariable

func checkPolicies(all variables) error {
	_, err := files.Parse(inventory.VariableSources(all))
	return err
}

func copyPath(path string) string { return validPrefix + strings.TrimPrefix(path, policyPrefix) }

// lastValid returns the Variables to enforce, and the faults of those that are not
// taken as they are. Such a one stays as this client last had it, or as the copy under
// validPrefix has it, whichever is later. So a client that joins meanwhile has it too.
func lastValid(heard map[string]*api.Variable, own variables) (chosen variables, faults error) {
	latest, chosen := variables{}, variables{}
	for _, path := range slices.Sorted(maps.Keys(heard)) {
		if strings.HasPrefix(path, policyPrefix) {
			latest[path] = store.PolicyVariable{Index: heard[path].ModifyIndex, Items: heard[path].Items}
		} else if !strings.HasPrefix(path, validPrefix) {
			faults = errors.Join(faults, fmt.Errorf("the Variable %s is not read; put it at %sNAME", path, policyPrefix))
		}
	}
	if checkPolicies(latest) == nil {
		return latest, faults
	}
	// try takes one version if the whole is valid with it.
	try := func(path string, version store.PolicyVariable) error {
		with := maps.Clone(chosen)
		with[path] = version
		err := checkPolicies(with)
		if err == nil {
			chosen = with
		}
		return err
	}
	paths := slices.Sorted(maps.Keys(latest))
	for _, path := range paths {
		if version, known := own[path]; known {
			_ = try(path, version) // a later release may refuse it, and the copy may do
		}
	}
	for _, path := range paths {
		if shared := heard[copyPath(path)]; shared != nil && shared.ModifyIndex > chosen[path].Index {
			_ = try(path, store.PolicyVariable{Index: shared.ModifyIndex, Items: shared.Items})
		}
	}
	for _, path := range paths {
		faults = errors.Join(faults, try(path, latest[path]))
	}
	return chosen, faults
}

// syncPolicy stores the Variables of policy, which the plugin then enforces.
func (a *agent) syncPolicy() error {
	cluster := a.heard.now()
	if !cluster.whole {
		return nil // those that are stored stay
	}
	var faults error
	a.member.Policies, faults = lastValid(cluster.policies, a.member.Policies)
	a.figures.invalid.Store(faults != nil)
	var warning *daemon.Warning
	if faults != nil {
		warning = &daemon.Warning{
			Message: "invalid policy Variable: " + strings.ReplaceAll(faults.Error(), "\n", "; "),
			Effect:  "its last valid version stays in force, if it had one, and jobs start as before",
			Remedy:  "check the file with `gangway validate`, and put it again with `nomad var put -force`",
		}
	}
	a.loop.Warn("policy", warning)
	a.valid.Store(&validPolicies{a.member.Policies, cluster.policies})
	// Whichever agent comes first writes the copies, and the others then find them right.
	const pausePerClient, longestPause = 20 * time.Millisecond, 2 * time.Second
	a.loop.RequestAfter(rand.N(1+min(time.Duration(len(cluster.clients))*pausePerClient, longestPause)), taskCopies)
	return a.saveMember()
}

// validPolicies is the Variables in force, and those from which they were chosen.
type validPolicies struct {
	chosen variables
	heard  map[string]*api.Variable
}

// syncCopies keeps the copies under validPrefix. Whoever wins a race for one wakes every agent.
func (a *agent) syncCopies(ctx context.Context) (errs error) {
	valid := a.valid.Load()
	if valid == nil {
		return nil
	}
	want := map[string]api.VariableItems{}
	for path := range valid.heard {
		if name, isCopy := strings.CutPrefix(path, validPrefix); isCopy && valid.heard[policyPrefix+name] == nil {
			want[path] = nil
		}
	}
	for path, v := range valid.chosen {
		if old := valid.heard[copyPath(path)]; old == nil || !maps.Equal(old.Items, v.Items) {
			want[copyPath(path)] = v.Items
		}
	}
	for path, items := range want {
		if err := a.servers.replace(ctx, path, valid.heard[path], items); !errors.Is(err, errRaced) {
			errs = errors.Join(errs, err)
		}
	}
	return errs
}
