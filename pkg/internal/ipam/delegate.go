// Package ipam asks other IPAM plugins for addresses, and reads what results and
// resolv.conf say of them.
package ipam

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// The reference dhcp plugin gives up after a little over three minutes.
const delegateTimeout = 4 * time.Minute

// Grant is what an IPAM gave.
type Grant struct {
	Addresses []kernel.Address
	Routes    []config.Route
	DNS       types.DNS
}

// Call runs one command of a delegated plugin and returns its output.
//
// libcni's pkg/invoke does the same, but links OpenTelemetry and TLS, which
// would add 0.8 ms to every start of gangway.
func Call(d *store.Delegate, command string, key kernel.Key, netns string) ([]byte, error) {
	return CallWithin(delegateTimeout, d, command, key, netns)
}

// CallWithin is Call with a timeout of the caller's.
func CallWithin(timeout time.Duration, d *store.Delegate, command string, key kernel.Key, netns string) ([]byte, error) {
	program, err := find(d)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env = append(os.Environ(), "CNI_COMMAND="+command, "CNI_CONTAINERID="+key.ContainerID,
		"CNI_IFNAME="+key.IfName, "CNI_NETNS="+netns, "CNI_PATH="+d.Path, "CNI_ARGS="+d.Args)
	// The CNI specification has a delegate's stderr go to its caller's, where runtimes log it.
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = bytes.NewReader(d.Config), &stderr, time.Second
	out, err := cmd.Output()
	_, _ = os.Stderr.Write(stderr.Bytes())
	if err == nil {
		return out, nil
	}
	if failure := new(types.Error); json.Unmarshal(out, failure) == nil && failure.Msg != "" {
		return nil, fmt.Errorf("IPAM plugin %s: %w", d.Type, failure)
	}
	return nil, fmt.Errorf("IPAM plugin %s: %w: %.300s", d.Type, err, stderr.String())
}

// Find fails if the plugin is not installed.
func Find(d *store.Delegate) error {
	_, err := find(d)
	return err
}

func find(d *store.Delegate) (string, error) {
	for _, dir := range filepath.SplitList(d.Path) {
		program, err := filepath.Abs(filepath.Join(dir, d.Type))
		if info, statErr := os.Stat(program); err == nil && statErr == nil && info.Mode().IsRegular() {
			return program, nil
		}
	}
	return "", cnierr.New(types.ErrInvalidNetworkConfig,
		"ipam.type %q: no such plugin in CNI_PATH (%s); install it there, or remove the key to use gangway's own ranges", d.Type, d.Path)
}

// Ask gets addresses from a delegated plugin.
func Ask(d *store.Delegate, key kernel.Key, netns string) (Grant, error) {
	out, err := Call(d, "ADD", key, netns)
	if err != nil {
		return Grant{}, err
	}
	var result *types100.Result
	parsed, err := create.CreateFromBytes(out)
	if err == nil {
		result, err = types100.NewResultFromResult(parsed)
	}
	if err != nil {
		return Grant{}, cnierr.New(types.ErrDecodingFailure, "IPAM plugin %s: read its result: %w", d.Type, err)
	}
	grant := Grant{Addresses: Addresses(result.IPs), DNS: result.DNS}
	if len(grant.Addresses) == 0 {
		return Grant{}, fmt.Errorf("IPAM plugin %s returned no address; check its keys under ipam", d.Type)
	}
	for _, r := range result.Routes {
		if r != nil && ipconv.Prefix(r.Dst).IsValid() {
			grant.Routes = append(grant.Routes, config.Route{
				Dst: ipconv.Prefix(r.Dst).Masked(), Via: ipconv.Addr(r.GW), MTU: r.MTU, AdvMSS: r.AdvMSS, Priority: r.Priority, Table: r.Table, Scope: r.Scope,
			})
		}
	}
	return grant, nil
}

// Addresses converts the addresses of a result.
func Addresses(ips []*types100.IPConfig) []kernel.Address {
	var addresses []kernel.Address
	for _, ip := range ips {
		if ip != nil && ipconv.Prefix(ip.Address).IsValid() {
			addresses = append(addresses, kernel.Address{Prefix: ipconv.Prefix(ip.Address), Gateway: ipconv.Addr(ip.Gateway)})
		}
	}
	return addresses
}

// With returns d with some keys of its request set to value.
func With[T any](d *store.Delegate, value T, keys ...string) (*store.Delegate, error) {
	var request map[string]json.RawMessage
	if err := json.Unmarshal(d.Config, &request); err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	for _, key := range keys {
		request[key] = encoded
	}
	changed := *d
	changed.Config, err = json.Marshal(request)
	return &changed, err
}
