// Package modules names the kernel modules that gangway needs and the host lacks.
//
// It asks the kernel for each feature, in a way that changes nothing. No list of
// files can tell: a feature may be built in, or its module barred from loading.
package modules

import (
	"errors"
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nat"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Remedy says how to get missing modules.
const Remedy = "install this kernel's full set of modules and allow them to load; if the kernel was upgraded, reboot"

// An expression is one of nftables that has a module of its own.
type expression struct{ name, module string }

var expressions = []expression{
	{"ct", "nft_ct"}, {"fib", "nft_fib_inet"}, {"masq", "nft_masq"}, {"nat", "nft_nat"}, {"hash", "nft_hash"}, {"counter", "nft_counter"},
}

// Require fails, with code 50, if a module that parts need is missing.
func Require(parts config.Parts) error {
	missing, err := Missing(parts)
	if len(missing) == 0 {
		return err
	}
	return cnierr.New(types.ErrPluginNotAvailable, "%s; %s", Describe(missing), Remedy)
}

// Explain puts the missing modules, if there are any, ahead of an error that has
// no code of its own. The kernel's word for one is only EINVAL or ENOENT.
func Explain(err error, parts config.Parts) error {
	if err == nil || cnierr.Code(err) != types.ErrInternal {
		return err
	}
	if missing, _ := find(parts, true); len(missing) > 0 {
		return cnierr.New(types.ErrPluginNotAvailable, "%s; %s (%w)", Describe(missing), Remedy, err)
	}
	return err
}

// Describe says that modules are missing.
func Describe(missing []string) string {
	if len(missing) == 1 {
		return "the kernel cannot load the module " + missing[0]
	}
	return "the kernel cannot load the modules " + strings.Join(missing, ", ")
}

// Missing has the kernel load the modules that parts need, and returns those that it cannot.
func Missing(parts config.Parts) ([]string, error) { return find(parts, false) }

// find takes gangway's table to show that the rules' modules are there, unless it is to be thorough.
func find(parts config.Parts, thorough bool) (missing []string, err error) {
	if parts.Has(config.PartLink) {
		missing, err = missingLinks("bridge", "veth")
	}
	if err != nil || !parts.Has(config.PartLink|config.PartFirewall|config.PartPorts) {
		return missing, err
	}
	netfilter, err := missingNetfilter(thorough)
	return append(missing, netfilter...), err
}

// missingLinks asks for a link of each kind with a MAC of zeros, which its driver refuses.
func missingLinks(kinds ...string) ([]string, error) {
	conn, err := nlquery.Dial(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var missing []string
	for _, kind := range kinds {
		request := nlquery.Attrs(nl.NewIfInfomsg(unix.AF_UNSPEC).Serialize()).Put(unix.IFLA_ADDRESS, make([]byte, 6)...).
			Nest(unix.IFLA_LINKINFO, nlquery.Attrs{}.PutText(unix.IFLA_INFO_KIND, kind))
		outcomes, err := conn.Try(nlquery.Request{Kind: unix.RTM_NEWLINK, Flags: unix.NLM_F_CREATE | unix.NLM_F_ACK, Body: request})
		if err != nil {
			return nil, fmt.Errorf("look for the module %s: %w", kind, err)
		}
		if errors.Is(outcomes[0], unix.EOPNOTSUPP) {
			missing = append(missing, kind)
		}
	}
	return missing, nil
}

func missingNetfilter(thorough bool) ([]string, error) {
	reader, err := ruleset.Open()
	if err == nil {
		defer reader.Close()
		_, err = reader.Generation()
	}
	if errors.Is(err, ruleset.ErrNoNftables) {
		return []string{"nf_tables"}, nil
	} else if err != nil {
		return nil, err
	}
	var missing []string
	if !nat.New(reader).CanListFlows() {
		missing = append(missing, "nf_conntrack_netlink")
	}
	// gangway's table holds its modules in the kernel, and asking takes many milliseconds.
	if table, err := reader.Table(nat.Inet); err != nil || table.Exists && !thorough {
		return missing, err
	}
	more, err := missingInRules(reader, expressions)
	return append(missing, more...), err
}

// missingInRules asks for a chain or a rule that needs each module, in a
// transaction that it never commits. Each is malformed, which the kernel finds
// out only if it has the module: without, it says ENOENT.
func missingInRules(reader ruleset.Reader, expressions []expression) ([]string, error) {
	table := ruleset.Table{Family: unix.NFPROTO_INET, Name: "gangway_probe"}
	create := func(kind uint16, body []byte) nlquery.Request {
		return nlquery.Request{Kind: ruleset.Message(kind), Flags: unix.NLM_F_CREATE | unix.NLM_F_ACK, Body: body}
	}
	forward := nlquery.Attrs{}.Put(unix.NFTA_HOOK_HOOKNUM, 0, 0, 0, unix.NF_INET_FORWARD).Put(unix.NFTA_HOOK_PRIORITY, 0, 0, 0, 0)
	requests := []nlquery.Request{
		{Kind: unix.NFNL_MSG_BATCH_BEGIN, Body: []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}},
		create(unix.NFT_MSG_NEWTABLE, table.Request()),
		create(unix.NFT_MSG_NEWCHAIN, table.Request().PutText(unix.NFTA_CHAIN_NAME, "rules")),
		create(unix.NFT_MSG_NEWCHAIN, table.Request().PutText(unix.NFTA_CHAIN_NAME, "nat").PutText(unix.NFTA_CHAIN_TYPE, "nat").Nest(unix.NFTA_CHAIN_HOOK, forward)),
	}
	modules := []string{"nft_chain_nat"}
	for _, e := range expressions {
		malformed := nlquery.Attrs{}.PutText(unix.NFTA_EXPR_NAME, e.name).Nest(unix.NFTA_EXPR_DATA, nlquery.Attrs{}.Put(1, 0))
		modules = append(modules, e.module)
		requests = append(requests, create(unix.NFT_MSG_NEWRULE, table.Request().PutText(unix.NFTA_RULE_CHAIN, "rules").
			Nest(unix.NFTA_RULE_EXPRESSIONS, nlquery.Attrs{}.Nest(unix.NFTA_LIST_ELEM, malformed))))
	}
	outcomes, err := reader.Try(requests...)
	if err != nil {
		return nil, fmt.Errorf("look for the modules of nftables: %w", err)
	}
	if err := errors.Join(outcomes[1], outcomes[2]); err != nil {
		return nil, cnierr.New(types.ErrPluginNotAvailable, "the kernel cannot make an inet table: %w; use one built with CONFIG_NF_TABLES_INET", err)
	}
	var missing []string
	for i, outcome := range outcomes[len(outcomes)-len(modules):] {
		if errors.Is(outcome, unix.ENOENT) {
			missing = append(missing, modules[i])
		}
	}
	return missing, nil
}
