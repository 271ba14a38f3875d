package cli

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/pkg/internal/version"
)

// gangway runs a command line in this process.
func gangway(args ...string) (stdout, stderr string, status int) {
	var out, errOut strings.Builder
	status = run(args, &out, &errOut)
	return out.String(), errOut.String(), status
}

func TestNoArgumentsPrintsTheVersionFirst(t *testing.T) {
	stdout, stderr, status := gangway()
	if !strings.HasPrefix(stdout, "gangway v"+version.Version+"\n") || !strings.Contains(stdout, "Usage:") || stderr != "" || status != exitFine {
		t.Errorf("status %d, stdout %q, stderr %q", status, stdout, stderr)
	}
}

func TestVersionAsJSON(t *testing.T) {
	stdout, _, status := gangway("version", "--json")
	var got map[string]string
	if err := json.Unmarshal([]byte(stdout), &got); err != nil || got["version"] != version.Version || status != exitFine {
		t.Errorf("status %d, stdout %q: %v", status, stdout, err)
	}
}

func TestMisuseExitsWithTwo(t *testing.T) {
	for _, args := range [][]string{
		{"verison"}, {"--nope"}, {"version", "extra"}, {"version", "--nope"},
		{"help", "nope"}, {"completion"}, {"completion", "nope"}, {"completion", "bash", "extra"}, {"ls", "--network="},
		{"validate", ""}, {"migrate", ""},
	} {
		stdout, stderr, status := gangway(args...)
		if status != exitMisuse || stdout != "" || !strings.Contains(stderr, "--help") {
			t.Errorf("%q: status %d, stdout %q, stderr %q", args, status, stdout, stderr)
		}
	}
}

func TestVersionFlagAndHelpTopic(t *testing.T) {
	if stdout, _, status := gangway("--version"); status != exitFine || stdout != versionLine()+"\n" {
		t.Errorf("--version: status %d, stdout %q", status, stdout)
	}
	if stdout, _, status := gangway("help", "ls"); status != exitFine || !strings.Contains(stdout, "gangway ls --port") {
		t.Errorf("help ls: status %d, stdout %q", status, stdout)
	}
}

func TestMisuseFoundByACommandKeepsItsMessage(t *testing.T) {
	err := misusef("port %q is not a number", "x")
	if _, ok := errors.AsType[misuseError](err); !ok || err.Error() != `port "x" is not a number` {
		t.Errorf("got %#v", err)
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("disk full") }

func TestFailureExitsWithOne(t *testing.T) {
	var stderr strings.Builder
	if status := run([]string{"version"}, fullDisk{}, &stderr); status != exitFaults || stderr.String() != "gangway: disk full\n" {
		t.Errorf("status %d, stderr %q", status, stderr.String())
	}
}

func TestRepairReportsABadConflistAsJSON(t *testing.T) {
	stdout, _, status := gangway("repair", "--json", "--conflist", confFile(t, "a.conflist", "{"))
	var got repairReport
	if err := json.Unmarshal([]byte(stdout), &got); err != nil || !strings.Contains(got.Error, "a.conflist") || status != exitFaults {
		t.Errorf("status %d, stdout %q: %v", status, stdout, err)
	}
}

func TestEveryCommandHasHelpWithExamples(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		stdout, _, status := gangway(cmd.Name(), "--help")
		if status != exitFine || !strings.Contains(stdout, "Examples:") {
			t.Errorf("%s --help: status %d, stdout %q", cmd.Name(), status, stdout)
		}
	}
}

func TestCompletion(t *testing.T) {
	if stdout, _, status := gangway("completion", "bash"); status != exitFine || !strings.Contains(stdout, "__start_gangway") {
		t.Errorf("completion bash: status %d, stdout %q", status, stdout)
	}
	if stdout, _, _ := gangway("__complete", "vers"); !strings.HasPrefix(stdout, "version") {
		t.Errorf("vers completes to %q", stdout)
	}
	for _, request := range []string{"__complete", "__completeNoDesc"} {
		if stdout, _, _ := gangway(request, ""); !strings.Contains(stdout, "doctor") {
			t.Errorf("%s: nothing completes to %q", request, stdout)
		}
	}
}
