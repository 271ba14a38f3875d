#!/bin/sh
# Installs the system packages of those of the named programs that are missing.
set -eu

PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

have() { command -v "$1" >/dev/null; }

die() {
	echo "$0: $*" >&2
	exit 1
}

manager=
for candidate in apt-get dnf pacman apk; do
	if have $candidate; then
		manager=$candidate
		break
	fi
done

package() {
	case $manager:$1 in
	*:ufw | *:firewalld) die "installing $1 can switch it on; install it yourself" ;;
	dnf:ip | dnf:ss | dnf:bridge) echo iproute ;;
	dnf:tc) echo iproute-tc ;;
	*:ip | *:ss | *:bridge | *:tc) echo iproute2 ;;
	*:nft) echo nftables ;;
	apt-get:dnsmasq) echo dnsmasq-base ;; # the program with no service
	dnf:iptables) echo iptables-nft ;;
	dnf:iptables-legacy | apk:iptables-legacy) echo iptables-legacy ;;
	*:iptables-legacy) echo iptables ;;
	apt-get:conntrack) echo conntrack ;;
	*:conntrack) echo conntrack-tools ;;
	*:unshare | *:nsenter | *:setpriv) echo util-linux ;;
	apt-get:sysctl) echo procps ;;
	*:sysctl) echo procps-ng ;;
	apt-get:qemu-system-x86_64) echo qemu-system-x86 ;;
	apt-get:unxz) echo xz-utils ;;
	*:depmod) echo kmod ;;
	dnf:shellcheck) echo ShellCheck ;;
	*) echo "$1" ;;
	esac
}

missing=
packages=
for program; do
	have "$program" && continue
	missing="$missing $program"
	packages="$packages $(package "$program")"
done
[ -n "$missing" ] || exit 0
[ -n "$manager" ] || die "missing:$missing; install with this system's package manager"

sudo=
if [ "$(id -u)" -ne 0 ]; then
	have sudo || die "missing:$missing; as root, install:$packages"
	sudo=sudo
fi

echo "Missing:$missing. Installing with $manager:$packages" >&2
# shellcheck disable=SC2086 # one word for each package
set -- $packages
case $manager in
apt-get)
	# One unreachable source fails the update, though the others may do.
	$sudo apt-get -qq update || true
	$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@"
	;;
dnf) $sudo dnf -q -y install "$@" ;;
pacman) $sudo pacman -S --needed --noconfirm "$@" ;;
apk) $sudo apk add -q "$@" ;;
esac >&2
for program in $missing; do
	have "$program" || die "$program is still missing; install it and try again"
done
