package link

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyAnAbsentFolderOfSettingsIsNoError(t *testing.T) {
	if err := openFolder("no-such-family").set("forwarding", "1"); err != nil {
		t.Errorf("a folder that the kernel lacks: %v", err)
	}
	if err := (folder{-1, unix.EMFILE}).set("forwarding", "1"); !errors.Is(err, unix.EMFILE) {
		t.Errorf("a folder that could not be opened: %v", err)
	}
}
