package rig

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

// The binary must find only the socket on a host's own /run.
func init() { _ = os.Unsetenv("DOCKER_HOST") }

// A Docker stands in for a host's dockerd under Nomad. It answers the questions
// that dockerd 20.10 answers about pause containers and tasks.
type Docker struct {
	host   *Host
	server *http.Server

	mu         sync.Mutex
	containers []*dockerContainer
	made       int
	asked      int
	hung       bool
}

type dockerContainer struct {
	ID    string `json:"Id"`
	Name  string
	State struct {
		Running   bool
		StartedAt time.Time
	}
	HostConfig      struct{ NetworkMode string }
	NetworkSettings struct{ SandboxKey string }

	alloc string
}

// Docker starts answering on the host's /run/docker.sock.
func (h *Host) Docker() *Docker {
	h.t.Helper()
	d := &Docker{host: h}
	d.Start()
	return d
}

// Start answers again, after Stop or a reboot.
func (d *Docker) Start() {
	d.host.t.Helper()
	var listener *net.UnixListener
	d.host.MustDo(func() (err error) {
		_ = os.Remove("/run/docker.sock")
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: "/run/docker.sock"})
		return err
	})
	listener.SetUnlinkOnClose(false) // the path is the host's, not this machine's
	server := &http.Server{Handler: http.HandlerFunc(d.answer), ReadHeaderTimeout: time.Minute}
	d.server = server
	d.host.own(server)
	go func() { _ = server.Serve(listener) }()
}

// Stop closes the socket.
func (d *Docker) Stop() { d.server.Close() }

// Hang makes dockerd take questions and answer none.
func (d *Docker) Hang() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hung = true
}

// Asked counts the questions so far.
func (d *Docker) Asked() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.asked
}

// StartPause starts an allocation's pause container, which is made if there is
// none, and returns its new namespace.
func (d *Docker) StartPause(name, alloc string) *Container {
	d.host.t.Helper()
	d.mu.Lock()
	defer d.mu.Unlock()
	pause := d.start("nomad_init_"+alloc, alloc)
	path := fmt.Sprintf("/var/run/docker/netns/%012x", d.made)
	pause.HostConfig.NetworkMode, pause.NetworkSettings.SandboxKey = "none", path
	c := &Container{Node: d.host.newNamespace(name, path), ID: alloc, NetNS: path, host: d.host}
	c.Run("ip", "link", "set", "lo", "up")
	return c
}

// StartTask starts, or restarts, a task in the namespace of the allocation's pause container.
func (d *Docker) StartTask(alloc string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.start("main-"+alloc, alloc).HostConfig.NetworkMode = "container:" + d.find("nomad_init_"+alloc).ID
}

// StopAll ends every container, as dockerd does when it stops. Their namespaces
// are the caller's to destroy.
func (d *Docker) StopAll() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range d.containers {
		c.State.Running = false
	}
}

// RemovePause is "docker rm --force" of an allocation's pause container.
func (d *Docker) RemovePause(alloc string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	pause := d.find("nomad_init_" + alloc)
	d.containers = slices.DeleteFunc(d.containers, func(c *dockerContainer) bool { return c == pause })
}

func (d *Docker) start(name, alloc string) *dockerContainer {
	d.made++
	c := d.find(name)
	if c == nil {
		c = &dockerContainer{ID: fmt.Sprintf("%064x", d.made), Name: "/" + name, alloc: alloc}
		d.containers = append(d.containers, c)
	}
	c.State.Running, c.State.StartedAt = true, time.Now()
	return c
}

func (d *Docker) find(nameOrID string) *dockerContainer {
	for _, c := range d.containers {
		if c.ID == nameOrID || c.Name == "/"+nameOrID {
			return c
		}
	}
	return nil
}

func (d *Docker) answer(w http.ResponseWriter, r *http.Request) {
	d.mu.Lock()
	d.asked++
	if d.hung {
		d.mu.Unlock()
		<-r.Context().Done()
		return
	}
	defer d.mu.Unlock()
	if r.URL.Path == "/containers/json" {
		listed := []map[string]string{}
		for _, c := range d.containers {
			if c.State.Running && r.FormValue("filters") == `{"label":["com.hashicorp.nomad.alloc_id=`+c.alloc+`"]}` {
				listed = append(listed, map[string]string{"Id": c.ID})
			}
		}
		_ = json.NewEncoder(w).Encode(listed)
		return
	}
	c := d.find(strings.TrimSuffix(strings.TrimPrefix(r.URL.Path, "/containers/"), "/json"))
	if c == nil {
		http.Error(w, `{"message": "No such container"}`, http.StatusNotFound)
		return
	}
	_ = json.NewEncoder(w).Encode(c)
}
