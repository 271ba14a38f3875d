// Package docker asks dockerd about the containers of a Nomad allocation.
//
// Nomad's Docker driver gives each allocation a pause container, which owns the
// network namespace, and starts the tasks' containers in that namespace.
package docker

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"
)

const (
	usualSocket  = "/var/run/docker.sock"
	pausePrefix  = "nomad_init_"
	allocLabel   = "com.hashicorp.nomad.alloc_id"
	joinedPrefix = "container:"
	longestReply = 16 << 20
)

var errNotFound = errors.New("not found")

// Allocation is what Docker has of one allocation.
type Allocation struct {
	// Exists says that there is a pause container, running or not.
	Exists bool
	// Sandbox is the path of its network namespace, while it runs.
	Sandbox string
	// Tasks names the running containers that are in Sandbox.
	Tasks []string
	// Stranded names those that joined an earlier namespace of the allocation.
	// Nothing can move a running container to another.
	Stranded []string
}

type container struct {
	ID    string
	Name  string
	State struct {
		Running   bool
		StartedAt time.Time
	}
	HostConfig      struct{ NetworkMode string }
	NetworkSettings struct{ SandboxKey string }
}

// Inspect describes the allocation with an ID, or fails by the deadline.
func Inspect(id string, deadline time.Time) (Allocation, error) {
	var alloc Allocation
	var pause container
	err := get("/containers/"+url.PathEscape(pausePrefix+id)+"/json", deadline, &pause)
	if err != nil && !errors.Is(err, errNotFound) {
		return alloc, err
	}
	alloc.Exists = err == nil
	if pause.State.Running {
		alloc.Sandbox = pause.NetworkSettings.SandboxKey
	}

	var running []struct{ ID string }
	filter := fmt.Sprintf(`{"label":[%q]}`, allocLabel+"="+id)
	if err := get("/containers/json?filters="+url.QueryEscape(filter), deadline, &running); err != nil {
		return alloc, err
	}
	for _, listed := range running {
		if listed.ID == pause.ID {
			continue
		}
		var task container
		err := get("/containers/"+url.PathEscape(listed.ID)+"/json", deadline, &task)
		if err != nil && !errors.Is(err, errNotFound) {
			return alloc, err
		}
		joined, shares := strings.CutPrefix(task.HostConfig.NetworkMode, joinedPrefix)
		name := strings.TrimPrefix(task.Name, "/")
		switch {
		case !task.State.Running || !shares:
		case joined == pause.ID && pause.State.Running && !task.State.StartedAt.Before(pause.State.StartedAt):
			alloc.Tasks = append(alloc.Tasks, name)
		case joined == pause.ID:
			alloc.Stranded = append(alloc.Stranded, name)
		default:
			// An earlier pause container is gone, since it had the name. One that is
			// there is what the job's network_mode asks for, such as a VPN's.
			err := get("/containers/"+url.PathEscape(joined)+"/json", deadline, new(container))
			if errors.Is(err, errNotFound) {
				alloc.Stranded = append(alloc.Stranded, name)
			} else if err != nil {
				return alloc, err
			}
		}
	}
	return alloc, nil
}

// IsDown reports whether err says that no dockerd is running.
func IsDown(err error) bool {
	return errors.Is(err, errStopped) || errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED)
}

// Socket returns the path at which dockerd is asked. One on another machine
// could not own a namespace here, so only a unix:// DOCKER_HOST counts.
func Socket() string {
	if path, local := strings.CutPrefix(os.Getenv("DOCKER_HOST"), "unix://"); local {
		return path
	}
	return usualSocket
}

// get decodes one answer of the Engine API. It speaks HTTP/1.0, whose answers
// come in one piece, because net/http would slow every start of the plugin.
func get(path string, deadline time.Time, into any) error {
	reply, err := exchange("GET "+path+" HTTP/1.0\r\nHost: docker\r\n\r\n", deadline)
	if err != nil {
		return fmt.Errorf("ask Docker: %w", err)
	}
	head, body, _ := bytes.Cut(reply, []byte("\r\n\r\n"))
	var version string
	var status int
	_, _ = fmt.Sscan(string(head), &version, &status) // what is not HTTP has no status
	switch status {
	case 200:
		err = json.Unmarshal(body, into)
	case 404:
		err = errNotFound
	default:
		err = fmt.Errorf("status %d, %.200q", status, bytes.TrimSpace(body))
	}
	if err != nil {
		return fmt.Errorf("ask Docker at %s: %w", Socket(), err)
	}
	return nil
}

func exchange(request string, deadline time.Time) ([]byte, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: Socket()})
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := conn.SetDeadline(deadline); err != nil {
		return nil, err
	}
	if _, err := io.WriteString(conn, request); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(conn, longestReply))
}
