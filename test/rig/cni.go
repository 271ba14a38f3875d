package rig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
)

// An Option adds to what the runtime sends with a call.
type Option func(*libcni.RuntimeConf)

// A Port is one entry of the portMappings capability, spelt as Nomad and
// containerd send it.
type Port struct {
	HostPort, ContainerPort int
	Protocol, HostIP        string
}

// Ports adds port mappings.
func Ports(ports ...Port) Option {
	return func(rt *libcni.RuntimeConf) {
		earlier, _ := rt.CapabilityArgs["portMappings"].([]Port)
		rt.CapabilityArgs["portMappings"] = append(earlier, ports...)
	}
}

// Publish maps a port for both TCP and UDP, as Nomad does.
func Publish(hostPort, containerPort int) Option {
	return Ports(Port{hostPort, containerPort, "tcp", ""}, Port{hostPort, containerPort, "udp", ""})
}

// Capability sets any capability's argument.
func Capability(name string, value any) Option {
	return func(rt *libcni.RuntimeConf) { rt.CapabilityArgs[name] = value }
}

// Arg adds a pair to CNI_ARGS.
func Arg(key, value string) Option {
	return func(rt *libcni.RuntimeConf) { rt.Args = append(rt.Args, [2]string{key, value}) }
}

// IfName replaces "eth0" as the interface's name.
func IfName(name string) Option {
	return func(rt *libcni.RuntimeConf) { rt.IfName = name }
}

// NetNS replaces the container's path in CNI_NETNS.
func NetNS(path string) Option {
	return func(rt *libcni.RuntimeConf) { rt.NetNS = path }
}

// Code returns the CNI error code in err, or 0 if it has none.
func Code(err error) uint {
	if e, ok := errors.AsType[*types.Error](err); ok {
		return e.Code
	}
	return 0
}

// callTimeout turns a plugin that hangs into a failure that names the call.
const callTimeout = 2 * time.Minute

// viaLibcni runs a call on the host, with libcni's cache in its usual place
// under /var/lib/cni.
func (h *Host) viaLibcni(conflist string, call func(context.Context, *libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	h.t.Helper()
	list, err := libcni.NetworkConfFromBytes([]byte(conflist))
	if err != nil {
		return err
	}
	cni := libcni.NewCNIConfig(h.cniPath(), nil)
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	return h.Do(func() error { return call(ctx, cni, list) })
}

func (c *Container) runtimeConf(options []Option) *libcni.RuntimeConf {
	rt := &libcni.RuntimeConf{ContainerID: c.ID, NetNS: c.NetNS, IfName: "eth0", CapabilityArgs: map[string]any{}}
	for _, option := range options {
		option(rt)
	}
	return rt
}

// Add runs ADD through libcni, and notes the container's addresses.
func (c *Container) Add(conflist string, options ...Option) (*current.Result, error) {
	c.t.Helper()
	var result *current.Result
	err := c.host.viaLibcni(conflist, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		raw, err := cni.AddNetworkList(ctx, list, c.runtimeConf(options))
		if err == nil {
			result, err = current.NewResultFromResult(raw)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.IPv4, c.IPv6 = netip.Addr{}, netip.Addr{}
	for _, ip := range slices.Backward(result.IPs) {
		if addr, _ := netip.AddrFromSlice(ip.Address.IP); addr.Unmap().Is4() {
			c.IPv4 = addr.Unmap()
		} else {
			c.IPv6 = addr
		}
	}
	return result, nil
}

// Check runs CHECK through libcni, which sends the cached result of ADD.
func (c *Container) Check(conflist string, options ...Option) error {
	c.t.Helper()
	return c.host.viaLibcni(conflist, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.CheckNetworkList(ctx, list, c.runtimeConf(options))
	})
}

// Del runs DEL through libcni. It may follow Destroy or Reboot.
func (c *Container) Del(conflist string, options ...Option) error {
	c.t.Helper()
	return c.host.viaLibcni(conflist, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.DelNetworkList(ctx, list, c.runtimeConf(options))
	})
}

// MustAdd is Add that ends the test on an error.
func (c *Container) MustAdd(conflist string, options ...Option) *current.Result {
	c.t.Helper()
	result, err := c.Add(conflist, options...)
	if err != nil {
		c.t.Fatalf("ADD %s: %v", c.Name, err)
	}
	return result
}

// MustCheck is Check that ends the test on an error.
func (c *Container) MustCheck(conflist string, options ...Option) {
	c.t.Helper()
	if err := c.Check(conflist, options...); err != nil {
		c.t.Fatalf("CHECK %s: %v", c.Name, err)
	}
}

// MustDel is Del that ends the test on an error.
func (c *Container) MustDel(conflist string, options ...Option) {
	c.t.Helper()
	if err := c.Del(conflist, options...); err != nil {
		c.t.Fatalf("DEL %s: %v", c.Name, err)
	}
}

// GC runs GC through libcni, with eth0 of each of keep as the valid
// attachments. libcni first sends a DEL for every other one in its cache; a
// Call tests the plugin's GC alone.
func (h *Host) GC(conflist string, keep ...*Container) error {
	h.t.Helper()
	args := &libcni.GCArgs{ValidAttachments: []types.GCAttachment{}}
	for _, c := range keep {
		args.ValidAttachments = append(args.ValidAttachments, types.GCAttachment{ContainerID: c.ID, IfName: "eth0"})
	}
	return h.viaLibcni(conflist, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GCNetworkList(ctx, list, args)
	})
}

