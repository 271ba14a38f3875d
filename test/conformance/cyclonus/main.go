// Command cyclonus runs the default cases of "cyclonus generate" against the
// cluster in $KUBECONFIG, and exits with 1 unless all pass.
//
// The cases, the truth tables and the comparison are cyclonus's own. It differs
// from that command in two ways. A pod's probes go in one exec, which the
// library offers and the command does not, so that the run takes minutes and
// not an hour. And Services' names are looked up here, as the cluster has no DNS.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/mattfenwick/cyclonus/pkg/cli"
	"github.com/mattfenwick/cyclonus/pkg/connectivity"
	"github.com/mattfenwick/cyclonus/pkg/connectivity/probe"
	"github.com/mattfenwick/cyclonus/pkg/generator"
	"github.com/mattfenwick/cyclonus/pkg/kube"
	"github.com/mattfenwick/cyclonus/pkg/worker"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
)

type cluster struct{ *kube.Kubernetes }

func (c cluster) ExecuteRemoteCommand(namespace, pod, container string, command []string) (stdout, stderr string, commandErr, err error) {
	var batch worker.Batch
	if err := json.Unmarshal([]byte(command[2]), &batch); err != nil {
		return "", "", nil, err
	}
	addresses := map[string]string{}
	for _, request := range batch.Requests {
		name, isService := strings.CutSuffix(request.Host, ".svc.cluster.local")
		if !isService {
			continue
		}
		if addresses[name] == "" {
			serviceName, serviceNamespace, _ := strings.Cut(name, ".")
			service, err := c.GetService(serviceNamespace, serviceName)
			if err != nil {
				return "", "", nil, err
			}
			addresses[name] = service.Spec.ClusterIP
		}
		request.Host = addresses[name]
	}
	jobs, err := json.Marshal(batch)
	if err != nil {
		return "", "", nil, err
	}
	return c.Kubernetes.ExecuteRemoteCommand(namespace, pod, container, []string{command[0], command[1], string(jobs)})
}

func main() {
	include := flag.String("include", "", "run only the cases with one of these `tags`, separated by commas, default or not")
	flag.Parse()
	logrus.SetLevel(logrus.WarnLevel)
	included, excluded := []string{}, cli.DefaultExcludeTags
	if *include != "" {
		included, excluded = strings.Split(*include, ","), nil
	}
	check(generator.ValidateTags(included))

	client, err := kube.NewKubernetesForContext("")
	check(err)
	client.RestConfig.QPS = -1 // no limit
	client.ClientSet, err = kubernetes.NewForConfig(client.RestConfig)
	check(err)
	c := cluster{client}

	const batchJobs, allowDNS, podTimeoutSeconds = true, true, 600
	namespaces, protocols := []string{"x", "y", "z"}, []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP}
	resources, err := probe.NewDefaultResources(c, namespaces, []string{"a", "b", "c"}, []int{80, 81}, protocols, nil, podTimeoutSeconds, batchJobs, "")
	check(err)
	interpreter := connectivity.NewInterpreter(c, resources, &connectivity.InterpreterConfig{
		ResetClusterBeforeTestCase: true, VerifyClusterStateBeforeTestCase: true, BatchJobs: batchJobs,
		KubeProbeRetries: 1, PerturbationWaitSeconds: 1, JobTimeoutSeconds: 1,
		// cyclonus expects a policy to keep a pod from itself, which Kubernetes says that none can.
		IgnoreLoopback: true,
	})
	target, err := resources.GetPod("z", "c")
	check(err)

	cases := generator.NewTestCaseGenerator(allowDNS, target.IP, namespaces, included, excluded).GenerateTestCases()
	printer, passed := &connectivity.Printer{IgnoreLoopback: true}, 0
	for i, each := range cases {
		result := interpreter.ExecuteTestCase(each)
		check(result.Err)
		verdict := "passed"
		if result.Passed(true) {
			passed++
		} else {
			verdict = "FAILED"
			printer.PrintTestCaseResult(result)
		}
		fmt.Printf("case %d %s: %s\n", i+1, verdict, each.Description)
	}
	fmt.Printf("%d of %d cases passed\n", passed, len(cases))
	if passed < len(cases) || passed == 0 {
		os.Exit(1)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
