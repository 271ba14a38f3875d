package test

import "testing"

// A connection that is refused has no reply, so the reply's drop is no second fault.
func TestDoctorBlamesARefusedConnectionOnOnePolicy(t *testing.T) {
	s := newTenancy(t)
	s.job("team-a", "db")
	s.job("team-b", "web")
	ask := []string{"--from", "team-b/web", "--to", "team-a/db:80"}
	s.host.Diagnose(ask...).WantNone()

	for policies, cause := range map[string]string{
		policyRecipe(t, "tenants"): "no policy allows it into",
		`{"policies": [{"name": "mute", "select": {"namespace": "team-b"}, "egress": []}]}`: "no policy allows it out of",
	} {
		s.apply(policies)
		report := s.host.Diagnose(ask...)
		report.Want("fault", "policy", cause)
		if len(report.Findings) != 1 {
			t.Errorf("want one finding, got %+v", report.Findings)
		}
	}
}
