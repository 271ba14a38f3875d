package cli

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/ipconv"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
)

// portFlag is a host port, with a protocol of 0 for any.
type portFlag struct {
	number   uint16
	protocol config.Protocol
}

func (*portFlag) Type() string   { return "port" }
func (*portFlag) String() string { return "" }

func (f *portFlag) Set(text string) error {
	digits, name, named := strings.Cut(strings.ToLower(text), "/")
	number, err := strconv.ParseUint(digits, 10, 16)
	protocol := map[string]config.Protocol{"tcp": config.TCP, "udp": config.UDP, "sctp": config.SCTP}[name]
	if err != nil || number == 0 || named && protocol == 0 {
		return errors.New("give a port from 1 to 65535, alone or with /tcp, /udp or /sctp")
	}
	*f = portFlag{uint16(number), protocol}
	return nil
}

func (f *portFlag) within(run kernel.PortRun) bool {
	return (f.protocol == 0 || f.protocol == run.Protocol) && f.number >= run.HostPort && f.number-run.HostPort < run.Count
}

// serverFlag is a name or an address, with a port.
type serverFlag struct {
	name string
	port portFlag
}

func (*serverFlag) Type() string   { return "server:port" }
func (*serverFlag) String() string { return "" }

func (f *serverFlag) Set(text string) error {
	at := strings.LastIndex(text, ":")
	name := text[:max(at, 0)]
	f.name = strings.TrimSuffix(strings.TrimPrefix(name, "["), "]")
	bare, _ := netip.ParseAddr(name)
	whole, _ := netip.ParseAddr(text)
	if f.name == "" || bare.Is6() || whole.IsValid() {
		return errors.New("give a workload, a container ID or an address, and a port, as in default/db:5432 or [2001:db8::1]:53/udp")
	}
	return f.port.Set(text[at+1:])
}

// addressFlag is an address or a subnet.
type addressFlag struct{ netip.Prefix }

func (*addressFlag) Type() string   { return "address" }
func (*addressFlag) String() string { return "" }

func (f *addressFlag) Set(text string) (err error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		f.Prefix = ipconv.Single(addr.Unmap())
		return nil
	}
	if f.Prefix, err = netip.ParsePrefix(text); err != nil {
		return errors.New("give an address such as 172.22.0.5, or a subnet such as 172.22.0.0/24")
	}
	return nil
}

// refuseEmpty keeps a shell variable that is not set from passing for a name,
// or for a flag that was left out.
func refuseEmpty(cmd *cobra.Command, args []string) (err error) {
	// The word that a shell asks to have completed is often empty.
	if at := slices.Index(args, ""); at >= 0 && cmd.Name() != cobra.ShellCompRequestCmd {
		return misusef("argument %d is empty; give it a value", at+1)
	}
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		list, isList := flag.Value.(pflag.SliceValue)
		if isList && slices.Contains(list.GetSlice(), "") || flag.Value.Type() == "string" && flag.Value.String() == "" {
			err = misusef("--%s is empty; give it a value, or leave it out", flag.Name)
		}
	})
	return err
}

// completeFlag has the shell complete a flag from the host's attachments.
func completeFlag(cmd *cobra.Command, flag string, values func(attach.Attachment) []string) {
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc(flag, fromAttachments(values))
}

func fromAttachments(values func(attach.Attachment) []string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
		view, _ := attach.With((*attach.Host).View) // without privilege there is nothing to offer
		var all []cobra.Completion
		for _, a := range view.Attachments {
			all = append(all, values(a)...)
		}
		all = slices.DeleteFunc(all, func(word string) bool { return escape(word) != word })
		slices.Sort(all)
		return slices.Compact(all), cobra.ShellCompDirectiveNoFileComp
	}
}

func firstHostPorts(a attach.Attachment) []string {
	var ports []string
	for _, run := range a.Ports {
		ports = append(ports, strconv.Itoa(int(run.HostPort)))
	}
	return ports
}
