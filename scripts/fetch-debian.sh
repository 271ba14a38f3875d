#!/bin/sh
# fetch-debian.sh SUITE PACKAGE[,PACKAGE]... FOLDER PROGRAM...
# Unpacks a package of a Debian suite, with its libraries, and makes FOLDER/PROGRAM
# run each program. It installs nothing, and running it again fetches nothing.
set -eu

suite=$1 package=$2 folder=$3
shift 3
[ ! -x "$folder/$1" ] || exit 0
command -v apt-get >/dev/null || {
	echo "$0: $package of Debian $suite can be fetched only with apt-get" >&2
	exit 1
}

rm -rf "$folder"
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
# shellcheck disable=SC2016 # apt expands it
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:-http://deb.debian.org/debian} $suite main" >"$folder/apt/sources.list"

# With no status file apt takes the system for empty, and fetches every library.
apt_get() {
	apt-get -qq -o Dir::Etc::sourcelist="$folder/apt/sources.list" -o Dir::Etc::sourceparts=- \
		-o Dir::State::lists="$folder/apt/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt" \
		-o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -o Acquire::Languages=none "$@"
}
apt_get update
# shellcheck disable=SC2046 # one word for each package
apt_get install --yes --download-only --no-install-recommends $(echo "$package" | tr , ' ')
for deb in "$folder"/apt/archives/*.deb; do
	dpkg-deb --extract "$deb" "$folder/root"
done
rm -rf "$folder/apt"

loader=$(find "$folder/root" -path '*-linux-gnu*/ld-linux*' | sed -n 1p)
libraries=$(find "$folder/root" -type d -path '*/lib/*-linux-gnu*' -prune | tr '\n' :)
# systemd keeps a library in a folder of its own.
libraries=$libraries$(find "$folder/root" -type d -path '*-linux-gnu*/systemd' -prune | tr '\n' :)
for program; do
	path=$(find "$folder/root/usr" -type f -perm -u+x -name "$program" ! -path '*/share/*')
	printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' "$loader" "${libraries%:}" "$path" >"$folder/$program"
	chmod +x "$folder/$program"
done
