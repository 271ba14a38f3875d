// Package bench times gangway beside its peers, as whole processes on throwaway
// hosts. Run it with "make bench". It fails only if what it timed does not work:
// a figure that misses its goal is reported, since time is no test.
package bench
