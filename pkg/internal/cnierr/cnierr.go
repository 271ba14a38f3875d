// Package cnierr lets an error carry one of the CNI specification's codes up
// to the protocol boundary, through any amount of wrapping.
package cnierr

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/containernetworking/cni/pkg/types"
)

type coded struct {
	error
	code uint
}

func (c coded) Unwrap() error { return c.error }

// New is fmt.Errorf for an error that is reported under code, one of the
// types.Err constants.
func New(code uint, format string, args ...any) error {
	return coded{fmt.Errorf(format, args...), code}
}

// Code returns the first code in err's chain. Without one, a failed file
// operation is an I/O failure and anything else is internal.
func Code(err error) uint {
	if c, ok := errors.AsType[coded](err); ok {
		return c.code
	}
	if e, ok := errors.AsType[*types.Error](err); ok {
		return e.Code
	}
	if _, ok := errors.AsType[*fs.PathError](err); ok {
		return types.ErrIOFailure
	}
	return types.ErrInternal
}
