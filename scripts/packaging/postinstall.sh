#!/bin/sh
set -e

# Adds a loopback where there is none, and refreshes the copies that an earlier
# `install --drop-in` made.
/opt/cni/bin/gangway install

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
