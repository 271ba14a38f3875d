package doctor

import (
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/gangway-cni/gangway/pkg/internal/attach"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/store"
)

// An exam takes no lock, so that it holds up no runtime. An attachment that is being
// added or removed meanwhile looks broken, so such an exam is repeated without it.

const (
	mostExams = 10
	// callWait is how long the calls that are running get to end. One that takes
	// longer, as when it waits for DHCP, is left out of the exam.
	callWait = 500 * time.Millisecond
)

// steadily returns the result of examine on attachments that did not change while it
// ran. healthy says that a result needs no second look.
func steadily[T any](h *attach.Host, confDirs []string, examine func(*exam) (T, error), healthy func(T) bool) (result T, err error) {
	first, err := h.View()
	if err != nil {
		return result, err
	}
	for view, round := first, 1; ; round++ {
		if awaitCalls(view) {
			if view, err = h.View(); err != nil {
				return result, err
			}
		}
		// Leaving newcomers out lets the exams come to an end on a host that never rests.
		running := view.Attachments
		view.Attachments = resting(view, first)
		running = slices.DeleteFunc(slices.Clone(running), func(a attach.Attachment) bool { return slices.Contains(view.Attachments, a) })
		e, err := begin(h, view, running, confDirs)
		if err != nil {
			return result, err
		}
		if result, err = examine(e); err != nil || healthy(result) || round == mostExams {
			return result, err
		}
		after, err := h.View()
		if err != nil || len(resting(after, view)) == len(view.Attachments) && sameNetworks(after, view) {
			return result, err
		}
		view = after
	}
}

// leftOut says that attachments were not examined.
func leftOut(running ...attach.Attachment) []Finding {
	var found []Finding
	for _, a := range running {
		f := unjudged("running", fmt.Sprintf("an ADD, CHECK or DEL of %s was running", a), "it was not examined", "run doctor again")
		found = append(found, about(a.Network.Name, f)...)
	}
	return fold(found)
}

// spareNewNetworks leaves out each network that a running ADD may still be setting up.
// It writes the host's firewalls and turns forwarding on only after its record shows.
func (e *exam) spareNewNetworks() {
	spared := map[string]bool{}
	e.view.Networks = slices.DeleteFunc(slices.Clone(e.view.Networks), func(n *kernel.Network) bool {
		isNew := len(e.view.On(n)) == 0 && slices.ContainsFunc(e.running, func(a attach.Attachment) bool { return a.Busy && a.On(n.Network) })
		spared[n.Name] = spared[n.Name] || isNew
		return isNew
	})
	e.drift = slices.DeleteFunc(e.drift, func(f drift.Fault) bool {
		concerns := spared[f.Network] || f.Network == "" && len(e.view.Networks) == 0 && e.networkCount > 0
		return concerns && (f.Piece == drift.Firewall || f.Piece == drift.Sysctl)
	})
}

// awaitCalls reports whether view had any to wait for.
func awaitCalls(view attach.View) (waited bool) {
	deadline := time.Now().Add(callWait)
	for _, a := range view.Attachments {
		waited = waited || a.Busy
		for a.Busy && store.Busy(a.Name) && time.Now().Before(deadline) {
			time.Sleep(5 * time.Millisecond)
		}
	}
	return waited
}

// resting returns the attachments of now that earlier had too, and that no call is working on.
func resting(now, earlier attach.View) []attach.Attachment {
	had := map[string]attach.Attachment{}
	for _, a := range earlier.Attachments {
		had[a.Name] = a
	}
	return slices.DeleteFunc(slices.Clone(now.Attachments), func(a attach.Attachment) bool {
		was, known := had[a.Name]
		// A record that was rebuilt has no path, and a new date each time.
		return a.Busy || !known || a.Sandbox.Path != "" && !a.Created.Equal(was.Created)
	})
}

func sameNetworks(x, y attach.View) bool {
	return slices.EqualFunc(x.Networks, y.Networks, func(m, n *kernel.Network) bool {
		return reflect.DeepEqual(m.Network, n.Network) && slices.EqualFunc(m.Subnets, n.Subnets, kernel.Subnet.Is)
	})
}
