package config

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/tidwall/gjson"
)

// Walker reads the values of a conflist or a policy file. Its methods note a
// fault and go on with a zero value, so that one walk finds every fault.
type Walker struct {
	Root gjson.Result
	// Limit is how many faults to keep. Above 1, those with no code count too.
	Limit  int
	Faults []Fault
	// Failures counts the faults that have a code, kept or not.
	Failures int
	// Stopped ends the walk of every list.
	Stopped bool
}

// Report notes a fault. It calls message only for a fault that is kept, since
// finding a key's path takes a walk over the document.
func (w *Walker) Report(code uint, offset int, message func() string) {
	if code != 0 {
		w.Failures++
	} else if w.Limit <= 1 {
		return
	}
	if len(w.Faults) < w.Limit {
		w.Faults = append(w.Faults, Fault{Code: code, Offset: offset, Message: message()})
	}
}

// Fail notes a fault in v. The text continues a sentence that starts with v's
// path and value.
func (w *Walker) Fail(code uint, v gjson.Result, format string, args ...any) {
	w.Report(code, v.Index, func() string {
		return strings.TrimPrefix(Path(w.Root, v.Index)+" "+Show(v)+" "+fmt.Sprintf(format, args...), " ")
	})
}

// Invalid is Fail for a value that cannot be used.
func (w *Walker) Invalid(v gjson.Result, format string, args ...any) {
	w.Fail(types.ErrInvalidNetworkConfig, v, format, args...)
}

// Is reports whether v is present and ok, and notes a fault if it is only present.
func (w *Walker) Is(v gjson.Result, ok bool, want string) bool {
	if !ok && v.Exists() {
		w.Fail(types.ErrDecodingFailure, v, "has the wrong type; write %s", want)
	}
	return ok
}

// Each visits the values of a list that may be absent.
func (w *Walker) Each(list gjson.Result, visit func(gjson.Result)) {
	if w.Is(list, list.IsArray(), "a list, in [ ]") {
		list.ForEach(func(_, v gjson.Result) bool {
			visit(v)
			return !w.Stopped
		})
	}
}

// Text returns a string that may be absent.
func (w *Walker) Text(v gjson.Result) string {
	if !w.Is(v, v.Type == gjson.String, "a string, in double quotes") {
		return ""
	}
	return v.Str
}

// CIDR reads an address with a prefix length.
func (w *Walker) CIDR(v gjson.Result) netip.Prefix {
	if !w.Is(v, v.Type == gjson.String, "a subnet in double quotes") {
		return netip.Prefix{}
	}
	prefix, err := netip.ParsePrefix(v.Str)
	switch {
	case err != nil && strings.Contains(v.Str, "{{"):
		w.Invalid(v, "is a template that was not filled in; give the file to containerd as its conf_template, or write the subnet")
	case err != nil:
		w.Invalid(v, "is not a subnet; write an address and a prefix length, such as 172.22.0.0/16")
	case prefix.Addr().Is4In6():
		w.Invalid(v, "is IPv4 written as IPv6; write the IPv4 subnet")
	default:
		return prefix
	}
	return netip.Prefix{}
}

// Subnet is CIDR without host bits.
func (w *Walker) Subnet(v gjson.Result) netip.Prefix {
	prefix := w.CIDR(v)
	if prefix != prefix.Masked() {
		w.Invalid(v, "has host bits set; write %s", prefix.Masked())
	}
	return prefix.Masked()
}

// IsObject reports whether v is an object, and notes a fault if it is anything else.
func (w *Walker) IsObject(v gjson.Result) bool { return w.Is(v, v.IsObject(), "an object, in { }") }
