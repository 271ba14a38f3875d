package link

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

// LoadBridgeNetfilter loads br_netfilter if the kernel lacks it, and leaves it off for
// every bridge that does not ask for it.
func LoadBridgeNetfilter() error {
	if HasBridgeNetfilter() {
		return nil
	}
	if err := ModprobeBridgeNetfilter(); err != nil {
		return fmt.Errorf("%w; policy needs it, so install the kernel's modules", err)
	}
	return errors.Join(filterAll4.set("0"), filterAll6.set("0"), Sysctl("bridge/bridge-nf-call-arptables").set("0"))
}

// ModprobeBridgeNetfilter loads br_netfilter if the kernel lacks it. The module starts with it on for every bridge.
func ModprobeBridgeNetfilter() error {
	if HasBridgeNetfilter() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if out, err := exec.CommandContext(ctx, "modprobe", "br_netfilter").CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe br_netfilter: %w: %s", err, strings.TrimSpace(string(out)))
	}
	return nil
}
