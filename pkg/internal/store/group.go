package store

// VethGroup is the device group of each host veth, "gw" in ASCII. A rule can match only
// the start of a name, and other programs' links may start as gangway's do.
const VethGroup = 0x6777
