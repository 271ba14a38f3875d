//go:build kernels

package kernels

import (
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

// In postrouting, the host's own packets in a VRF look like routed ones: they name a link
// that they came in by, and the main table does not have their source.
func TestHostConnectsFromAVRF(t *testing.T) {
	lan := rig.NewLAN(t)
	host := lan.Host("host")
	lan.Router.Serve(443)
	host.Sh(`ip link add mgmt up type vrf table 10; ip link set %[1]s master mgmt; ip addr replace %[2]s/64 dev %[1]s nodad`, rig.Uplink, host.IPv6)
	dialer := net.Dialer{Timeout: 10 * time.Second, Control: func(_, _ string, socket syscall.RawConn) (err error) {
		_ = socket.Control(func(fd uintptr) { err = syscall.BindToDevice(int(fd), "mgmt") })
		return err
	}}
	wantConnections := func(when string) {
		for _, addr := range lan.Router.Addrs() {
			host.MustDo(func() error {
				conn, err := dialer.Dial("tcp", rig.TCP(addr, 443).AddrPort.String())
				if err != nil {
					t.Errorf("%s: %v", when, err)
					return nil
				}
				return conn.Close()
			})
		}
	}
	wantConnections("before ADD")
	attach(host, "web", mynet)
	wantConnections("after ADD")
}
