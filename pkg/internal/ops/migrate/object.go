package migrate

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// object is a JSON object that keeps its keys in the order they were first set.
type object []member

type member struct{ key, raw string }

func (o object) index(key string) int {
	return slices.IndexFunc(o, func(m member) bool { return strings.EqualFold(m.key, key) })
}

func (o object) has(key string) bool { return o.index(key) >= 0 }

func (o *object) set(key, raw string) {
	if i := o.index(key); i >= 0 {
		(*o)[i].raw = raw
		return
	}
	*o = append(*o, member{key, raw})
}

func (o object) String() string {
	members := make([]string, len(o))
	for i, m := range o {
		members[i] = quote(m.key) + ":" + m.raw
	}
	return "{" + strings.Join(members, ",") + "}"
}

func array(values []string) string { return "[" + strings.Join(values, ",") + "]" }

func quote(s string) string {
	raw, _ := json.Marshal(s) // a string always can be
	return string(raw)
}

// without returns v's JSON less the members, down to depth, that drop picks.
func without(v gjson.Result, depth int, drop func(key, value gjson.Result) bool) string {
	if v.Type != gjson.JSON || depth == 0 {
		return v.Raw
	}
	var members object
	var values []string
	v.ForEach(func(key, value gjson.Result) bool {
		if v.IsArray() {
			values = append(values, without(value, depth-1, drop))
		} else if !drop(key, value) {
			members.set(key.Str, without(value, depth-1, drop))
		}
		return true
	})
	if v.IsArray() {
		return array(values)
	}
	return members.String()
}
