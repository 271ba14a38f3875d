package node

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/ruleset"
)

// Any program may cause an event, with names and user data of its own choice.
func FuzzEvent(f *testing.F) {
	element := nlquery.Attrs{}.Nest(unix.NFTA_LIST_ELEM, nlquery.Attrs{}.Put(unix.NFTA_SET_ELEM_USERDATA, []byte("frwacceptiif")...))
	f.Add(ruleset.Message(unix.NFT_MSG_NEWSETELEM), []byte(nlquery.NetfilterHeader(unix.NFPROTO_INET).
		PutText(unix.NFTA_SET_ELEM_LIST_TABLE, "gangway").PutText(unix.NFTA_SET_ELEM_LIST_SET, "ports4").Nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS, element)))
	for _, kind := range []uint16{unix.RTM_NEWLINK, unix.RTM_DELADDR, unix.RTM_DELROUTE, unix.RTM_NEWNETCONF} {
		f.Add(kind, []byte(make(nlquery.Attrs, unix.SizeofIfInfomsg).PutText(unix.IFLA_IFNAME, "ifbgw")))
	}
	f.Fuzz(func(t *testing.T, kind uint16, body []byte) {
		var c suspects
		var commits commitDecoder
		commits.decode(kind, body)
		c.note(commits.decode(ruleset.Message(unix.NFT_MSG_NEWGEN), nil))
		c.note(decodeRouting(kind, body))
		for name := range c.Attachments {
			if !kernel.IsName(name) { // it becomes part of a path
				t.Errorf("the event names the attachment %q", name)
			}
		}
	})
}
