package ruleset

import (
	"slices"
	"testing"
)

func TestRulesAreJoinedByTheirLinks(t *testing.T) {
	for name, c := range map[string]struct {
		previous map[uint64]uint64
		want     []uint64
	}{
		"in another order than their handles": {map[uint64]uint64{7: 0, 2: 7, 3: 2}, []uint64{7, 2, 3}},
		"with one that has gone":              {map[uint64]uint64{1: 0, 2: 1, 3: 1}, []uint64{1, 3}},
		"with a gap":                          {map[uint64]uint64{1: 0, 3: 2}, nil},
		"in a loop":                           {map[uint64]uint64{2: 3, 3: 2}, nil},
	} {
		links := ruleLinks{}
		for handle, previous := range c.previous {
			links[handle] = linkedRule{Rule{Handle: handle}, previous}
		}
		rules, err := links.upTo(3)
		var got []uint64
		for _, r := range rules {
			got = append(got, r.Handle)
		}
		if !slices.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}
