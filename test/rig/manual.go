package rig

import (
	"os"
	"strings"
	"testing"
)

// Recipe returns the one block of code that contains text on a page of docs,
// so that a test runs what the manual says and not a copy.
func Recipe(t testing.TB, page, text string) string {
	t.Helper()
	manual, err := os.ReadFile(Path(t, "docs", page))
	must(t, err)
	var found []string
	for i, piece := range strings.Split(string(manual), "```") {
		if _, code, _ := strings.Cut(piece, "\n"); i%2 == 1 && strings.Contains(code, text) {
			found = append(found, code)
		}
	}
	if len(found) != 1 {
		t.Fatalf("docs/%s has %d blocks of code with %q, want one", page, len(found), text)
	}
	return found[0]
}
