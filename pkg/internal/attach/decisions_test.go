package attach

import (
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestWeigh(t *testing.T) {
	const ended, ending, firm = inventory.Ended, inventory.Ending, inventory.Firm
	for _, tc := range []struct {
		standings []inventory.Standing
		standing  inventory.Standing
		refusal   string
	}{
		{[]inventory.Standing{ended, ended}, ended, "0"},
		{[]inventory.Standing{ended, ending, ending}, ending, "1"},
		{[]inventory.Standing{ended, ending, firm}, firm, "1"},
	} {
		var conflicts []inventory.Conflict
		for i, standing := range tc.standings {
			conflicts = append(conflicts, inventory.Conflict{Standing: standing, Refusal: errors.New(strconv.Itoa(i))})
		}
		if standing, refusal := weigh(conflicts); standing != tc.standing || refusal.Error() != tc.refusal {
			t.Errorf("%v: got %d, and the refusal of conflict %v", tc.standings, standing, refusal)
		}
	}
}

func TestHearingGoesOnPastAConflictAndEndsAtAnError(t *testing.T) {
	heard := 0
	claim := func(err error, conflicts ...inventory.Conflict) step {
		return step{claim: func(*inventory.Tx, *draft) ([]inventory.Conflict, error) { heard++; return conflicts, err }}
	}
	refusal := errors.New("no")
	all, err := hear(nil, nil, []step{claim(nil, inventory.Conflict{Standing: inventory.Ended}), {}, claim(refusal), claim(nil)})
	if err != nil || heard != 2 || len(all) != 2 || all[1].Standing != inventory.Firm || !errors.Is(all[1].Refusal, refusal) {
		t.Errorf("heard %d, and got %+v, %v", heard, all, err)
	}
	if _, err := hear(nil, nil, []step{claim(&store.BusyError{})}); !store.IsBusy(err) {
		t.Errorf("a busy lock gave %v, and so would not be awaited", err)
	}
}

func TestFailedGuardHoldsBackOnlyWhatItGuards(t *testing.T) {
	plan := &store.Plan{}
	for _, name := range []string{"a", "b"} {
		plan.Put(&store.Network{Network: config.Network{Name: name, Parts: config.AllParts}})
	}
	broken := func() error { return errors.New("broken") }
	for _, tc := range []struct {
		name   string
		fault  drift.Fault
		guards bool
		opened string
	}{
		{"mended", drift.Fault{Mend: func() error { return nil }}, true, "ab"},
		{"one network's", drift.Fault{Network: "a", Mend: broken}, true, "b"},
		{"every network's", drift.Fault{Mend: broken}, true, ""},
		{"with no mend", drift.Fault{Network: "b"}, true, "a"},
		{"minor, with no mend", drift.Fault{Minor: true}, true, "ab"},
		{"of a step that guards nothing", drift.Fault{Mend: broken}, false, "ab"},
	} {
		opened := ""
		w := &walk{mend: true, steps: []step{
			{scope: ofHost, guards: tc.guards, verifyOutside: func(*inventory.Host, *store.Plan, subject) ([]drift.Fault, error) {
				return []drift.Fault{tc.fault}, nil
			}},
			{scope: ofNetwork, parts: config.PartLink, verifyOutside: func(_ *inventory.Host, _ *store.Plan, s subject) ([]drift.Fault, error) {
				opened += s.network.Name
				return nil, nil
			}},
		}}
		if w.outside(nil, plan); opened != tc.opened {
			t.Errorf("%s: opened %q", tc.name, opened)
		}
	}
}

func TestSharedMendFailsOnce(t *testing.T) {
	cause := errors.New("broken")
	mend, w := func() error { return cause }, &walk{mend: true}
	w.handle(step{scope: ofHost}, subject{}, []drift.Fault{{Text: "one", Mend: mend}, {Text: "two", Mend: mend}, {Text: "three"}}, nil)
	if got := w.unmended().Error(); got != "one: broken\nthree" {
		t.Errorf("got %q", got)
	}
}

func TestSurplus(t *testing.T) {
	boot := time.Unix(1e9, 0)
	for _, tc := range []struct {
		name            string
		earlier, recent int
		uptime          time.Duration
		want            int
	}{
		{"few", 0, keepDead, 0, 0},
		{"many", 0, keepDead + 5, 0, 5},
		{"just after a reboot", 100, keepDead, time.Minute, 0},
		{"long after it", 100, keepDead, 2 * returnWindow, 100},
	} {
		var dead []*store.Record
		for i := range tc.earlier + tc.recent {
			r := &store.Record{Created: boot.Add(time.Duration(i))}
			if i >= tc.earlier {
				r.Epoch = boot.UnixNano()
			}
			dead = append(dead, r)
		}
		got := surplus(dead, boot.UnixNano(), boot.Add(tc.uptime))
		if len(got) != tc.want || slices.ContainsFunc(got, func(r *store.Record) bool { return !slices.Contains(dead[:tc.want], r) }) {
			t.Errorf("%s: got %d, or not the oldest", tc.name, len(got))
		}
	}
}

func TestMatch(t *testing.T) {
	var view View
	for _, key := range [][2]string{{"web", "eth0"}, {"web", "eth1"}, {"web2", "eth0"}, {"db", "eth0"}} {
		key := store.Key{ContainerID: key[0], IfName: key[1]}
		view.Attachments = append(view.Attachments, Attachment{Record: &store.Record{Key: key, Name: key.Name()}})
	}
	for id, want := range map[string]int{"web": 2, "d": 1, view.Attachments[1].Name: 1, "we": 0, "x": 0, "": 0} {
		if found, err := view.match(id); len(found) != want || (err != nil) != (want == 0) {
			t.Errorf("%q: got %d, %v", id, len(found), err)
		}
	}
}
