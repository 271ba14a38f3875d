#!/bin/sh
# Runs a command with the privilege to make namespaces: as it is if it has that
# already, else as root of a new user namespace, else through sudo.
#
# GANGWAY_PRIVILEGE=userns or sudo allows only that way of gaining it.
set -eu

if [ $# -eq 0 ]; then
	echo "usage: $0 COMMAND [ARGUMENT]..." >&2
	exit 2
fi
way=${GANGWAY_PRIVILEGE:-}
case $way in
'' | userns | sudo) ;;
*)
	echo "$0: GANGWAY_PRIVILEGE is \"$way\"; use userns or sudo" >&2
	exit 2
	;;
esac

# Some systems hand out user namespaces in which nothing is allowed, so try
# what a throwaway host needs.
works() {
	"$@" unshare --net --mount --pid --fork --mount-proc mount -n -t sysfs sysfs /sys 2>/dev/null
}

if works env; then
	exec "$@"
fi
if [ "$way" != sudo ] && works unshare --user --map-root-user; then
	exec unshare --user --map-root-user "$@"
fi
if [ "$way" != userns ] && command -v sudo >/dev/null && works sudo; then
	# sudo clears the environment; the tests need PATH and their own settings.
	for name in $(env | sed -n 's/^\(GANGWAY_[A-Z0-9_]*\)=.*/\1/p'); do
		set -- "$name=$(printenv "$name")" "$@"
	done
	exec sudo env "PATH=$PATH" "$@"
fi
echo "$0: no privilege to make network and mount namespaces; run as root (in a container, a privileged one), allow unprivileged user namespaces, or set up sudo" >&2
exit 1
