// Package kernels tests gangway on distributions' kernels, whose features are
// modules. "make test-kernels" runs it in a virtual machine: its tests keep
// modules from loading, which no namespace can confine.
package kernels
