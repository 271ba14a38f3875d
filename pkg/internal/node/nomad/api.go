package nomad

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"
)

// Namespace holds the job and its Variables.
const Namespace = "gangway"

const (
	// patience bounds a request that the servers should answer at once.
	patience = 10 * time.Second
	// longPoll is how long the servers may hold a list in which nothing has changed.
	longPoll = time.Minute
	// retryPause is the wait after a request that failed.
	retryPause = time.Second
)

// servers is the Variables of Nomad's servers.
type servers struct {
	*api.Client
	// open has the cancel function of each request that is under way.
	open *sync.Map
}

// request returns the context of one request.
func (s servers) request(ctx context.Context, timeout time.Duration) (context.Context, func()) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	s.open.Store(ctx, cancel)
	return ctx, func() {
		s.open.Delete(ctx)
		cancel()
	}
}

// reconnect ends every connection, since one from an address that the host has lost would only hang.
func (s servers) reconnect() {
	s.open.Range(func(_, cancel any) bool {
		cancel.(context.CancelFunc)()
		return true
	})
	s.Close()
}

func connect(config *api.Config) (servers, error) {
	config.Namespace = Namespace
	client, err := api.NewClient(config)
	if err != nil {
		return servers{}, fmt.Errorf("NOMAD_ADDR and its kin: %w", err)
	}
	return servers{client, &sync.Map{}}, nil
}

func hasStatus(err error, status int) bool {
	response, ok := errors.AsType[api.UnexpectedResponseError](err)
	return ok && response.StatusCode() == status
}

func explain(verb, path string, err error) error {
	switch {
	case err == nil:
		return nil
	case hasStatus(err, http.StatusForbidden):
		return fmt.Errorf("%s the Variable %s: %w; run `nomad acl policy apply -namespace gangway -job gangway gangway gangway.acl.hcl`", verb, path, err)
	default:
		return fmt.Errorf("%s the Variable %s: %w", verb, path, err)
	}
}

func (s servers) get(ctx context.Context, endpoint string, into any) error {
	ctx, cancel := s.request(ctx, patience)
	defer cancel()
	_, err := s.Raw().Query(endpoint, into, new(api.QueryOptions).WithContext(ctx))
	return err
}

// read returns nil if there is no such Variable. The library's own method says that of a refusal too.
func (s servers) read(ctx context.Context, path string) (*api.Variable, error) {
	var v api.Variable
	err := s.get(ctx, "/v1/var/"+path, &v)
	if hasStatus(err, http.StatusNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, explain("read", path, err)
	}
	return &v, nil
}

// errRaced says that someone else changed a Variable first.
var errRaced = errors.New("another client changed it meanwhile")

// replace writes a Variable if it is still as old, which is nil for none. With no items, it deletes it.
func (s servers) replace(ctx context.Context, path string, old *api.Variable, items api.VariableItems) (err error) {
	ctx, cancel := s.request(ctx, patience)
	defer cancel()
	v, options := &api.Variable{Namespace: Namespace, Path: path, Items: items}, new(api.WriteOptions).WithContext(ctx)
	if old != nil {
		v.ModifyIndex = old.ModifyIndex
	}
	if items == nil {
		_, err = s.Variables().CheckedDelete(path, v.ModifyIndex, options)
	} else {
		_, _, err = s.Variables().CheckedUpdate(v, options)
	}
	if _, raced := errors.AsType[api.ErrCASConflict](err); raced {
		err = errRaced
	}
	return explain("write", path, err)
}

func (s servers) list(ctx context.Context, prefix string, after uint64) ([]*api.VariableMetadata, uint64, error) {
	ctx, cancel := s.request(ctx, longPoll+longPoll/16+patience) // the servers add up to a sixteenth
	defer cancel()
	all, meta, err := s.Variables().PrefixList(prefix, (&api.QueryOptions{WaitIndex: after, WaitTime: longPoll}).WithContext(ctx))
	if err != nil {
		return nil, 0, explain("list", prefix+"*", err)
	}
	return all, meta.LastIndex, nil
}

// A watch follows the Variables whose paths have a prefix.
type watch struct {
	servers
	prefix string
	// known has the index of each Variable that has been delivered, and after that of the last list.
	known map[string]uint64
	after uint64
}

// run delivers each change, with nil for a Variable that has gone, or a failure, until ctx ends.
func (w *watch) run(ctx context.Context, deliver func(changed map[string]*api.Variable, err error)) {
	w.known = map[string]uint64{}
	for {
		changed, err := w.next(ctx)
		if ctx.Err() != nil {
			return
		}
		if deliver(changed, err); err != nil {
			w.after = 0
			time.Sleep(retryPause)
		}
	}
}

// next waits for changes. A list leaves out what the token may not read, with no error.
// So only a read shows that a Variable has gone, or that there is none.
func (w *watch) next(ctx context.Context) (map[string]*api.Variable, error) {
	if w.after == 0 {
		if _, err := w.read(ctx, strings.TrimSuffix(w.prefix, "/")+"/-"); err != nil {
			return nil, err
		}
	}
	all, index, err := w.list(ctx, w.prefix, w.after)
	if err != nil {
		return nil, err
	}
	changed := map[string]*api.Variable{}
	for path := range w.known {
		changed[path] = nil
	}
	for _, v := range all {
		if changed[v.Path] = nil; w.known[v.Path] == v.ModifyIndex {
			delete(changed, v.Path)
		}
	}
	for path := range changed {
		if changed[path], err = w.read(ctx, path); err != nil {
			return nil, err
		}
	}
	for path, v := range changed {
		if delete(w.known, path); v != nil {
			w.known[path] = v.ModifyIndex
		}
	}
	w.after = max(index, 1)
	return changed, nil
}
