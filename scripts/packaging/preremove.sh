#!/bin/sh
set -e

# dpkg says "remove" and rpm 0; anything else is part of an upgrade.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

unit() { [ -d /run/systemd/system ] && systemctl --quiet "$1" gangway-repair.service; }

# Left running, the service would write its state again.
stopped=
if unit is-active && unit stop; then
	stopped=1
fi

# This refuses, and so stops the removal, while containers are attached: without
# the plugin their runtime could not detach them.
if [ -x /opt/cni/bin/gangway ] && ! /opt/cni/bin/gangway uninstall; then
	[ -z "$stopped" ] || unit start
	exit 1
fi

unit disable || true
