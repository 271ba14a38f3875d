package nomad

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/ipam"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/node"
	"github.com/gangway-cni/gangway/pkg/internal/node/names"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

const taskResolvers, taskNames = "resolvers", "names"

func (a *agent) namesTasks(ctx context.Context) []node.Task {
	return []node.Task{
		{Name: taskResolvers, Run: a.syncResolvers, Needs: []string{taskPeers}, Every: resync, Paths: []string{ipam.HostResolvConf, ipam.UpstreamResolvConf}},
		{Name: taskNames, Run: func() error { return a.syncNames(ctx) }, Needs: []string{taskResolvers}},
	}
}

// blockingQueries leaves the agent's other requests room among the 100 connections that
// Nomad allows an address. The Task API has no such limit.
func (a *agent) blockingQueries() int {
	if a.Socket == "" {
		return 48
	}
	return names.MostServices
}

// syncResolvers stores what the plugin needs to steer lookups.
func (a *agent) syncResolvers() error {
	upstreams, settings, err := names.ReadResolvers()
	if err != nil {
		return err
	}
	a.names.SetUpstreams(upstreams)
	before := a.member.DNS
	switch {
	case a.DNS:
		a.member.DNS = &settings
	case before == nil:
	case before.Off.IsZero():
		settings.Off, a.member.DNS = time.Now().UTC(), &settings
		a.loop.RequestAfter(time.Second, taskResolvers) // by when an ADD that is under way has its record
	default:
		view, err := attach.With((*attach.Host).Peek)
		if err != nil {
			return err
		}
		asks := func(job attach.Attachment) bool {
			return job.Life != attach.Dead && job.Network.Bridge == model.ClusterBridge && job.Created.Before(before.Off.Add(time.Second))
		}
		if settings.Off, a.member.DNS = before.Off, &settings; !slices.ContainsFunc(view.Attachments, asks) {
			a.member.DNS = nil
		}
	}
	return a.saveMember()
}

// syncNames tells the name server where the allocations are, and only then lets it answer.
func (a *agent) syncNames(ctx context.Context) error {
	steered := model.NamesOf(&a.member)
	if !a.DNS || steered == nil {
		return nil
	}
	allocations, err := a.allocations()
	if err != nil {
		return err
	}
	hosts := slices.Clone(a.member.Addrs)
	for _, c := range a.clients {
		hosts = append(hosts, c.Addrs...)
	}
	a.names.SetDirectory(names.NewDirectory(a.member.Ranges, hosts, allocations...))
	return a.names.Listen(ctx, steered.Agent)
}

// allocations returns each client's, this one's included: as heard, or else as stored.
func (a *agent) allocations() (all [][]store.Allocation, err error) {
	if cluster := a.heard.now(); cluster.whole {
		for _, c := range cluster.clients {
			all = append(all, c.allocations)
		}
		return all, nil
	}
	stored, err := attach.With((*attach.Host).Cluster)
	if err != nil {
		return nil, err
	}
	view, err := attach.With((*attach.Host).Peek)
	var own []store.Allocation
	for _, job := range view.Attachments {
		if job.Life != attach.Dead {
			own = append(own, store.Allocation{ID: job.ContainerID, Addrs: kernel.Addrs(job.Addresses), Ports: job.Ports})
		}
	}
	return append(slices.Collect(maps.Values(stored.Allocations)), own), err
}
