package cnierr

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
)

func pick(errs []error, i int) (err error) {
	defer Recover(&err)
	return errs[i]
}

func TestPanicBecomesAnError(t *testing.T) {
	if err := pick([]error{io.EOF}, 0); !errors.Is(err, io.EOF) {
		t.Errorf("with no panic: %v", err)
	}
	err := pick(nil, 1)
	if err == nil || Code(err) != types.ErrInternal || !strings.Contains(err.Error(), "out of range [1] with length 0, in cnierr.pick (recover_test.go:") {
		t.Errorf("after a panic: %v", err)
	}
}
