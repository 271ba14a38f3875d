package link

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/gangway-cni/gangway/pkg/internal/cnierr"
	"github.com/gangway-cni/gangway/pkg/internal/config"
	"github.com/gangway-cni/gangway/pkg/internal/drift"
	"github.com/gangway-cni/gangway/pkg/internal/kernel"
	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// Linux can queue only what a link sends. The host's end of a veth sends the
// container's ingress. Its egress takes a detour through an ifb link, since the
// container could remove a queue on its own end.

const (
	vethPrefix, ifbPrefix = "vethg", "ifbgw"
	// bucketHandle tells gangway's queues from those of the reference bandwidth plugin, which has 1:.
	bucketHandle  = 0x6777 << 16
	ingressHandle = 0xffff << 16
	// tick is the kernel's unit for a bucket's size.
	tick = 64 * time.Nanosecond
	// longestWait is how much traffic may queue once the burst is spent.
	longestWait = 25 * time.Millisecond
	// frameHeader is an Ethernet header with a VLAN tag.
	frameHeader = 18
	// largestSend is what TCP hands over at once. A shorter queue would drop the
	// tail of each, and TCP would then fall far short of the rate.
	largestSend = 64 << 10
)

// IFBName returns the name of the link that limits the egress of a host veth's container.
func IFBName(veth string) string { return ifbPrefix + strings.TrimPrefix(veth, vethPrefix) }

// IFBOwner undoes IFBName. It returns "" for any other name.
func IFBOwner(name string) string {
	hash, ok := strings.CutPrefix(name, ifbPrefix)
	if !ok || !kernel.IsName(vethPrefix+hash) {
		return ""
	}
	return vethPrefix + hash
}

// bucket returns the request for a queue that keeps what l sends within limit. The
// library can give a bucket's size only as a time, which the kernel cuts to four
// seconds: at a low rate, less than one packet.
func bucket(l netlink.Link, limit config.Limit) []byte {
	// A packet larger than the bucket would never leave.
	burst := max(limit.Burst, 2*uint32(l.Attrs().MTU+frameHeader))
	params := nl.TcTbfQopt{
		Rate:  nl.TcRateSpec{Rate: uint32(min(limit.Rate, math.MaxUint32)), Linklayer: nl.LINKLAYER_ETHERNET},
		Limit: uint32(min(float64(burst)+max(float64(limit.Rate)*longestWait.Seconds(), 2*largestSend), math.MaxUint32)),
	}
	options := nlquery.Attrs{}.Put(nl.TCA_TBF_PARMS, params.Serialize()...).
		Put(nl.TCA_TBF_RATE64, nl.Uint64Attr(limit.Rate)...).PutNative(nl.TCA_TBF_BURST, burst)
	header := nl.TcMsg{Ifindex: int32(l.Attrs().Index), Handle: bucketHandle, Parent: netlink.HANDLE_ROOT}
	return nlquery.Attrs(header.Serialize()).PutText(nl.TCA_KIND, "tbf").Nest(nl.TCA_OPTIONS, options)
}

// limitOf reads back what bucket made of l's queue.
func (h *Host) limitOf(l netlink.Link) (config.Limit, error) {
	if l == nil {
		return config.Limit{}, nil
	}
	queues, err := nlquery.Whole(func() ([]netlink.Qdisc, error) { return h.nl.QdiscList(l) })
	if err != nil {
		return config.Limit{}, fmt.Errorf("list the queues of %s: %w", l.Attrs().Name, err)
	}
	for _, q := range queues {
		if tbf, ok := q.(*netlink.Tbf); ok && tbf.Handle == bucketHandle && tbf.Parent == netlink.HANDLE_ROOT {
			return config.Limit{Rate: tbf.Rate, Burst: uint32(float64(tbf.Buffer) * tick.Seconds() * float64(tbf.Rate))}, nil
		}
	}
	return config.Limit{}, nil
}

// explainShaping names the modules when the kernel does not know a link, a queue or a filter.
func explainShaping(err error, modules string) error {
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
		return cnierr.New(types.ErrPluginNotAvailable, "bandwidth: %w; it needs the kernel's %s, so install that or remove the limit", err, modules)
	}
	return err
}

func (h *Host) limit(l netlink.Link, limit config.Limit) error {
	refusals, err := h.raw.Try(nlquery.Request{Kind: unix.RTM_NEWQDISC, Flags: unix.NLM_F_ACK | unix.NLM_F_CREATE | unix.NLM_F_REPLACE, Body: bucket(l, limit)})
	if err = errors.Join(append(refusals, err)...); err != nil {
		return explainShaping(fmt.Errorf("limit %s: %w", l.Attrs().Name, err), "sch_tbf")
	}
	return nil
}

