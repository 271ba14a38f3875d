package kube

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"

	"github.com/gangway-cni/gangway/pkg/internal/daemon"
	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// connect makes the agent's two clients. The typed ones would link every API group.
func (a *agent) connect() error {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(corev1.AddToScheme, networkingv1.AddToScheme)
	errs := builder.AddToScheme(scheme)
	contact := &contact{host: a.API.Host, warn: a.loop.Warn, unanswered: map[string]*unanswered{}}
	client := func(path string, group schema.GroupVersion) *rest.RESTClient {
		config := rest.CopyConfig(a.API)
		config.APIPath, config.GroupVersion = path, &group
		config.ContentType, config.UserAgent = runtime.ContentTypeProtobuf, "gangway-agent/"+version.Version
		config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
		config.Wrap(func(next http.RoundTripper) http.RoundTripper { return observedTransport{contact, next} })
		c, err := rest.RESTClientFor(config)
		errs = errors.Join(errs, err)
		return c
	}
	a.core, a.networking = client("/api", corev1.SchemeGroupVersion), client("/apis", networkingv1.SchemeGroupVersion)
	if errs != nil {
		return fmt.Errorf("connect to the API server: %w", errs)
	}
	return nil
}

// contact warns while the API server leaves some list or watch unanswered. It
// looks at the requests, since client-go hides a watch's timeouts from its caller.
type contact struct {
	host string
	warn func(name string, w *daemon.Warning)

	mu sync.Mutex
	// unanswered has the paths that have been asked for since their last good answer.
	unanswered map[string]*unanswered
}

type unanswered struct {
	timer *time.Timer
	cause string
	// overdue says that the agent's patience has run out.
	overdue bool
}

type observedTransport struct {
	*contact
	next http.RoundTripper
}

func (t observedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method != http.MethodGet {
		return t.next.RoundTrip(r)
	}
	t.asked(r.URL.Path)
	response, err := t.next.RoundTrip(r)
	failure := err
	if err == nil && response.StatusCode != http.StatusOK {
		failure = fmt.Errorf("it answers %s for %s", response.Status, r.URL.Path)
	}
	t.answered(r.URL.Path, failure)
	return response, err
}

func (c *contact) asked(path string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unanswered[path] != nil {
		return
	}
	u := &unanswered{cause: "it does not answer"}
	u.timer = time.AfterFunc(patience, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		u.overdue = true
		c.update()
	})
	c.unanswered[path] = u
}

func (c *contact) answered(path string, failure error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch u := c.unanswered[path]; {
	case u == nil:
	case failure != nil:
		u.cause = failure.Error()
	default:
		u.timer.Stop()
		delete(c.unanswered, path)
		c.update()
	}
}

// update needs the lock.
func (c *contact) update() {
	var warning *daemon.Warning
	for _, path := range slices.Sorted(maps.Keys(c.unanswered)) {
		if u := c.unanswered[path]; u.overdue {
			warning = &daemon.Warning{
				Message: fmt.Sprintf("gangway-agent has lost the API server at %s: %s", c.host, u.cause),
				Effect:  "running pods keep their network, but this node hears of no new node, pod or NetworkPolicy",
				Remedy:  "see that the API server runs, that this node reaches it, and that the ClusterRole gangway is in place",
			}
		}
	}
	c.warn(daemon.LostAPI, warning)
}
