package test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gangway-cni/gangway/test/rig"
)

func TestTheDeadGiveWay(t *testing.T) {
	t.Parallel()
	port, address := sending(rig.Publish(8080, 80)), sending(rig.Capability("ips", []string{"172.22.0.2"}))
	for name, tc := range map[string]struct {
		first, second, id string
		wants             []rig.Option
	}{
		"port":                    {mynet, mynet, "next", port},
		"port on another network": {othernet, mynet, "next", port},
		"last address":            {mynetOfSize(1), mynetOfSize(1), "next", nil},
		"fixed address":           {mynet, mynet, "next", address},
		"ID":                      {mynet, mynet, "old", port},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			old, next := s.attach("old", tc.first, tc.wants...), s.reborn(tc.id, "next")
			s.wantRefused(next, tc.second, tc.wants)

			// The veth outlives the namespace's path, and goes while the ADD runs.
			namespace := s.linger(old)
			time.AfterFunc(300*time.Millisecond, func() { namespace.Close() })
			if err := outlastKernel(func() error { _, err := next.Add(tc.second, tc.wants...); return err }); err != nil {
				t.Fatal(err)
			}
			s.wantEgress(next)
			if name == "last address" || name == "fixed address" || name == "ID" {
				wantText(t, next.IPv4.String(), old.IPv4.String())
			} else {
				s.wantPublished(next, 8080)
				s.wantNoTraceOf(old)
			}
		})
	}
}

func TestLingeringNamespaceYieldsOnlyToDetach(t *testing.T) {
	s := newSite(t)
	s.linger(s.attach("old", mynet, rig.Publish(8080, 80)))
	next := s.reborn("next", "next")
	s.wantRefused(next, mynet, sending(rig.Publish(8080, 80)), "8080", "gangway detach old")
	wantText(t, s.host.MustGangway("gc"), "nothing to reclaim")
	wantText(t, s.host.MustGangway("detach", "old"), "detached container old")
	next.MustAdd(mynet, rig.Publish(8080, 80))
	s.wantWorking(next, 8080)
}

func TestDetach(t *testing.T) {
	s := newSite(t)
	other := s.attach("web-2", mynet, rig.Publish(9090, 80))
	web := s.attach("web-1a", mynet, rig.Publish(8080, 80))
	web.MustAdd(othernet, rig.IfName("eth1"))
	before := s.host.Snapshot()
	for id, text := range map[string]string{"web": "give more of the ID", "db": `no attachment has the container ID "db"`} {
		out := s.host.Gangway("detach", id)
		wantText(t, out.String(), "exit 1", text)
	}
	wantText(t, s.host.Gangway("detach").String(), "exit 2")
	wantText(t, s.host.Gangway("detach", "").String(), "exit 2", "is empty")
	s.host.Unchanged(before)

	if got := removed(t, s.host.MustGangway("detach", "--json", "web-1")); !slices.Equal(got, []string{"web-1a eth0 mynet", "web-1a eth1 othernet"}) {
		t.Errorf("detached %q", got)
	}
	s.wantNoTraceOf(web)
	s.client.Blocked(s.host.Port(8080)...)
	s.wantWorking(other, 9090)
	web.MustDel(mynet)
}

// removed reads the output of gc --json or detach --json.
func removed(t *testing.T, output string) []string {
	t.Helper()
	var report struct {
		Attachments []struct{ ContainerID, IfName, Network string }
	}
	if err := json.Unmarshal([]byte(output), &report); err != nil {
		t.Fatal(err)
	}
	var lines []string
	for _, a := range report.Attachments {
		lines = append(lines, a.ContainerID+" "+a.IfName+" "+a.Network)
	}
	return lines
}

