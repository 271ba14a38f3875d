package attach

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/link"
	"github.com/gangway-cni/gangway/pkg/internal/state"
)

// Life says whether an attachment's container is still there.
type Life string

// What can be known of an attachment.
const (
	// Alive is also the answer where another plugin made the link in this boot:
	// when unsure, gangway never reclaims.
	Alive Life = "alive"
	Dead  Life = "dead"
	// Elsewhere is another network namespace, from which every veth looks gone.
	Elsewhere Life = "elsewhere"
)

// lifeOf goes by the host veth, which the kernel removes with the container's
// namespace. That one test covers reboots and lost DELs.
func (h *Host) lifeOf(r *state.Record) Life {
	here, ownLink := h.links.Origin, r.Parts.Has(config.PartLink)
	switch {
	case ownLink && h.links.Exists(r.Name):
		return Alive
	case r.Origin.Boot != here.Boot:
		return Dead
	case r.Origin.Netns != here.Netns:
		return Elsewhere
	case ownLink:
		return Dead
	default:
		return Alive
	}
}

func sandboxMounted(r *state.Record) bool { return link.Mounted(r.Sandbox) }

// census is every record, read once under the host's lock and kept up to date.
type census struct {
	// records includes those rebuilt from the kernel, and a blank one for each
	// torn file.
	records map[string]*state.Record
	// rebuilt are the live ones that are not yet on disk.
	rebuilt []*state.Record
	// newer names the records that this release cannot read, and must not touch.
	newer []string
}

// sorted returns the records, oldest first.
func (c *census) sorted() []*state.Record {
	return slices.SortedFunc(maps.Values(c.records), func(a, b *state.Record) int {
		return cmp.Or(a.Created.Compare(b.Created), strings.Compare(a.Name, b.Name))
	})
}

func (h *Host) takeCensus() (*census, error) {
	if h.census != nil {
		return h.census, nil
	}
	names, err := state.Names()
	if err != nil {
		return nil, err
	}
	c := &census{records: map[string]*state.Record{}}
	var torn []string
	for _, name := range names {
		switch r, err := state.Load(name); {
		case err == nil:
			c.records[name] = r
		case errors.Is(err, state.ErrNewer):
			c.newer = append(c.newer, name)
		case errors.Is(err, state.ErrTorn):
			torn = append(torn, name)
		case !errors.Is(err, state.ErrMissing):
			return nil, err
		}
	}
	if c.rebuilt, err = h.rebuild(func(name string) bool { return c.records[name] == nil && !slices.Contains(c.newer, name) }); err != nil {
		return nil, err
	}
	for _, name := range torn {
		c.records[name] = blank(name)
	}
	for _, r := range c.rebuilt {
		c.records[r.Name] = r
	}
	h.census = c
	return c, nil
}

// blank is the record of a dead attachment of which only the name is known.
func blank(name string) *state.Record { return &state.Record{Name: name, Parts: config.AllParts} }

func isBlank(r *state.Record) bool { return r.Created.IsZero() && r.ContainerID == "" }

// alive returns the records of the live attachments, oldest first.
func (h *Host) alive() ([]*state.Record, error) {
	c, err := h.takeCensus()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(c.sorted(), func(r *state.Record) bool { return h.lifeOf(r) != Alive }), nil
}

// find returns the record called name, rebuilt if it was lost, or nil if there
// is no such attachment.
func (h *Host) find(name string) (*state.Record, error) {
	if h.census != nil && !slices.Contains(h.census.newer, name) {
		return h.census.records[name], nil
	}
	r, err := state.Load(name)
	if !state.Lost(err) {
		return r, err
	}
	if errors.Is(err, state.ErrMissing) && h.plan.Settled && !h.links.Exists(name) {
		return nil, nil
	}
	c, err := h.takeCensus()
	if err != nil {
		return nil, err
	}
	return c.records[name], nil
}

func (h *Host) save(r *state.Record) error {
	if err := r.Save(); err != nil {
		return err
	}
	if h.census != nil {
		h.census.records[r.Name] = r
	}
	return nil
}

// dropParts takes parts out of r, and deletes it when none is left.
func (h *Host) dropParts(r *state.Record, parts config.Parts) error {
	if r.Parts &^= parts; parts.Has(config.PartPorts) {
		r.Ports = nil
	}
	if r.Parts != 0 {
		return h.save(r)
	}
	if h.census != nil {
		delete(h.census.records, r.Name)
	}
	return state.Remove(r.Name)
}

// Attachment is a record, and whether its container is still there.
type Attachment struct {
	*state.Record
	Life Life
}

// View is what gangway knows of the host at one moment.
type View struct {
	// Attachments are oldest first. One whose record is torn has only its Name.
	Attachments []Attachment
	Networks    []*state.Network
	// Unreadable names the records that a newer release wrote.
	Unreadable []string
}

// View reads the attachments and the networks. It changes nothing.
func (h *Host) View() (View, error) {
	var view View
	err := h.reading(func() error {
		live, err := h.alive()
		if err != nil {
			return err
		}
		h.replan(live)
		view.Networks, view.Unreadable = h.plan.Networks, h.census.newer
		for _, r := range h.census.sorted() {
			view.Attachments = append(view.Attachments, Attachment{r, h.lifeOf(r)})
		}
		return nil
	})
	return view, err
}
