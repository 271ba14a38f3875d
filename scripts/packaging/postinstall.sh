#!/bin/sh
set -e

# Adds a loopback where there is none, and refreshes the copies that an earlier
# `install --drop-in` made.
/opt/cni/bin/gangway install

# Release 0.1.0 kept network managers off its bridges by a pattern. A repair names
# them, which must come before the managers read their files again.
if ls /run/gangway/plan-*.json >/dev/null 2>&1; then
	/opt/cni/bin/gangway repair || true
fi

if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	systemctl try-restart gangway-repair.service || true
	if systemctl --quiet is-active NetworkManager; then
		nmcli general reload conf || true
	fi
	if systemctl --quiet is-active systemd-networkd; then
		networkctl reload || true
	fi
fi
