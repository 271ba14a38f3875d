package rig

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"golang.org/x/sys/unix"
)

// PolicyDir holds a host's policy files.
const PolicyDir = configDir + "/policy.d"

const configDir = "/etc/gangway"

// Job names a container's job as Nomad 1.11 does.
func Job(namespace, id string) Option {
	return func(rt *libcni.RuntimeConf) {
		rt.Args = append(rt.Args, [2]string{"IgnoreUnknown", "true"}, [2]string{"NOMAD_NAMESPACE", namespace}, [2]string{"NOMAD_JOB_ID", id})
	}
}

// OwnEtc gives the host an /etc in which it can make entries. The real
// machine's are still there, and /etc/gangway is empty and outlives Reboot.
func (h *Host) OwnEtc() {
	h.t.Helper()
	if h.configDir == "" {
		h.configDir = h.t.TempDir()
		h.MustDo(h.coverEtc)
	}
}

// coverEtc binds each entry, as a user namespace may not lay an overlay on a
// folder that has mounts in it.
func (h *Host) coverEtc() error {
	const etc = "/run/etc"
	entries, err := os.ReadDir("/etc")
	if err := errors.Join(err, os.Mkdir(etc, 0o755), unix.Mount("tmpfs", etc, "tmpfs", 0, "mode=755")); err != nil {
		return err
	}
	sources := map[string]string{}
	for _, entry := range entries {
		sources[entry.Name()] = filepath.Join("/etc", entry.Name())
	}
	sources[filepath.Base(configDir)] = h.configDir
	for name, source := range sources {
		if err := mirror(source, filepath.Join(etc, name)); err != nil {
			return err
		}
	}
	return os.NewSyscallError("mount /etc", unix.Mount(etc, "/etc", "", unix.MS_BIND|unix.MS_REC, ""))
}

func mirror(source, target string) error {
	info, err := os.Lstat(source)
	switch {
	case err != nil:
		return nil // the real machine has just removed it
	case info.Mode()&os.ModeSymlink != 0:
		link, err := os.Readlink(source)
		return errors.Join(err, os.Symlink(link, target))
	case info.IsDir():
		err = os.Mkdir(target, 0o755)
	default:
		err = os.WriteFile(target, nil, 0o644)
	}
	return errors.Join(err, os.NewSyscallError("mount "+target, unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")))
}

// WritePolicy puts a file in the host's PolicyDir, in one step. It applies nothing.
func (h *Host) WritePolicy(name, text string) {
	h.t.Helper()
	h.OwnEtc()
	h.WriteFile(PolicyDir+"/.new", text)
	h.MustDo(func() error { return os.Rename(PolicyDir+"/.new", filepath.Join(PolicyDir, name)) })
}
