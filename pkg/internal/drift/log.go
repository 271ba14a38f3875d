package drift

import (
	"fmt"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/journal"
)

// Ensure mends whatever a verify found.
func Ensure(faults []Fault, err error) error {
	if err == nil {
		_, err = Mend(faults)
	}
	return err
}

// Log tells syslog what was mended, if anything.
func Log(mended []Fault) {
	if len(mended) > 0 {
		journal.Notice("repaired: %s", Summary(mended))
	}
}

// Summary says in one line what was wrong.
func Summary(faults []Fault) string {
	const shown = 5
	var texts []string
	for _, f := range faults[:min(shown, len(faults))] {
		texts = append(texts, f.Text)
	}
	if len(faults) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(faults)-shown))
	}
	return strings.Join(texts, "; ")
}
