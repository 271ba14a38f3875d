// Package journal sends lines to syslog, because runtimes discard a plugin's
// stderr.
package journal

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
)

const (
	daemonError  = 3<<3 | 3
	daemonNotice = 3<<3 | 5
	longestLine  = 2048
)

// Failure logs a request that failed.
func Failure(format string, args ...any) { send(daemonError, fmt.Sprintf(format, args...)) }

// Notice logs something that gangway did unasked, such as a reclaim or a repair.
func Notice(format string, args ...any) { send(daemonNotice, fmt.Sprintf(format, args...)) }

// OneLine joins the lines of text and replaces its other control and formatting characters.
func OneLine(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return unicode.ReplacementChar
		}
		return r
	}, strings.ReplaceAll(strings.TrimSpace(text), "\n", "; "))
}

// send drops the line if syslog is absent or behind. The standard log/syslog
// would block instead, and take the container's start with it.
func send(priority int, text string) {
	line := fmt.Appendf(nil, "<%d>gangway[%d]: %.*s\n", priority, os.Getpid(), longestLine, OneLine(text))
	for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_STREAM} {
		fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return
		}
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: "/dev/log"}); err == nil {
			_ = unix.Send(fd, line, unix.MSG_NOSIGNAL)
		}
		_ = unix.Close(fd)
		if !errors.Is(err, unix.EPROTOTYPE) {
			return
		}
	}
}
