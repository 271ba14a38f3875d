#!/bin/sh
set -e

# dpkg says "remove" and rpm 0; anything else is part of an upgrade.
case $1 in
remove | 0) ;;
*) exit 0 ;;
esac

# rpm's unshare plugin gives scripts a network of their own, with no route. From there,
# uninstall would forget the host's rules and bridges, and leave them in place.
if [ -d /run/gangway ] && [ "$(readlink /proc/self/ns/net)" != "$(readlink /proc/1/ns/net)" ] && ! grep -qv ^Iface /proc/net/route; then
	echo "gangway: this script cannot reach the host's network; run \"gangway uninstall --keep-conflists\" first" >&2
	exit 1
fi

# This refuses, and so stops the removal, while containers are attached: without
# the plugin their runtime could not detach them.
if [ -x /opt/cni/bin/gangway ]; then
	/opt/cni/bin/gangway uninstall --keep-conflists
fi

# gangway leaves this undone where no systemd runs, as in the build of an image.
rm -f /etc/systemd/system/multi-user.target.wants/gangway-repair.service
