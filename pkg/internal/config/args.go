package config

import (
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// env is what gangway reads of CNI_ARGS.
type env struct {
	ip, mac  string
	job, pod Workload
}

func (p *parser) env(cniArgs string) (e env) {
	for pair := range strings.SplitSeq(cniArgs, ";") {
		key, value, ok := strings.Cut(pair, "=")
		// The reference firewall and portmap never look at CNI_ARGS.
		if !ok && pair != "" && p.role.Parts().Has(PartAddress) {
			p.refuse(setting{key: "entry", text: pair}, "has no value; write KEY=VALUE pairs, separated by ;")
		}
		switch key {
		case "IP":
			e.ip = value
		case "MAC":
			e.mac = value
		case "NOMAD_NAMESPACE":
			e.job.Namespace = value
		case "NOMAD_JOB_ID":
			e.job.Kind, e.job.Name = "job", value
		case "K8S_POD_NAMESPACE":
			e.pod.Namespace = value
		case "K8S_POD_NAME":
			e.pod.Kind, e.pod.Name = "pod", value
		}
	}
	return e
}

func (e env) workload() Workload {
	switch {
	case e.job.Name != "":
		return e.job
	case e.pod.Name != "":
		return e.pod
	default:
		return Workload{}
	}
}

// args returns the keys of args.cni. Anyone may put anything else in args.
func (p *parser) args(v gjson.Result) fields {
	p.is(v, v.IsObject(), "an object, in { }")
	cni := Member(v, "cni")
	p.is(cni, cni.IsObject(), "an object, in { }")
	return fields{"ips": Member(cni, "ips"), "mac": Member(cni, "mac")}
}

// setting is text from a JSON value, or else from a key of CNI_ARGS.
type setting struct {
	value     gjson.Result
	key, text string
}

func (p *parser) refuse(s setting, format string, args ...any) {
	if s.value.Exists() {
		p.invalid(s.value, format, args...)
		return
	}
	p.report(types.ErrInvalidEnvironmentVariables, 0, func() string {
		return fmt.Sprintf("CNI_ARGS %s %s %s", s.key, quote(s.text), fmt.Sprintf(format, args...))
	})
}
