#!/bin/sh
set -e

# dpkg says "remove" and rpm 0; anything else is part of an upgrade.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

# This refuses, and so stops the removal, while containers are attached: without
# the plugin their runtime could not detach them.
if [ -x /opt/cni/bin/gangway ]; then
	/opt/cni/bin/gangway uninstall
fi

if [ -d /run/systemd/system ]; then
	systemctl disable --now gangway-repair.service || true
fi
