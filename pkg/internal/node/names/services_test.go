package names

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/time/rate"
)

func TestAContainerThatFillsTheCacheLosesOnlyItsOwnNames(t *testing.T) {
	quiet, greedy := netip.MustParseAddr("10.46.0.2"), netip.MustParseAddr("10.46.0.3")
	c := &services{entries: map[service]*entry{}, limits: map[netip.Addr]*rate.Limiter{greedy: rate.NewLimiter(rate.Inf, 0)}}
	c.entries[service{"a", "db"}] = &entry{asker: quiet}
	for i := range 2 * MostServices {
		if !c.makeRoom(greedy) {
			t.Fatal("no room")
		}
		c.entries[service{"b", fmt.Sprint(i)}] = &entry{asker: greedy, asked: time.Unix(int64(i), 0)}
	}
	if len(c.entries) != MostServices || c.entries[service{"a", "db"}] == nil || c.entries[service{"b", "0"}] != nil {
		t.Errorf("%d entries, with the quiet container's: %v", len(c.entries), c.entries[service{"a", "db"}] != nil)
	}
	c.limits[greedy] = rate.NewLimiter(0, 0)
	if c.makeRoom(greedy) || !c.makeRoom(quiet) {
		t.Error("the limit on new names is not each container's own")
	}
}

func TestNewNamesDoNotFillTheLogWhileTheServersAreAway(t *testing.T) {
	away := httptest.NewServer(http.NotFoundHandler())
	defer away.Close()
	nomad, err := api.NewClient(&api.Config{Address: away.URL})
	if err != nil {
		t.Fatal(err)
	}
	var logged strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	c := &services{ctx: t.Context(), nomad: nomad.Services(), entries: map[service]*entry{}, limits: map[netip.Addr]*rate.Limiter{}}
	const names = 100
	for i := range names {
		c.get(service{"a", fmt.Sprint(i)}, netip.MustParseAddr("10.46.0.2"))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if lines := strings.Count(logged.String(), "cannot read a service"); lines == 0 || lines > names/2 {
		t.Errorf("%d names gave %d lines", names, lines)
	}
}
