package kube

import (
	"context"
	"math"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
)

// follow keeps a.cluster in step with the API server until ctx ends.
func (a *agent) follow(ctx context.Context) {
	c := a.cluster
	startFeed(ctx, a, a.core, "nodes", &corev1.Node{}, a.readNode, c.nodes, c.setNodeObject)
	startFeed(ctx, a, a.core, "pods", &corev1.Pod{}, readPod, c.pods, c.setPodObject)
	if a.NetworkPolicy {
		startFeed(ctx, a, a.core, "namespaces", &corev1.Namespace{}, readNamespace, c.namespaces, c.setNamespace)
		startFeed(ctx, a, a.networking, "networkpolicies", &networkingv1.NetworkPolicy{}, readPolicy, c.policies, c.setPolicy)
	}
}

type apiObject interface {
	metav1.Object
	runtime.Object
}

// A feed is the store of a reflector. It reduces each object of type O to a T,
// and has the agent's loop set that in the cluster.
type feed[O apiObject, T any] struct {
	agent    *agent
	resource string
	read     func(O) *T
	// held and set are for the agent's loop alone. Setting nil deletes.
	held map[key]*T
	set  func(key, *T)
}

func startFeed[O apiObject, T any](ctx context.Context, a *agent, client cache.Getter, resource string, example O, read func(O) *T, held map[key]*T, set func(key, *T)) {
	a.unlisted[resource] = true
	source := cache.NewListWatchFromClient(client, resource, metav1.NamespaceAll, fields.Everything())
	store, listPage := &feed[O, T]{a, resource, read, held, set}, source.ListWithContextFunc
	source.ListWithContextFunc = func(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
		return store.list(ctx, listPage)
	}
	// Policy is stale until the agent is back in touch, so it waits 5 to 10 s at most, not the usual 30 to 60.
	backoff := &wait.Backoff{Duration: 500 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 5 * time.Second, Steps: math.MaxInt32}
	go cache.NewReflectorWithOptions(source, example, store, cache.ReflectorOptions{Name: resource, Backoff: backoff}).RunWithContext(ctx)
}

// list serves an API server that cannot stream its lists. It reduces each page
// before it asks for the next, where the reflector would hold every object whole.
func (f *feed[O, T]) list(ctx context.Context, listPage cache.ListWithContextFunc) (runtime.Object, error) {
	all, options := &metainternalversion.List{}, metav1.ListOptions{Limit: 500}
	for {
		page, err := listPage(ctx, options)
		if err != nil {
			return nil, err
		}
		err = meta.EachListItem(page, func(object runtime.Object) error {
			all.Items = append(all.Items, f.reduce(object))
			return nil
		})
		place := page.(metav1.ListInterface)
		all.ResourceVersion, options.Continue = place.GetResourceVersion(), place.GetContinue()
		if err != nil || options.Continue == "" {
			return all, err
		}
	}
}

// reduced is what the reflector holds of an object while a list comes in.
type reduced[T any] struct {
	metav1.ObjectMeta
	value *T
}

func (r *reduced[T]) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (r *reduced[T]) DeepCopyObject() runtime.Object   { return new(*r) }

func (f *feed[O, T]) reduce(object any) *reduced[T] {
	if whole, ok := object.(O); ok {
		return &reduced[T]{metav1.ObjectMeta{Namespace: whole.GetNamespace(), Name: whole.GetName()}, f.read(whole)}
	}
	return object.(*reduced[T])
}

func keyOf(object metav1.Object) key {
	return key{Namespace: object.GetNamespace(), Name: object.GetName()}
}

func (f *feed[O, T]) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return f.reduce(object), nil }
}

func (f *feed[O, T]) change(change func()) {
	f.agent.loop.Do(func() {
		change()
		f.agent.noteCluster()
	})
}

func (f *feed[O, T]) Add(object any) error { return f.Update(object) }

func (f *feed[O, T]) Update(object any) error {
	r := f.reduce(object)
	f.change(func() { f.set(keyOf(r), r.value) })
	return nil
}

func (f *feed[O, T]) Delete(object any) error {
	gone := keyOf(object.(O))
	f.change(func() { f.set(gone, nil) })
	return nil
}

func (f *feed[O, T]) Replace(objects []any, _ string) error {
	listed := make(map[key]*T, len(objects))
	for _, object := range objects {
		r := f.reduce(object)
		listed[keyOf(r)] = r.value
	}
	f.change(func() {
		for k := range f.held {
			if listed[k] == nil {
				f.set(k, nil)
			}
		}
		for k, value := range listed {
			f.set(k, value)
		}
		if a := f.agent; a.unlisted[f.resource] {
			if delete(a.unlisted, f.resource); len(a.unlisted) == 0 {
				close(a.listed)
			}
		}
	})
	return nil
}

func (f *feed[O, T]) Resync() error { return nil }
