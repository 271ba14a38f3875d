package test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gangway-cni/gangway/test/rig"
)

// Each way of removing an attachment frees what is gangway's, whatever its IPAM plugin does.
func TestIPAMPluginThatIsDownOrGone(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]string{"down": "touch /run/cni/down", "uninstalled": "mv /run/cni/script /run/cni/away"} {
		t.Run(name, func(t *testing.T) {
			s := newNamesSite(t)
			syslog := s.host.Syslog()
			s.useIPAMScript(`[ ! -e /run/cni/down ] || { echo '{"code": 11, "msg": "the pool is down"}'; exit 1; }
				exec '` + rig.ReferenceDir(t) + `/host-local'`)
			conflist := mynetWith(`"ipam": {"type": "script", "subnet": "172.22.0.0/24"}`)
			var all []*rig.Container
			for i, name := range []string{"evicted", "collected", "detached", "deleted"} {
				all = append(all, s.attach(name, conflist, rig.Publish(8080+i, 80)))
			}
			s.lose(all[0], all[1])
			s.sh(damage)

			s.wantWorking(s.attach("heir", othernet, rig.Publish(8080, 80)), 8080)
			s.host.MustGangway("gc")
			s.host.MustGangway("detach", "detached")
			deleted := all[3]
			if name == "down" { // the runtime tries again, and the plugin may be back by then
				wantCNIError(t, deleted.Del(conflist), "the pool is down")
				s.client.Blocked(s.host.Port(8083)...)
				s.host.MustGangway("gc")
			} else {
				deleted.MustDel(conflist)
				deleted.MustDel(conflist)
			}
			listed := s.host.MustGangway("ls")
			for i, c := range all {
				wantNoText(t, listed, c.Name)
				wantNoText(t, s.host.Snapshot().String(), attachmentName(c.ID))
				if i > 0 {
					s.client.Blocked(s.host.Port(8080 + i)...)
				}
				rig.Eventually(t, kernelPatience, func() error {
					for _, line := range syslog() {
						if strings.Contains(line, "was not told") && strings.Contains(line, c.Name) && strings.Contains(line, c.IPv4.String()) {
							return nil
						}
					}
					return errors.New("the log does not say what " + c.Name + " had: " + fmt.Sprint(syslog()))
				})
			}

			s.sh("rm -f /run/cni/down; [ -e /run/cni/script ] || mv /run/cni/away /run/cni/script")
			deleted.MustDel(conflist)
			s.wantLeases("172.22.0.2", "172.22.0.3", "172.22.0.4")
		})
	}
}
