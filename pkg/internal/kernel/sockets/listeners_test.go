package sockets

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

func FuzzParse(f *testing.F) {
	header := nlquery.Attrs{0: unix.AF_INET6, 5: 80, replySize - 1: 0}
	f.Add([]byte(header))
	f.Add([]byte(header.Put(attrLocals, make([]byte, 2*storageSize+1)...)))
	f.Add([]byte("0: 00000000:0050 00000000:0000 0A 0:0 0:0 0 0 0 77"))
	f.Fuzz(func(t *testing.T, data []byte) {
		found := parse(config.SCTP, data)
		if l, ok := parseLine(config.TCP, string(data)); ok {
			found = append(found, l)
		}
		for _, l := range found {
			if !l.Addr.IsValid() || l.DualStack && !l.Addr.Addr().IsUnspecified() {
				t.Errorf("%x is read as %+v", data, l)
			}
		}
	})
}
