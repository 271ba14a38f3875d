package rig

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
)

// Pod names a container's pod as kubelet does.
func Pod(namespace, name string) Option {
	return func(rt *libcni.RuntimeConf) {
		rt.Args = append(rt.Args, [2]string{"IgnoreUnknown", "true"}, [2]string{"K8S_POD_NAMESPACE", namespace}, [2]string{"K8S_POD_NAME", name})
	}
}

// An APIServer is Kubernetes' API server and its etcd. Every host sees its files.
type APIServer struct {
	// Kubeconfig has an administrator's credentials.
	Kubeconfig, CAFile string

	host       *Host
	url, token string
	client     http.Client
}

// StartAPIServer has start run each daemon on the host, and waits until they are ready.
func (h *Host) StartAPIServer(start func(argv ...string), flags ...string) *APIServer {
	h.t.Helper()
	dir := h.t.TempDir()
	s := &APIServer{host: h, CAFile: dir + "/apiserver.crt", url: fmt.Sprintf("https://%s:6443", h.IPv4), token: rand.Text()}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	must(h.t, err)
	h.WriteFile("/run/accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	h.WriteFile("/run/tokens.csv", s.token+",admin,admin,system:masters\n")
	s.Kubeconfig = s.KubeconfigWith(s.token)

	start("etcd", "--data-dir", "/var/lib/etcd", "--listen-peer-urls", "http://127.0.0.1:2380",
		"--listen-client-urls", "http://127.0.0.1:2379", "--advertise-client-urls", "http://127.0.0.1:2379")
	start(append([]string{"kube-apiserver", "--etcd-servers", "http://127.0.0.1:2379",
		"--advertise-address", h.IPv4.String(), "--cert-dir", dir, "--token-auth-file", "/run/tokens.csv", "--authorization-mode", "RBAC",
		"--service-account-key-file", "/run/accounts.key", "--service-account-signing-key-file", "/run/accounts.key",
		"--service-account-issuer", "test", "--service-cluster-ip-range", "10.96.0.0/16,fd00:96::/112"}, flags...)...)

	roots := x509.NewCertPool()
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	transport.DialContext = func(_ context.Context, network, address string) (conn net.Conn, err error) {
		err = h.Do(func() (err error) {
			conn, err = net.Dial(network, address)
			return err
		})
		return conn, err
	}
	s.client = http.Client{Transport: transport, Timeout: time.Minute}
	h.own(closerFunc(transport.CloseIdleConnections))
	Eventually(h.t, 3*time.Minute, func() error {
		certificates, _ := os.ReadFile(s.CAFile) // without them, the request fails
		roots.AppendCertsFromPEM(certificates)
		return s.Send(http.MethodGet, "/readyz", "")
	})
	return s
}

// KubeconfigWith writes a file of credentials that has a token, and returns its path.
func (s *APIServer) KubeconfigWith(token string) string {
	s.host.t.Helper()
	path := s.host.t.TempDir() + "/kubeconfig"
	s.host.WriteFile(path, fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
`, s.url, s.CAFile, token))
	return path
}

// As returns the server as the holder of another token sees it.
func (s *APIServer) As(token string) *APIServer {
	other := *s
	other.token = token
	return &other
}

// Send makes one request. A PATCH is a JSON merge patch.
func (s *APIServer) Send(method, path, body string) error {
	request, err := http.NewRequest(method, s.url+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+s.token)
	request.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := s.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("%s %s: %s", method, path, answer)
	}
	return err
}
