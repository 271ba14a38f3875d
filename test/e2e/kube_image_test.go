//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"testing"
)

// busyboxImage is the name that the example pod asks for.
const busyboxImage = "docker.io/library/busybox:1"

// busyboxArchive returns an image, as "docker save" would write it, made from
// the busybox on PATH. It serves as sandbox and workload, so no registry is needed.
func busyboxArchive(t *testing.T) string {
	t.Helper()
	path, err := exec.LookPath("busybox")
	kubeMust(t, err)
	binary, err := os.ReadFile(path)
	kubeMust(t, err)
	program, err := elf.NewFile(bytes.NewReader(binary))
	kubeMust(t, err)
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		t.Fatalf("%s is linked dynamically; put a static busybox first on PATH", path)
	}

	files := []tarFile{{name: "bin/busybox", content: string(binary)}}
	for _, applet := range []string{"sh", "sleep", "mkdir", "hostname", "httpd", "nc", "true"} {
		files = append(files, tarFile{name: "bin/" + applet, link: "busybox"})
	}
	return imageArchive(t, busyboxImage, files...)
}

func imageArchive(t *testing.T, name string, files ...tarFile) string {
	t.Helper()
	layer := tarOf(t, files...)
	return tarOf(t,
		tarFile{name: "layer.tar", content: layer},
		tarFile{name: "config.json", content: fmt.Sprintf(`{
			"os": "linux", "architecture": %q,
			"config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"]},
			"rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}
		}`, runtime.GOARCH, sha256.Sum256([]byte(layer)))},
		tarFile{name: "manifest.json", content: fmt.Sprintf(
			`[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, name)},
	)
}

type tarFile struct{ name, content, link string }

func tarOf(t *testing.T, files ...tarFile) string {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		header := &tar.Header{Name: file.name, Mode: 0o755, Size: int64(len(file.content)), Linkname: file.link}
		if file.link != "" {
			header.Typeflag = tar.TypeSymlink
		}
		kubeMust(t, w.WriteHeader(header))
		_, err := w.Write([]byte(file.content))
		kubeMust(t, err)
	}
	kubeMust(t, w.Close())
	return archive.String()
}
