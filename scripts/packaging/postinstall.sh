#!/bin/sh
set -e

# In the build of an image no systemd runs, and gangway would enable nothing.
# dpkg names the earlier version in $2, and rpm counts the versions in $1.
case $1:${2:-} in
configure: | 1:)
	if [ ! -d /run/systemd/system ] && command -v systemctl >/dev/null; then
		systemctl enable gangway-repair.service || true
	fi
	;;
esac

# Adds a loopback where there is none, refreshes the copies that earlier installs
# made, and starts or restarts the watcher.
/opt/cni/bin/gangway install

if [ -d /run/systemd/system ]; then
	if systemctl --quiet is-active NetworkManager; then
		nmcli general reload conf || true
	fi
	if systemctl --quiet is-active systemd-networkd; then
		networkctl reload || true
	fi
fi