func TestRepeatedAddIsRefused(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	s.wantRefused(web, mynet, sending(rig.Publish(8080, 80)), "already attached")
	again := s.reborn("web", "again")
	s.wantRefused(again, mynet, sending(rig.Publish(9090, 80)), "already attached")
	s.wantRefused(again, othernet, nil, "already attached")

	s.host.Sh(wipeState)
	s.host.MustGangway("repair")
	_, err := again.Add(mynet)
	wantCNIError(t, err, "already attached")
	wantNoText(t, err.Error(), "lingers")
	s.wantWorking(web, 8080)
}

func TestDeadRecordsDoNotPileUp(t *testing.T) {
	s := newSite(t)
	keeper := s.attach("keeper", mynet, rig.Publish(8080, 80))
	const rounds, each, bound = 8, 16, 64 + 1
	for round := range rounds {
		var doomed []*rig.Container
		for i := range each {
			doomed = append(doomed, s.attach(fmt.Sprint("c", round, "-", i), mynet, rig.Publish(10000+round*each+i, 80)))
		}
		s.lose(doomed...)
	}
	left := s.host.Snapshot()
	for _, kind := range []string{"file " + gangwayRecords, "file " + mynetLeases + "172."} {
		if n := len(left.Matching(kind)); n > bound+each {
			t.Errorf("%d of %q after %d lost DELs", n, kind, rounds*each)
		}
	}
	s.wantWorking(keeper, 8080)
}

func TestRebootGivesEachIDItsAddressBack(t *testing.T) {
	s := newSite(t)
	// More than are kept of the dead in one boot, and with one address to spare.
	const count = 40
	conflist := mynetOfSize(count + 1)
	var before []*rig.Container
	for i := range count {
		before = append(before, s.attach(fmt.Sprint("c", i), conflist, rig.Publish(8000+i, 80)))
	}
	for range 2 {
		s.host.Reboot()
		s.host.DropForward()
		// A newcomer with a port that an absent container had.
		newcomer := s.attach("newcomer", conflist, rig.Publish(8000, 80))
		s.wantWorking(newcomer, 8000)
		newcomer.MustDel(conflist)
		for i := range count {
			i = (i*7 + 3) % count
			c := s.attach(fmt.Sprint("c", i), conflist, rig.Publish(8000+i, 80))
			wantAddrs(t, c, before[i].IPv4.String())
			s.client.Reaches(rig.TCP(s.host.IPv4, 8000+i), c.Name)
		}
	}
}

func TestGCCommand(t *testing.T) {
	s := newSite(t)
	web := s.attach("web", mynet, rig.Publish(8080, 80))
	dead, far := s.attach("dead", mynet, rig.Publish(8081, 80)), s.attach("far", othernet)
	s.lose(dead, far)
	before := s.host.Snapshot()
	wantText(t, s.host.MustGangway("gc", "--dry-run"), "would reclaim container dead (network mynet) 172.22.0.3 fd00:22::3\n", "container far")
	if got := removed(t, s.host.MustGangway("gc", "--dry-run", "--json")); !slices.Equal(got, []string{"dead eth0 mynet", "far eth0 othernet"}) {
		t.Errorf("would reclaim %q", got)
	}
	s.host.Unchanged(before)

	wantText(t, s.host.MustGangway("gc"), "reclaimed container dead", "reclaimed container far")
	s.wantNoTraceOf(dead)
	s.wantNoTraceOf(far)
	wantJSON(t, s.host.MustGangway("gc", "--json"), `{"dryRun": false, "attachments": [], "error": ""}`)
	wantJSON(t, s.host.Gangway("detach", "--json", "nobody").Stdout, `{"dryRun": false, "attachments": [], "error": "*"}`)
	s.wantWorking(web, 8080)
}

// gcCall is the GC of a conflist's network, with further JSON members.
func gcCall(c *rig.Container, conflist, members string) rig.Call {
	return rig.Call{Command: "GC", Stdin: strings.Replace(c.Call("GC", conflist).Stdin, "{", "{"+members, 1)}
}

