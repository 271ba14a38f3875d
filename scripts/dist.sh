#!/bin/sh
# Builds the release files: for each of ARCHES the static binaries as .tar.gz, .deb
# and .rpm, and their checksums. One commit and one Go release always give the
# same bytes.
set -eu
cd "$(dirname "$0")/.."

nfpm_version=v2.48.0
arches=${ARCHES:-amd64 arm64 arm}
dist=$PWD/dist
go=${GO:-go}
: "${VERSION:?is not set; run make dist}"
VERSION=${VERSION#v}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 1)}
export VERSION SOURCE_DATE_EPOCH CGO_ENABLED=0 LC_ALL=C TZ=UTC
umask 022

for arch in $arches; do
	case $arch in
	amd64 | arm64 | arm) ;;
	*)
		echo "$0: ARCHES holds \"$arch\"; choose among amd64, arm64 and arm" >&2
		exit 2
		;;
	esac
done

nfpm=${XDG_CACHE_HOME:-$HOME/.cache}/gangway/nfpm-$nfpm_version/nfpm
[ -x "$nfpm" ] || GOBIN=${nfpm%/*} "$go" install "github.com/goreleaser/nfpm/v2/cmd/nfpm@$nfpm_version"

mkdir -p "$dist"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# build FOLDER
build() {
	"$go" build -trimpath -buildvcs=false -o "$1/" \
		-ldflags "-s -w -X github.com/gangway-cni/gangway/pkg/internal/version.Version=$VERSION" ./plugins/gangway ./plugins/gangway-agent
}

stage=$work/stage
build "$work/native"
scripts/packaging/share.sh "$work/native" "$stage"
cp scripts/packaging/nfpm.yaml scripts/packaging/p*.sh scripts/packaging/debian/* "$work"
gzip -9n >"$work/changelog.gz" <<EOF
gangway ($(echo "$VERSION" | sed 's/-/~/')) unstable; urgency=medium

  * See /usr/share/doc/gangway/CHANGELOG.md.

 -- $(sed -n 's/^maintainer: //p' "$work/nfpm.yaml")  $(date -R -d "@$SOURCE_DATE_EPOCH")
EOF

files=
for arch in $arches; do
	name=gangway_${VERSION}_linux_$arch
	# ARMv6 code runs on every Raspberry Pi; the packages are labelled armhf and armv7hl.
	(export GOOS=linux GOARCH="$arch" GOAMD64=v1 GOARM64=v8.0 GOARM=6 && build "$stage")
	PACKAGE_ARCH=$arch
	[ "$arch" != arm ] || PACKAGE_ARCH=arm7
	export PACKAGE_ARCH

	chmod -R u=rwX,go=rX "$work"
	find "$work" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
	(
		cd "$stage"
		tar --create --format=gnu --sort=name --owner=0 --group=0 --numeric-owner \
			--use-compress-program='gzip -n' --file "$dist/$name.tar.gz" -- *
		for format in deb rpm; do
			"$nfpm" package --config ../nfpm.yaml --packager $format --target "$dist/$name.$format" >/dev/null
		done
	)
	files="$files $name.deb $name.rpm $name.tar.gz"
done

cd "$dist"
# shellcheck disable=SC2086 # The names hold no spaces.
sha256sum $files | tee "gangway_${VERSION}_checksums.txt"
