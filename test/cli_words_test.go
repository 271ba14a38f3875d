package test

import (
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestWordThatCouldMeanTwoThingsIsRefused(t *testing.T) {
	s := newSite(t)
	web := s.attach("db41c0ffee", mynet, rig.Job("default", "web"), rig.Publish(8080, 80))
	wantText(t, s.host.Gangway("detach", "db").String(), "exit 1", "at least 4 characters")

	s.attach("cafe7a11", mynet, rig.Job("default", "db"))
	s.attach("0123abcd", mynet, rig.Job("default", "cafe"))
	for _, word := range []string{"db", "cafe"} {
		wantText(t, s.host.Gangway("detach", word).String(), "exit 1", "could mean job default/"+word)
		wantText(t, s.host.Gangway("doctor", "--from", word, "--to", "default/web:80").String(), "could mean job default/"+word)
	}
	s.wantPublished(web, 8080)
	wantText(t, s.host.MustGangway("detach", "db41"), "detached job default/web")
}

func TestEveryNameThatLsShowsCouldBeMeant(t *testing.T) {
	s := newSite(t)
	s.attach("0123abcd", mynet, rig.Job("2024", "feed/periodic-1700000000"), rig.Arg("NOMAD_GROUP_NAME", "face"))
	for _, word := range []string{"2024", "feed", "face"} {
		other := s.attach(word+"7a11", mynet, rig.Job("default", "web"))
		wantText(t, s.host.Gangway("detach", word).String(), "exit 1", "could mean job 2024/feed/periodic")
		wantText(t, s.host.MustGangway("detach", other.ID), "detached job default/web")
	}
}
