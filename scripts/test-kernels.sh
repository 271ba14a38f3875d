#!/bin/bash
# Runs test binaries on Debian's kernels, under QEMU. The guest has no network
# device, sees this machine's /usr read-only, and starts with no module of
# networking loaded. `make test-kernels` builds the binaries and calls this.
#
#   test-kernels.sh VERSION                   fetches that kernel, such as 6.1
#   test-kernels.sh VERSION FOLDER COMMAND    boots it, and runs COMMAND in a copy of FOLDER
#
# Kernels are unpacked in ~/.cache/gangway/kernels. None is installed.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

die() {
	echo "$0: $*" >&2
	exit 1
}

case ${1:-} in
5.10) suite=bullseye ;;
6.1) suite=bookworm ;;
6.12) suite=trixie ;;
*) die "no kernel '${1:-}'; pick 5.10, 6.1 or 6.12" ;;
esac
[ "$(uname -m)" = x86_64 ] || die "the guest runs this machine's programs, so it must be x86-64"
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/kernels
kernel=$cache/$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# in_suite PROGRAM ARGUMENT...
# Runs a program of apt on the kernel's suite, apart from this machine's own lists.
in_suite() {
	"$1" -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$work/lists" \
		-o Dir::State::Status=/dev/null -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none \
		-o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false "${@:2}"
}

download() {
	local keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror image
	command -v apt-get >/dev/null || die "fetching Debian's kernels needs apt-get"
	[ -e $keyring ] || die "$keyring is missing; install debian-archive-keyring"
	# shellcheck disable=SC2016 # apt expands it
	mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
	echo "deb [signed-by=$keyring] ${mirror:-http://deb.debian.org/debian} $suite main" >"$work/sources.list"
	mkdir -p "$work/lists/partial"
	in_suite apt-get -qq update
	image=$(in_suite apt-cache depends linux-image-amd64 | sed -n 's/^ *Depends: \(linux-image-[0-9].*\)/\1/p')
	(cd "$work" && in_suite apt-get -qq download "$image" busybox-static)
}

# Leaves the kernel, the modules that the tests can use, and a busybox.
unpack() {
	local root=$work/root new=$kernel.new release
	mkdir "$root"
	dpkg-deb --extract "$work"/busybox-static_*.deb "$work/busybox"
	dpkg-deb --extract "$work"/linux-image-*.deb "$root"
	rm -rf "$new"
	mkdir -p "$new/modules"
	cp "$root"/boot/vmlinuz-* "$new/vmlinuz"
	cp "$(find "$work/busybox" -type f -path '*bin/busybox')" "$new"
	cd "$(find "$root" -type d -path '*/lib/modules')"
	release=$(echo *)
	find . -type f -regextype posix-extended \
		-regex '.*/(modules\.[a-z.]+|kernel/(net|lib|crypto|arch|fs/(9p|netfs|fscache)|drivers/virtio)/.*|kernel/drivers/net/[^/]+)' \
		-exec cp --parents -t "$new/modules" {} +
	cd "$new"
	# Under emulation, each compressed module would take a second to load.
	find modules -name '*.xz' -exec unxz {} +
	ln -s . lib
	depmod --basedir . "$release"
	# What the guest needs before it can see this machine's folders, in order.
	modprobe --dirname . --set-version "$release" --show-depends --all virtio_pci 9pnet_virtio 9p |
		sed -n 's|^insmod .*/lib/\(modules/[^ ]*\).*|\1|p' | awk '!seen[$0]++' >early
	cd /
	mv "$new" "$kernel"
}

mkdir -p "$cache"
exec 9>"$kernel.lock"
flock 9
if [ ! -d "$kernel" ]; then
	echo "Fetching Linux $1 from Debian $suite into $kernel" >&2
	download
	(unpack)
fi
exec 9>&-
[ $# -gt 1 ] || exit 0

initrd=$work/initrd
mkdir -p "$initrd/root/etc" "$work/out"
cp "$kernel/busybox" "$initrd/root"
cp "$(dirname "$0")/test-kernels-init.sh" "$initrd/init"
while read -r module; do
	cp "$kernel/$module" "$initrd"
	basename "$module"
done <"$kernel/early" >"$initrd/early"
for file in alternatives ld.so.cache protocols; do
	[ ! -e /etc/$file ] || cp -a /etc/$file "$initrd/root/etc"
done
cp -RL "$2" "$initrd/root/job"
echo "$3" >"$initrd/root/command"
(cd "$initrd" && find . | cpio --quiet --create --format newc --owner 0:0) >"$work/initrd.cpio"

# The guest's clock counts instructions, so that a busy machine trips no timeout
# in it.
timeout --foreground 30m qemu-system-x86_64 -nodefaults -nic none -display none -serial stdio -no-reboot \
	-accel tcg -icount shift=0 -cpu qemu64,+rdrand -m 768 -kernel "$kernel/vmlinuz" -initrd "$work/initrd.cpio" \
	-append 'console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off cryptomgr.notests no_timer_check random.trust_cpu=on' \
	-virtfs local,mount_tag=usr,path=/usr,readonly=on,security_model=none,multidevs=remap \
	-virtfs "local,mount_tag=kernel,path=$kernel,readonly=on,security_model=none" \
	-virtfs "local,mount_tag=out,path=$work/out,security_model=none" </dev/null
[ -s "$work/out/status" ] || die "Linux $1 stopped before the tests had ended"
exit "$(cat "$work/out/status")"
