package ruleset

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"

	"github.com/gangway-cni/gangway/pkg/internal/kernel/nlquery"
)

// perTransaction keeps the replies to one transaction within the socket's default buffer.
const perTransaction = 64

// Delete takes rules or chains out of another program's table. Each of
// deletions queues a few. The first transaction that fails ends it.
func Delete(deletions ...func(*nftables.Conn) error) error {
	if len(deletions) == 0 {
		return nil
	}
	var socket *netlink.Conn
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(opened *netlink.Conn) error {
		socket = opened
		return nil
	}))
	if err != nil {
		return fmt.Errorf("connect to nftables: %w", err)
	}
	defer conn.CloseLasting() //nolint:errcheck // everything is written by then
	for some := range slices.Chunk(deletions, perTransaction) {
		err := socket.SetDeadline(time.Now().Add(nlquery.Timeout))
		for _, queue := range some {
			err = errors.Join(err, queue(conn))
		}
		if err == nil {
			err = conn.Flush()
		}
		if err != nil {
			return fmt.Errorf("write nftables: %w", err)
		}
	}
	return nil
}
