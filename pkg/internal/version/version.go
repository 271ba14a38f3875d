// Package version holds the release that this binary was built from.
package version

// Version is gangway's release, without a leading "v". Release builds set it
// with the linker's -X flag.
var Version = "0.3.0"