func TestGCVerb(t *testing.T) {
	t.Parallel()
	const web = `[{"containerID": "web", "ifname": "eth0"}],`
	for name, tc := range map[string]struct{ members, stay string }{
		"no list":           {``, "web db"},
		"null":              {`"cni.dev/valid-attachments": null,`, "web db"},
		"list":              {`"cni.dev/valid-attachments": ` + web, "web"},
		"libcni's spelling": {`"cni.dev/attachments": ` + web, "web"},
		"empty list":        {`"cni.dev/valid-attachments": [],`, ""},
		"dead but listed":   {`"cni.dev/valid-attachments": [{"containerID": "dead", "ifname": "eth0"}, {"containerID": "db", "ifname": "eth1"}],`, "dead"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			far, farDead := s.attach("far", othernet, rig.Publish(9090, 80)), s.attach("fardead", othernet)
			var all []*rig.Container
			for i, name := range []string{"web", "db", "dead"} {
				all = append(all, s.attach(name, mynet, rig.Publish(8080+i, 80)))
			}
			s.lose(all[2], farDead)
			s.mustInvoke(gcCall(far, mynet, tc.members))
			for i, c := range all {
				switch {
				case !slices.Contains(strings.Fields(tc.stay), c.Name):
					s.wantNoTraceOf(c)
				case c.Name == "dead":
					wantText(t, s.host.ReadFile(mynetLeases+c.IPv4.String()), c.ID)
				default:
					s.wantWorking(c, 8080+i)
				}
			}
			s.wantWorking(far, 9090)
			wantText(t, s.host.MustGangway("gc", "--dry-run"), "fardead")
		})
	}
}

func TestGCAndStatusReachTheDelegate(t *testing.T) {
	s := newSite(t)
	s.host.WriteFile("/run/cni/noter", `#!/bin/sh
cat >"/run/cni/$CNI_COMMAND"
if [ -e /run/cni/down ]; then echo '{"code": 50, "msg": "the pool is down"}'; exit 1; fi
[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion": "1.1.0", "ips": [{"address": "172.22.0.9/24", "gateway": "172.22.0.1"}]}'
`)
	s.host.Sh("chmod +x /run/cni/noter; ln -s '%s' /run/cni", rig.Gangway(t))
	s.host.CNIPath = []string{"/run/cni"}
	conflist := mynetWith(`"ipam": {"type": "noter"}`)
	web := s.attach("web", conflist)

	// With no list the delegate must still be told who lives.
	s.mustInvoke(gcCall(web, conflist, ""))
	wantText(t, s.host.ReadFile("/run/cni/GC"), `"cni.dev/valid-attachments":[{"containerID":"web","ifname":"eth0"}]`)
	s.wantEgress(web)
	s.mustInvoke(gcCall(web, conflist, `"cni.dev/valid-attachments": [],`))
	wantText(t, s.host.ReadFile("/run/cni/GC"), `"cni.dev/valid-attachments":[]`)
	wantText(t, s.host.ReadFile("/run/cni/DEL"), "noter")
	s.wantNoTraceOf(web)

	if err := s.host.Status(conflist); err != nil {
		t.Error(err)
	}
	s.host.WriteFile("/run/cni/down", "")
	wantCNIError(t, s.host.Status(conflist), "the pool is down")
}

func TestStatusFailsOnlyIfNoAddCouldWork(t *testing.T) {
	s := newSite(t)
	conflist := mynetOfSize(1)
	fresh := s.host.Snapshot()
	if err := s.host.Status(conflist); err != nil {
		t.Error(err)
	}
	s.host.Unchanged(fresh)

	s.attach("web", conflist)
	s.wantRefused(s.host.Container("late"), conflist, nil, "is full")
	if err := s.host.Status(conflist); err != nil {
		t.Errorf("with a full range: %v", err)
	}
	s.host.Sh("mount -t tmpfs -o ro tmpfs /var/lib/cni")
	err := s.host.Status(conflist)
	if wantCNIError(t, err, "cannot be written"); rig.Code(err) != 50 {
		t.Errorf("code %d, want 50", rig.Code(err))
	}
}