// limitEgress sends what arrives on a host veth through its ifb, whatever is left of either.
func (h *Host) limitEgress(veth netlink.Link, limit config.Limit) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.NumTxQueues, attrs.NumRxQueues = IFBName(veth.Attrs().Name), veth.Attrs().MTU, 1, 1
	if err := h.nl.LinkAdd(&netlink.Ifb{LinkAttrs: attrs}); err != nil && !errors.Is(err, unix.EEXIST) {
		return explainShaping(fmt.Errorf("create %s: %w", attrs.Name, err), "ifb")
	}
	ifb, err := h.nl.LinkByName(attrs.Name)
	if err != nil {
		return fmt.Errorf("look up %s: %w", attrs.Name, err)
	}
	// It never sends, so an address would only make it ask for routers in vain.
	if err := ipv6(attrs.Name, "disable_ipv6").set("1"); err != nil && !errors.Is(err, unix.EROFS) {
		return err
	}
	if err := errors.Join(h.limit(ifb, limit), h.change(ifb.Attrs().Index, true, nil)); err != nil {
		return err
	}
	if found, err := h.redirects(veth, ifb); found || err != nil {
		return err
	}
	index := veth.Attrs().Index
	ingress := &netlink.Ingress{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: ingressHandle, Parent: netlink.HANDLE_INGRESS}}
	err = h.nl.QdiscAdd(ingress)
	if errors.Is(err, unix.EEXIST) { // its filter may lead to an ifb that is gone
		err = errors.Join(h.nl.QdiscDel(ingress), h.nl.QdiscAdd(ingress))
	}
	if err == nil {
		err = h.nl.FilterAdd(&netlink.U32{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: ingressHandle, Priority: 1, Protocol: unix.ETH_P_ALL},
			Actions:     []netlink.Action{netlink.NewMirredAction(ifb.Attrs().Index)},
		})
	}
	if err != nil {
		return explainShaping(fmt.Errorf("lead %s to %s: %w", veth.Attrs().Name, attrs.Name, err), "sch_ingress, cls_u32 and act_mirred")
	}
	return nil
}

func (h *Host) redirects(veth, ifb netlink.Link) (bool, error) {
	filters, err := nlquery.Whole(func() ([]netlink.Filter, error) { return h.nl.FilterList(veth, ingressHandle) })
	if err != nil {
		return false, fmt.Errorf("list the filters of %s: %w", veth.Attrs().Name, err)
	}
	for _, f := range filters {
		if u32, ok := f.(*netlink.U32); ok && u32.RedirIndex == ifb.Attrs().Index {
			return true, nil
		}
	}
	return false, nil
}

// shape applies a container's limits to its new host veth.
func (h *Host) shape(veth netlink.Link, limits config.Bandwidth) error {
	if limits.Ingress.Rate != 0 {
		if err := h.limit(veth, limits.Ingress); err != nil {
			return err
		}
	}
	if limits.Egress.Rate != 0 {
		return h.limitEgress(veth, limits.Egress)
	}
	return nil
}

// verifyBandwidth checks r's limits.
func (h *Host) verifyBandwidth(r *kernel.Attachment, veth netlink.Link) ([]drift.Fault, error) {
	var faults []drift.Fault
	lacks := func(direction string, limit config.Limit, mend func(netlink.Link, config.Limit) error) {
		faults = append(faults, drift.Fault{
			Piece: drift.Link, Network: r.Network.Name, Mend: func() error { return mend(veth, limit) },
			Done: fmt.Sprintf("set the %s limit of %s", direction, r),
			Text: fmt.Sprintf("link %s of %s lacks its %s limit of %d bit/s", r.Name, r, direction, 8*limit.Rate),
		})
	}
	if want := r.Bandwidth.Ingress; want.Rate != 0 {
		have, err := h.limitOf(veth)
		if err != nil {
			return nil, err
		}
		if have.Rate != want.Rate {
			lacks("ingress", want, h.limit)
		}
	}
	want := r.Bandwidth.Egress
	if want.Rate == 0 {
		return faults, nil
	}
	ifb, err := h.Link(IFBName(r.Name))
	if err != nil {
		return nil, err
	}
	have, err := h.limitOf(ifb)
	whole := have.Rate == want.Rate && isUp(ifb)
	if whole {
		whole, err = h.redirects(veth, ifb)
	}
	if !whole {
		lacks("egress", want, h.limitEgress)
	}
	return faults, err
}
