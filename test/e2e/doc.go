// Package e2e tests gangway under the real programs that its users meet it
// through, on throwaway hosts. The tests need the build tag e2e; "make e2e"
// fetches the programs and runs them.
package e2e
