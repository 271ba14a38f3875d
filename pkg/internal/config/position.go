package config

import (
	"strings"
	"unicode/utf8"
)

// Position returns the line and column of a byte of text, as an editor counts
// them: from 1, in characters, and without a byte order mark.
func Position(text string, offset int) (line, column int) {
	before := strings.TrimPrefix(text[:min(offset, len(text))], "\ufeff")
	line = 1 + strings.Count(before, "\n") + strings.Count(before, "\r") - strings.Count(before, "\r\n")
	return line, 1 + utf8.RuneCountInString(before[strings.LastIndexAny(before, "\r\n")+1:])
}
