package test

import (
	"strings"
	"testing"
	"unicode"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestAFileThatIsNotReadFailsValidateAndDoctor(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	for _, name := range []string{"README.md", "site.json~"} {
		host.WritePolicy(name, `{"policies": []}`)
	}
	host.MustGangway("validate", rig.PolicyDir)
	host.MustGangway("doctor")

	host.WritePolicy("site.json.j2", `{"policies": [{{ tenants }}]}`)
	host.Diagnose().Want("fault", "policy", "site.json.j2", "is not read")
	for _, dir := range []string{rig.PolicyDir, rig.PolicyDir + "/"} {
		out := host.Gangway("validate", dir).String()
		wantText(t, out, "exit 1", "site.json.j2: error")
		wantNoText(t, out, ": ok")
	}
}

func TestAPolicyBesideItsFolderFailsValidateAndDoctor(t *testing.T) {
	t.Parallel()
	host := rig.NewHost(t, "host")
	host.WritePolicy("README.md", "")
	host.WriteFile("/etc/gangway/network.json", mynet)
	out := host.MustGangway("validate", rig.PolicyDir+"/")
	wantText(t, out, "the folder has no policy file")

	for _, path := range []string{"/etc/gangway/policy.json", "/etc/gangway/policies.d/site.json"} {
		host.WriteFile(path, `{"policies": []}`)
		host.Diagnose().Want("fault", "policy", path, "is not read")
		wantText(t, host.Gangway("validate", rig.PolicyDir).String(), "exit 1", path+": error", "move it to "+rig.PolicyDir)
	}

	// Whoever has found the folder may keep the sources of its files beside it.
	host.WritePolicy("site.json", `{"policies": []}`)
	host.MustGangway("validate", rig.PolicyDir)
}

func TestNoCommandPrintsAJobsControlCharacters(t *testing.T) {
	s := newSite(t)
	heard := s.host.Syslog()
	s.host.WritePolicy("all.json", `{"policies": [{"name": "all", "select": {}, "ingress": []}]}`)
	job := rig.Job("team\x1b[2J", "web\x1b]0x\a\r\u009b\u202e\x7f\xff")
	web := s.attach("web", mynet, job, rig.Publish(8080, 80))
	s.lose(s.attach("gone", mynet, job))
	_, refusal := s.host.Container("rival").Add(mynet, job, rig.Publish(8080, 80))
	wantCNIError(t, refusal, "8080")
	s.host.Sh("ip link set %s down", attachmentName(web.ID))

	printed := map[string]string{"ADD": refusal.Error()}
	for _, command := range []string{
		"metrics", "ls", "ls --json", "networks", "doctor", "doctor --json", "doctor --port 8080", "__complete detach team",
		"__complete doctor --from team", "gc --dry-run", "repair", "detach " + web.ID,
	} {
		out := s.host.Gangway(strings.Fields(command)...)
		if printed[command] = out.Stdout + out.Stderr; out.ExitCode > 1 {
			t.Errorf("%s: %v", command, out)
		}
	}
	wantText(t, printed["metrics"], `workload="web`)
	printed["syslog"] = strings.Join(heard(), "\n")
	for command, text := range printed {
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
			t.Errorf("%s printed %q", command, text)
		}
	}
}

func TestATypoKeepsNoRunningJobOffline(t *testing.T) {
	eachDockerSite(t, func(t *testing.T, s *dockerSite) {
		const valid = `{"policies": [{"name": "web", "select": {"namespace": "default"}, "egress": [{"ports": ["443"]}]}]}`
		wantMetrics := func(invalid, waiting float64) {
			t.Helper()
			page := s.host.MustGangway("metrics")
			if sample(t, page, "policy_files_invalid") != invalid || sample(t, page, "attachments", `"waiting"`) != waiting {
				t.Errorf("want %v invalid files and %v waiting jobs:\n%s", invalid, waiting, page)
			}
		}
		s.internet.Serve(444)
		s.web.ReachesAll(s.internet.Port(444), "internet")
		s.host.WritePolicy("web.json", valid)
		s.host.MustGangway("repair")
		wantMetrics(0, 0)
		s.host.WritePolicy("tenant.json", withTypo)

		for _, lose := range []func(){s.stopDocker, s.reboot} {
			lose()
			s.startDocker()
			wantMetrics(1, 1)
			wantText(t, s.host.Gangway("repair").String(), "exit 1", "tenant.json")
			s.wantBack()
			wantMetrics(1, 0)
			s.web.Blocked(s.internet.Port(444)...)
			s.web.MustCheck(s.conflist, webJob...)
		}
		_, err := s.host.Container("new").Add(s.conflist, rig.Job("default", "new"))
		wantCNIError(t, err, "tenant.json")
	})
}
