package config

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
)

// maxFaults bounds the work that a hostile file can ask of Inspect.
const maxFaults = 200

// Fault is one thing wrong with a configuration.
type Fault struct {
	// Code is one of the types.Err constants, or 0 for a key that is merely
	// ignored, which does not stop an ADD.
	Code uint
	// Offset is the byte at which the key or value at fault starts.
	Offset int
	// Message names the key's path, its value and the remedy, in one line.
	Message string
}

// Ignored reports whether f is about a key that has no effect.
func (f Fault) Ignored() bool { return f.Code == 0 }

// parser reads one request. One walk serves Parse, Inspect and Salvage.
type parser struct {
	Walker
	role Role
	// offline says that the runtime's share of the request is not there.
	offline bool
}

// strict is false under a reference plugin's name, where whatever that plugin
// lets pass must pass.
func (p *parser) strict() bool { return p.role == RoleGangway }

func (p *parser) err() error {
	if len(p.Faults) == 0 {
		return nil
	}
	return cnierr.New(p.Faults[0].Code, "%s", p.Faults[0].Message)
}

// missing notes that object lacks key.
func (p *parser) missing(object gjson.Result, key, remedy string) {
	p.Report(types.ErrInvalidNetworkConfig, object.Index, func() string {
		return strings.TrimPrefix(Path(p.Root, object.Index)+"."+key, ".") + " is missing; " + remedy
	})
}

// Path names the key or value that starts at offset in root, as in
// ipam.ranges[0][1].subnet.
func Path(root gjson.Result, offset int) string {
	var path strings.Builder
	for v, found := root, true; found && v.Index < offset && v.Type == gjson.JSON; {
		parent, i := v, 0
		found = false
		parent.ForEach(func(key, child gjson.Result) bool {
			if found = offset < child.Index+len(child.Raw); !found {
				i++
				return true
			}
			if v = child; parent.IsArray() {
				fmt.Fprintf(&path, "[%d]", i)
			} else {
				path.WriteString("." + showKey(key.Str))
			}
			return false
		})
	}
	return strings.TrimPrefix(path.String(), ".")
}

// Show returns v as short, printable text for a message.
func Show(v gjson.Result) string {
	switch {
	case v.Type == gjson.String:
		return quote(v.Str)
	case v.Type != gjson.JSON:
		return shorten(v.Raw)
	case len(v.Raw) <= maxShown && !strings.ContainsFunc(v.Raw, unprintable):
		return v.Raw
	case v.IsArray():
		return "[...]"
	default:
		return "{...}"
	}
}

const maxShown = 64

func shorten(s string) string {
	if len(s) > maxShown {
		return s[:maxShown] + "..."
	}
	return s
}

func quote(s string) string { return strconv.Quote(shorten(s)) }

func showKey(key string) string {
	if len(key) > maxShown || !madeOf(key, "_-./") {
		return quote(key)
	}
	return key
}

func unprintable(r rune) bool { return !unicode.IsPrint(r) || r == unicode.ReplacementChar }
