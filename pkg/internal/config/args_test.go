package config

import (
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

func TestOnlyTheRuntimeNamesAWorkload(t *testing.T) {
	const stdin = `{"cniVersion": "1.0.0", "name": "net", "ipam": {"subnet": "10.1.0.0/24"}}`
	for _, tc := range []struct {
		name, args string
		want       Workload
		refusal    string
	}{
		{name: "Nomad 1.6"},
		{name: "a job", args: "NOMAD_NAMESPACE=dev;NOMAD_JOB_ID=web;NOMAD_ALLOC_ID=a", want: Workload{Kind: "job", Namespace: "dev", Name: "web"}},
		{name: "a job whose ID Nomad left out", args: "NOMAD_NAMESPACE=dev;NOMAD_ALLOC_ID=a", want: Workload{Kind: "job", Namespace: "dev", Name: ""}},
		{name: "a pod", args: "K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db", want: Workload{Kind: "pod", Namespace: "prod", Name: "db"}},
		{name: "keys that agree", args: "K8S_POD_NAMESPACE=dev;K8S_POD_NAME=web;NOMAD_NAMESPACE=dev;NOMAD_JOB_ID=web", want: Workload{Kind: "job", Namespace: "dev", Name: "web"}},
		{name: "other keys may repeat", args: "A=1;A=2;NOMAD_JOB_ID=web", want: Workload{Kind: "job", Namespace: "", Name: "web"}},
		{name: "a job as a pod", args: "K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db;NOMAD_NAMESPACE=dev", refusal: `K8S_POD_NAMESPACE "prod" conflicts with NOMAD_NAMESPACE "dev"`},
		{name: "another name", args: "NOMAD_NAMESPACE=dev;NOMAD_JOB_ID=web;K8S_POD_NAME=db", refusal: `K8S_POD_NAME "db" conflicts`},
		{name: "an allocation as a pod", args: "NOMAD_ALLOC_ID=a;K8S_POD_NAME=db", refusal: "conflicts"},
		{name: "a second namespace, last", args: "NOMAD_NAMESPACE=dev;NOMAD_NAMESPACE=prod=", refusal: `NOMAD_NAMESPACE "prod=" repeats`},
		{name: "a second namespace, first and empty", args: "NOMAD_NAMESPACE=;NOMAD_NAMESPACE=dev", refusal: "repeats"},
		{name: "a second job", args: "NOMAD_JOB_ID=web;NOMAD_JOB_ID=web", refusal: "repeats"},
		{name: "a second pod", args: "K8S_POD_NAME=a;K8S_POD_NAME=b", refusal: "repeats"},
	} {
		for _, role := range []Role{RoleGangway, RoleBridge, RolePortmap} {
			req, err := Parse(role, []byte(stdin), tc.args)
			switch {
			case tc.refusal != "":
				if err == nil || cnierr.Code(err) != types.ErrInvalidEnvironmentVariables || !strings.Contains(err.Error(), tc.refusal) {
					t.Errorf("%s, as %s: got %v, want a refusal that says %s", tc.name, role, err, tc.refusal)
				}
			case err != nil:
				t.Errorf("%s, as %s: %v", tc.name, role, err)
			case req.Workload != tc.want:
				t.Errorf("%s, as %s: got %+v, want %+v", tc.name, role, req.Workload, tc.want)
			}
		}
	}
}
