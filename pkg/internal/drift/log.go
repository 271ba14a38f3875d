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
	const shown = 5
	var texts []string
	for _, f := range mended[:min(shown, len(mended))] {
		texts = append(texts, f.Text)
	}
	if len(mended) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(mended)-shown))
	}
	if len(mended) > 0 {
		journal.Notice("repaired: %s", strings.Join(texts, "; "))
	}
}
