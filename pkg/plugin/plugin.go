// Package plugin speaks the CNI protocol: a request in, a result or an error out.
//
// It does without libcni's skel, which reads stdin without bound, refuses a DEL
// whose conflist has gone bad, and notices the host's own namespace only after
// the verb has run.
package plugin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/utils"
	cniversion "github.com/containernetworking/cni/pkg/version"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/journal"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

const (
	largestRequest = 16 << 20
	// referenceRelease is the release of the reference plugins that gangway stands in for.
	referenceRelease = "v1.10.0"
)

// StandsIn reports whether name is that of a reference plugin whose work gangway does.
func StandsIn(name string) bool {
	role := config.Role(name)
	return role == config.RoleLoopback || role != config.RoleGangway && role.Parts() != 0
}

// Main serves the request in the process's environment and stdin as the plugin
// called name, and returns the exit status.
func Main(name string) int {
	r := &request{command: os.Getenv("CNI_COMMAND"), Call: attach.Call{
		Role:  config.RoleGangway,
		Key:   kernel.Key{ContainerID: os.Getenv("CNI_CONTAINERID"), IfName: os.Getenv("CNI_IFNAME")},
		Netns: os.Getenv("CNI_NETNS"), Path: os.Getenv("CNI_PATH"), Args: os.Getenv("CNI_ARGS"),
	}}
	if StandsIn(name) {
		r.Role = config.Role(name)
	}
	if r.command == "" {
		// Nomad takes the first thing that looks like a version.
		fmt.Printf("CNI %s plugin %s+gangway.%s\nCNI protocol versions supported: %s\n",
			name, referenceRelease, version.Version, strings.Join(config.Versions, ", "))
		return 0
	}
	growStack(0)
	if err := r.serve(); err != nil {
		r.report(err)
		return 1
	}
	return 0
}

// growStack has the runtime enlarge the stack once, while it is shallow. Doubling
// it as the calls deepen would copy it four times.
//
//go:noinline
func growStack(i int) byte {
	var room [20 << 10]byte
	return room[i]
}

// request is one call from a runtime.
type request struct {
	attach.Call
	command string
	stdin   []byte
}

func (r *request) serve() (err error) {
	defer cnierr.Recover(&err)
	verb, known := verbs()[r.command]
	switch {
	case r.command == "VERSION":
		return cniversion.PluginSupports(config.Versions...).Encode(os.Stdout)
	case !known:
		return cnierr.New(types.ErrInvalidEnvironmentVariables, "CNI_COMMAND %q is unknown; use ADD, DEL, CHECK, GC, STATUS or VERSION", r.command)
	}
	if r.stdin, err = io.ReadAll(io.LimitReader(os.Stdin, largestRequest+1)); err != nil {
		return cnierr.New(types.ErrIOFailure, "read the request: %w", err)
	}
	if len(r.stdin) > largestRequest {
		r.stdin = nil
		return cnierr.New(types.ErrInvalidNetworkConfig, "the request is over 16 MiB; send a smaller one")
	}
	if err := r.checkEnvironment(verb); err != nil {
		return err
	}
	return verb.run(r)
}

func (r *request) checkEnvironment(v verb) error {
	invalid := func(name, value, want string) error {
		return cnierr.New(types.ErrInvalidEnvironmentVariables, "%s %q: %s", name, value, want)
	}
	switch {
	case v.needsKey && utils.ValidateContainerID(r.Key.ContainerID) != nil:
		return invalid("CNI_CONTAINERID", r.Key.ContainerID, "give an ID of letters, digits, _, . and -, that starts with a letter or digit")
	case v.needsKey && (utils.ValidateInterfaceName(r.Key.IfName) != nil || v.needsNetns && strings.Contains(r.Key.IfName, "%")):
		return invalid("CNI_IFNAME", r.Key.IfName, "give a name of 1 to 15 bytes with no /, :, % or space")
	case v.needsNetns && !utf8.ValidString(r.Key.IfName): // a result could not carry it
		return invalid("CNI_IFNAME", r.Key.IfName, "give a name in UTF-8")
	case v.needsNetns && r.Netns == "":
		return invalid("CNI_NETNS", r.Netns, "give the path of the container's network namespace")
	}
	return nil
}

// report sends err to the runtime, in the one line that it will show, and to syslog.
func (r *request) report(err error) {
	code, text := cnierr.Code(err), journal.OneLine(err.Error())
	if errors.Is(err, unix.EPERM) {
		code, text = types.ErrPluginNotAvailable, text+"; run gangway as root, in the host's own user namespace"
	}
	if r.command == "STATUS" && code != types.ErrLimitedConnectivity && code != types.ErrIncompatibleCNIVersion {
		code = types.ErrPluginNotAvailable
	}
	if _, known := verbs()[r.command]; known {
		journal.Failed(r.command).Count()
	}
	journal.Failure("%s %s %s %s failed: %s", r.Role, r.command, r.Key.ContainerID, r.Key.IfName, text)
	out := json.NewEncoder(os.Stdout)
	out.SetEscapeHTML(false)
	_ = out.Encode(struct { // if the runtime has gone, syslog has the line
		CNIVersion string `json:"cniVersion"`
		types.Error
	}{cmp.Or(config.Salvage(r.Role, r.stdin).CNIVersion, cniversion.Current()), types.Error{Code: code, Msg: text}})
}
