#!/bin/sh
# share.sh PROGRAMS FOLDER
# Fills FOLDER with all that is installed beside the programs, laid out as in the
# tarball. PROGRAMS holds a gangway and a gangway-agent that run on this machine.
set -eu
cd "$(dirname "$0")/../.."

programs=$1 out=$2.new
go=${GO:-go}
export CGO_ENABLED=0 LC_ALL=C

rm -rf "$out"
mkdir -p "$out/systemd" "$out/NetworkManager" "$out/completions" "$out/man"
cp -R LICENSE README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md docs conflist-examples "$out"
cp pkg/internal/ops/install/gangway-repair.service scripts/packaging/10-gangway.network "$out/systemd"
cp scripts/packaging/10-gangway.conf "$out/NetworkManager"
for shell in bash fish zsh; do
	"$programs/gangway" completion $shell >"$out/completions/gangway.$shell"
done
"$go" run -trimpath ./scripts/packaging/man "$programs/gangway-agent" "$out/man"
gzip -9n "$out"/man/*

# licences NAME FOLDER
licences() {
	found=
	for file in "$2"/LICEN[CS]E* "$2"/COPYING* "$2"/NOTICE* "$2"/PATENTS*; do
		[ -f "$file" ] || continue
		found=1
		printf '\n==== %s: %s ====\n\n' "$1" "${file##*/}"
		cat "$file"
	done
	[ -n "$found" ] || {
		echo "$0: $1 has no licence file in $2" >&2
		exit 1
	}
}

modules=$("$go" list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}} {{.Dir}}{{end}}{{end}}' ./plugins/...)
{
	echo "gangway and gangway-agent contain the Go standard library and the modules below."
	# Distributions take Go's own LICENSE out of GOROOT. golang.org/x/sys has the same text.
	licences Go "$("$go" list -m -f '{{.Dir}}' golang.org/x/sys)"
	echo "$modules" | sort -u | while read -r module folder; do
		licences "$module" "$folder"
	done
} >"$out/THIRD-PARTY-LICENSES"

rm -rf "$2"
mv "$out" "$2"
