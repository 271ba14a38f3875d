package attach

import (
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach/inventory"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/model"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

func TestWeigh(t *testing.T) {
	const ended, ending, firm = model.Evict, model.Wait, model.Refuse
	for _, tc := range []struct {
		actions []model.Action
		action  model.Action
		refusal string
	}{
		{[]model.Action{ended, ended}, ended, "0"},
		{[]model.Action{ended, ending, ending}, ending, "1"},
		{[]model.Action{ended, ending, firm}, firm, "1"},
	} {
		var met conflicts
		for i, action := range tc.actions {
			met = append(met, inventory.Conflict{Conflict: model.Conflict{Action: action, Refusal: errors.New(strconv.Itoa(i))}})
		}
		if action, refusal := met.weigh(); action != tc.action || refusal.Error() != tc.refusal {
			t.Errorf("%v: got %d, and the refusal of conflict %v", tc.actions, action, refusal)
		}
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

func TestIdentifyByID(t *testing.T) {
	var view View
	for _, key := range [][2]string{{"web", "eth0"}, {"web", "eth1"}, {"web2", "eth0"}, {"database", "eth0"}} {
		key := kernel.Key{ContainerID: key[0], IfName: key[1]}
		view.Attachments = append(view.Attachments, Attachment{Record: &store.Record{Attachment: kernel.Attachment{Key: key, Name: key.Name()}}})
	}
	const refused = -1
	for id, want := range map[string]int{"web": 2, "data": 1, "d": refused, view.Attachments[1].Name: 1, "we": refused, "x": 0, "": 0} {
		if found, err := view.Identify(id); len(found) != max(want, 0) || (err != nil) != (want == refused) {
			t.Errorf("%q: got %d, %v", id, len(found), err)
		}
	}
}

func TestFailureBlocksOnlyWhatItConcerns(t *testing.T) {
	broken := func() error { return errors.New("broken") }
	for _, tc := range []struct {
		name     string
		fault    drift.Fault
		required bool
		open     string
	}{
		{"mended", drift.Fault{Mend: func() error { return nil }}, true, "ab"},
		{"one network's", drift.Fault{Network: "a", Mend: broken}, true, "b"},
		{"every network's", drift.Fault{Mend: broken}, true, ""},
		{"with no mend", drift.Fault{Network: "b"}, true, "a"},
		{"minor, with no mend", drift.Fault{Minor: true}, true, "ab"},
		{"of something that guards nothing", drift.Fault{Mend: broken}, false, "ab"},
	} {
		d, open := &diff{mend: true}, ""
		d.takeAll([]drift.Fault{tc.fault}, nil, tc.required)
		for _, network := range []string{"a", "b"} {
			if d.blocking(network) == nil {
				open += network
			}
		}
		if open != tc.open {
			t.Errorf("%s: %q may start", tc.name, open)
		}
	}
}

func TestSharedMendFailsOnce(t *testing.T) {
	cause := errors.New("broken")
	mend, d := func() error { return cause }, &diff{mend: true}
	d.take([]drift.Fault{{Text: "one", Mend: mend}, {Text: "two", Mend: mend}, {Text: "three"}}, nil)
	if got := d.unmended().Error(); got != "one: broken\nthree" {
		t.Errorf("got %q", got)
	}
}