// Status runs STATUS through libcni.
func (h *Host) Status(conflist string) error {
	h.t.Helper()
	return h.viaLibcni(conflist, func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(ctx, list)
	})
}

// A Call is one run of one plugin, with no libcni in between.
type Call struct {
	// Plugin is a name on the host's CNIPath. Empty means gangway.
	Plugin string
	// These become the CNI_ variables.
	Command, ContainerID, NetNS, IfName, Args string
	// Env has further variables. They win over the above, CNI_PATH and PATH.
	Env []string
	// Stdin is the plugin's configuration.
	Stdin string
	// Wrapper is a program, with arguments, that runs the plugin.
	Wrapper []string
}

// Call returns what libcni would send to the first plugin of conflist, less any
// cached result, for the test to adjust and pass to Invoke or StartCall.
func (c *Container) Call(command, conflist string, options ...Option) Call {
	c.t.Helper()
	list, err := libcni.NetworkConfFromBytes([]byte(conflist))
	must(c.t, err)
	rt, plugin := c.runtimeConf(options), list.Plugins[0]
	inject := map[string]any{"name": list.Name, "cniVersion": list.CNIVersion}
	for name := range rt.CapabilityArgs {
		if !plugin.Network.Capabilities[name] {
			delete(rt.CapabilityArgs, name)
		}
	}
	if len(rt.CapabilityArgs) > 0 {
		inject["runtimeConfig"] = rt.CapabilityArgs
	}
	conf, err := libcni.InjectConf(plugin, inject)
	must(c.t, err)
	var args []string
	for _, pair := range rt.Args {
		args = append(args, pair[0]+"="+pair[1])
	}
	return Call{
		Plugin: plugin.Network.Type, Command: command, ContainerID: rt.ContainerID, NetNS: rt.NetNS,
		IfName: rt.IfName, Args: strings.Join(args, ";"), Stdin: string(conf.Bytes),
	}
}

// Command returns the process for a call, for Start.
func (h *Host) Command(call Call) *exec.Cmd {
	h.t.Helper()
	if call.Plugin == "" {
		call.Plugin = "gangway"
	}
	dirs := h.cniPath()
	var plugin string
	h.MustDo(func() (err error) {
		plugin, err = invoke.FindInPath(call.Plugin, dirs)
		return err
	})
	argv := append(slices.Clone(call.Wrapper), plugin)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdin = strings.NewReader(call.Stdin)
	cmd.Env = append([]string{
		"PATH=" + os.Getenv("PATH"),
		"CNI_PATH=" + strings.Join(dirs, string(filepath.ListSeparator)),
		"CNI_COMMAND=" + call.Command,
		"CNI_CONTAINERID=" + call.ContainerID,
		"CNI_NETNS=" + call.NetNS,
		"CNI_IFNAME=" + call.IfName,
		"CNI_ARGS=" + call.Args,
	}, call.Env...)
	return cmd
}

// StartCall starts a call, as a process that the test can kill or time.
func (h *Host) StartCall(call Call) *Process {
	h.t.Helper()
	return h.Start(h.Command(call))
}

// Invoke runs a call, and returns its stdout or its CNI error.
func (h *Host) Invoke(call Call) (string, error) {
	h.t.Helper()
	out := h.StartCall(call).Wait()
	return out.Stdout, out.CNIError()
}

// CNIError returns nil if a plugin succeeded, and otherwise the *types.Error
// that it printed, or a plain error if it printed none.
func (o Output) CNIError() error {
	if o.ExitCode == 0 {
		return nil
	}
	var e types.Error
	if json.Unmarshal([]byte(o.Stdout), &e) != nil || e.Code == 0 {
		return fmt.Errorf("plugin failed without a CNI error: %v", o)
	}
	return &e
}
