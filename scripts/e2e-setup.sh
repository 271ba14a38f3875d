#!/bin/sh
# Fetches the programs that `make e2e` needs and PATH lacks, and prints the
# folder to add to PATH. Running it again fetches nothing.
#
# Programs from conda-forge go to a cache folder, GANGWAY_E2E_CACHE (by default
# ~/.cache/gangway/e2e). Debian packages are installed on this machine, except
# those with a service, which are unpacked there too so that none starts.
#
# ufw and firewalld are fetched only with --firewalls or GANGWAY_E2E_FIREWALLS=1.
# They too are only unpacked, so neither is ever switched on for this machine.
#
# With --bench it fetches what `make bench` needs instead.
set -eu

cache=${GANGWAY_E2E_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/gangway/e2e}
firewalls=${GANGWAY_E2E_FIREWALLS:-0}
for arg; do
	case $arg in
	--firewalls) firewalls=1 ;;
	--bench) bench=1 ;;
	*)
		echo "usage: $0 [--firewalls] [--bench]" >&2
		exit 2
		;;
	esac
done

mkdir -p "$cache/bin"
cache=$(cd "$cache" && pwd)
PATH=$PATH:/usr/sbin:/sbin:$cache/bin
# Standard output carries the folder's name and nothing else.
exec 3>&1 >&2
exec 9>"$cache/lock"
flock 9

have() { command -v "$1" >/dev/null; }

die() {
	echo "$0: $*"
	exit 1
}

# conda PACKAGE VERSION PROGRAM[=NAME]...
# Provides each program of the package, under NAME if one is given. A PROGRAM
# outside the package's bin is given by its path.
conda() {
	package=$1 version=$2
	shift 2
	prefix=$cache/$package-$version
	for program; do
		name=${program#*=} program=${program%=*}
		have "$name" && continue
		case $program in */*) ;; *) program=bin/$program ;; esac
		if [ ! -x "$prefix/$program" ]; then
			have micromamba || die "$name is not on PATH; put $package $version there under that name, or install micromamba to have it fetched"
			rm -rf "$prefix"
			micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$package=$version"
		fi
		ln -sf "$prefix/$program" "$cache/bin/$name"
	done
}

apt_update() {
	[ -n "${updated:-}" ] || apt-get -qq update
	updated=1
}

# debian PACKAGE PROGRAM
debian() {
	have "$2" || apt_install "$1" "$2 is not on PATH"
}

# python PACKAGE MODULE
python() {
	/usr/bin/python3 -c "import $2" 2>/dev/null || apt_install "$1" "Python has no module $2"
}

# apt_install PACKAGE REASON
apt_install() {
	have apt-get || die "$2; install this system's package for $1"
	[ "$(id -u)" = 0 ] || die "$2; run: sudo apt-get install $1"
	apt_update
	DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --yes --no-install-recommends "$1"
}

# from_suite SUITE PACKAGE SUFFIX PROGRAM...
# Provides each program of another Debian suite's package as PROGRAM-SUFFIX.
from_suite() {
	suite=$1 package=$2 suffix=$3
	folder=$cache/$package-$suite
	case $package in *,*) folder=$cache/$suffix-$suite ;; esac
	shift 3
	for program; do
		have "$program-$suffix" && continue
		"$(dirname "$0")/fetch-debian.sh" "$suite" "$package" "$folder" "$@"
		ln -sf "$folder/$program" "$cache/bin/$program-$suffix"
	done
}

# unpack PACKAGE[,PACKAGE]... PROGRAM...
# Provides programs from Debian packages without installing those.
unpack() {
	packages=$1 package=${1%%,*}
	shift
	prefix=$cache/$package
	for program; do
		have "$program" && continue
		have apt-get || die "$program is not on PATH; install this system's package for $package"
		if [ ! -d "$prefix" ]; then
			[ "$(id -u)" != 0 ] || apt_update
			rm -rf "$prefix.new"
			mkdir "$prefix.new"
			for name in $(echo "$packages" | tr , ' '); do
				(cd "$prefix.new" && apt-get -qq -o APT::Sandbox::User=root download "$name" && dpkg-deb --extract ./*.deb . && rm ./*.deb)
			done
			mv "$prefix.new" "$prefix"
		fi
		ln -sf "$(find "$prefix/usr" -type f -path "*bin/$program")" "$cache/bin/$program"
	done
}

conda kubernetes-server 1.34.3 kube-apiserver kube-controller-manager kube-scheduler
conda etcd 3.4.16 etcd
conda nomad 1.11.3 nomad=nomad-1.11
if [ -n "${bench:-}" ]; then
	"$(dirname "$0")/need.sh" curl
	conda netavark 1.17.2 lib/podman/netavark=netavark
else
	"$(dirname "$0")/need.sh" ip iptables nft curl git dpkg
	debian busybox-static busybox
	debian musl-tools musl-gcc
	debian lintian lintian

	conda nomad 1.6.3 nomad=nomad-1.6

	unpack containerd containerd containerd-shim-runc-v2 ctr
	unpack runc runc
	unpack prometheus promtool
	unpack docker.io dockerd docker docker-proxy
	unpack podman,conmon,libgpgme11,libassuan0,libsubid4,libdevmapper1.02.1,libglib2.0-0 podman conmon
	conda kubernetes-node 1.34.3 kubelet kube-proxy
	conda kubernetes-client 1.34.3 kubectl
	conda kubernetes-helm 4.2.0 helm

	for pair in bullseye=0.9.8 bookworm=1.0.6 trixie=1.1.3; do
		from_suite "${pair%=*}" nftables "${pair#*=}" nft
	done
	debian dbus-daemon dbus-daemon
	from_suite trixie network-manager trixie NetworkManager nmcli
	from_suite trixie systemd trixie systemd-networkd
	# A small Debian to boot. The tests find its root beside this program.
	from_suite trixie systemd,dbus,nftables,iptables,iproute2,dpkg,base-files,dash,coreutils,diffutils,findutils,grep,sed,libc-bin,util-linux boot systemd-analyze
fi

if [ "$firewalls" = 1 ]; then
	python python3-dbus dbus
	python python3-gi gi
	unpack firewalld,python3-firewall,python3-nftables firewalld firewall-cmd
	# firewalld 2 runs on its own suite's Python, and the tests find it beside that.
	from_suite trixie firewalld trixie python3.13
	unpack ufw ufw
fi

echo "$cache/bin" >&3
