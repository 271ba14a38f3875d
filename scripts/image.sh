#!/bin/sh
# Builds the Kubernetes agent's image, for each of ARCHES, as the OCI archive
# named by its argument. It needs no Docker. One commit and one Go release
# always give the same bytes.
set -eu
cd "$(dirname "$0")/.."

out=${1:?is not given; run make image}
: "${VERSION:?is not set; run make image}"
VERSION=${VERSION#v}
arches=${ARCHES:-amd64 arm64 arm}
# No registry can have this name. A node would ask its own port 80 for one under
# localhost, and any pod can have that port.
image=${IMAGE:-gangway.invalid/gangway:$VERSION}
epoch=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 1)}
export CGO_ENABLED=0 LC_ALL=C TZ=UTC
umask 022

die() {
	echo "$0: $*" >&2
	exit 2
}

for arch in $arches; do
	case $arch in
	amd64 | arm64 | arm) ;;
	*) die "ARCHES holds \"$arch\"; choose among amd64, arm64 and arm" ;;
	esac
done
case ${image##*/} in *:*) ;; *) image=$image:$VERSION ;; esac
# kubelet reads a name with no registry as Docker Hub's, and would not find the imported image.
printf '%s\n' "$image" | grep -Eqx '(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9.-]+:[0-9]+)(/[a-z0-9][a-z0-9._-]*)+:[A-Za-z0-9_][A-Za-z0-9._-]*' ||
	die "IMAGE \"$image\" is no full name; write one such as registry.example.com/gangway:$VERSION"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/oci/blobs/sha256" "$(dirname "$out")"

# archive FOLDER MEMBER...
archive() {
	tar --create --format=gnu --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$epoch" --directory "$@"
}

digest() { sha256sum <"$1" | cut -d' ' -f1; }

# blob TYPE stores its input, and prints the members of its descriptor.
blob() {
	cat >"$work/blob.$1"
	sum=$(digest "$work/blob.$1")
	printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d' "$1" "$sum" "$(wc -c <"$work/blob.$1")"
	mv "$work/blob.$1" "$work/oci/blobs/sha256/$sum"
}

manifests=
for arch in $arches; do
	root=$work/$arch
	mkdir -p "$root/bin" "$root/opt/gangway"
	GOOS=linux GOARCH=$arch GOAMD64=v1 GOARM64=v8.0 GOARM=6 "${GO:-go}" build -trimpath -buildvcs=false -o "$root/opt/gangway" \
		-ldflags "-s -w -X github.com/gangway-cni/gangway/pkg/internal/version.Version=$VERSION" ./plugins/gangway ./plugins/gangway-agent
	cp LICENSE "$root/opt/gangway"
	# Called as gangway, the agent runs that command on the node.
	ln -s ../opt/gangway/gangway-agent "$root/bin/gangway"
	ln -s ../opt/gangway/gangway-agent "$root/bin/gangway-agent"
	chmod -R u=rwX,go=rX "$root"
	archive "$root" bin opt >"$work/layer"

	platform="\"os\":\"linux\",\"architecture\":\"$arch\""
	[ "$arch" != arm ] || platform="$platform,\"variant\":\"v6\""
	layer=$(gzip -n <"$work/layer" | blob layer.v1.tar+gzip)
	# PATH is also where the agent looks for the node's programs.
	config=$(blob config.v1+json <<-EOF
		{$platform,"rootfs":{"type":"layers","diff_ids":["sha256:$(digest "$work/layer")"]},
		"config":{"Entrypoint":["/bin/gangway-agent"],"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
		"Labels":{"org.opencontainers.image.title":"gangway","org.opencontainers.image.version":"$VERSION","org.opencontainers.image.licenses":"Apache-2.0"}}}
	EOF
	)
	manifest=$(echo "{\"schemaVersion\":2,\"mediaType\":\"application/vnd.oci.image.manifest.v1+json\",\"config\":{$config},\"layers\":[{$layer}]}" | blob manifest.v1+json)
	manifests="$manifests${manifests:+,}{$manifest,\"platform\":{$platform}}"
done

index_of() { echo "{\"schemaVersion\":2,\"mediaType\":\"application/vnd.oci.image.index.v1+json\",\"manifests\":[$1]}"; }
index=$(index_of "$manifests" | blob index.v1+json)
index_of "{$index,\"annotations\":{\"io.containerd.image.name\":\"$image\",\"org.opencontainers.image.ref.name\":\"$image\"}}" >"$work/oci/index.json"
echo '{"imageLayoutVersion":"1.0.0"}' >"$work/oci/oci-layout"
archive "$work/oci" blobs index.json oci-layout >"$work/image.tar"
mv "$work/image.tar" "$out"
echo "$out holds $image for $arches"
