package config

import (
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// The keys of CNI_ARGS that name a workload.
const (
	nomadNamespace = "NOMAD_NAMESPACE"
	nomadJob       = "NOMAD_JOB_ID"
	nomadGroup     = "NOMAD_GROUP_NAME"
	nomadAlloc     = "NOMAD_ALLOC_ID"
	podNamespace   = "K8S_POD_NAMESPACE"
	podName        = "K8S_POD_NAME"
)

// env is what gangway reads of CNI_ARGS.
type env struct {
	ip, mac string
	// names holds those of the keys above that were sent.
	names map[string]string
}

func (p *parser) env(cniArgs string) env {
	e := env{names: map[string]string{}}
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
		case nomadNamespace, nomadJob, nomadGroup, nomadAlloc, podNamespace, podName:
			// A job can add a second copy with a key that contains "=". Nomad
			// sends the pairs in no order, so neither copy can be believed.
			if first, repeated := e.names[key]; repeated {
				p.refuse(setting{key: key, text: value}, "repeats a key that is also %s; only the runtime may name a workload, so remove it from the job's cni args", quote(first))
			}
			e.names[key] = value
		}
	}
	return e
}

// workload names the container. Any key of Nomad's makes it a job, even one
// with no name: Nomad leaves out a job ID that contains ";", and lets a job
// send Kubernetes' keys.
func (p *parser) workload(e env) Workload {
	job := Workload{Kind: "job", Namespace: e.names[nomadNamespace], Name: e.names[nomadJob], Group: e.names[nomadGroup]}
	pod := Workload{Kind: "pod", Namespace: e.names[podNamespace], Name: e.names[podName]}
	switch {
	case job.Namespace != "" || job.Name != "" || e.names[nomadAlloc] != "":
		p.agree(e, podNamespace, nomadNamespace)
		p.agree(e, podName, nomadJob)
		return job
	case pod.Name != "":
		return pod
	default:
		return Workload{}
	}
}

// agree refuses a key of Kubernetes' that says something else than Nomad's.
func (p *parser) agree(e env, podKey, nomadKey string) {
	if claimed := e.names[podKey]; claimed != "" && claimed != e.names[nomadKey] {
		p.refuse(setting{key: podKey, text: claimed}, "conflicts with %s %s; only Nomad may name a job, so remove it from the job's cni args", nomadKey, quote(e.names[nomadKey]))
	}
}

// args returns the keys of args.cni. Anyone may put anything else in args.
func (p *parser) args(v gjson.Result) fields {
	p.IsObject(v)
	cni := Member(v, "cni")
	p.IsObject(cni)
	return fields{"ips": Member(cni, "ips"), "mac": Member(cni, "mac")}
}

// setting is text from a JSON value, or else from a key of CNI_ARGS.
type setting struct {
	value     gjson.Result
	key, text string
}

func (p *parser) refuse(s setting, format string, args ...any) {
	if s.value.Exists() {
		p.Invalid(s.value, format, args...)
		return
	}
	p.Report(types.ErrInvalidEnvironmentVariables, 0, func() string {
		return fmt.Sprintf("CNI_ARGS %s %s %s", s.key, quote(s.text), fmt.Sprintf(format, args...))
	})
}
