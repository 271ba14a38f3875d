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
	/opt/cni/bin/gangway uninstall --keep-conflists
fi

# gangway leaves this undone where no systemd runs, as in the build of an image.
rm -f /etc/systemd/system/multi-user.target.wants/gangway-repair.service
