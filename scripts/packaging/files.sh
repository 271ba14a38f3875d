#!/bin/sh
# files.sh install|uninstall DESTDIR PREFIX CNI_BIN_DIR
# Copies what "make" built to below PREFIX, or removes it. nfpm.yaml has the same places.
set -eu
cd "$(dirname "$0")/../.."

action=$1 prefix=$2$3 plugins=$4
doc=$prefix/share/doc/gangway
unit=lib/systemd/system/gangway-repair.service
umask 022

# file MODE SOURCE TARGET
file() {
	if [ "$action" = install ]; then
		install -D -m "$1" "bin/$2" "$prefix/$3"
	else
		rm -f "$prefix/$3"
	fi
}

file 755 gangway bin/gangway
file 755 gangway-agent bin/gangway-agent
file 644 share/systemd/gangway-repair.service $unit
file 644 share/systemd/10-gangway.network lib/systemd/network/10-gangway.network
file 644 share/NetworkManager/10-gangway.conf lib/NetworkManager/conf.d/10-gangway.conf
file 644 share/completions/gangway.bash share/bash-completion/completions/gangway
file 644 share/completions/gangway.fish share/fish/vendor_completions.d/gangway.fish
file 644 share/completions/gangway.zsh share/zsh/site-functions/_gangway

# An earlier release may have had other pages.
rm -rf "$doc" "$prefix"/share/man/man1/gangway.1.gz "$prefix"/share/man/man1/gangway-*.1.gz
[ "$action" = install ] || exit 0

install -D -m 644 -t "$prefix/share/man/man1" bin/share/man/*
mkdir -p "$doc"
for name in LICENSE THIRD-PARTY-LICENSES README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md docs conflist-examples; do
	cp -R --no-preserve=mode "bin/share/$name" "$doc"
done
sed -i "s|^ExecStart=/opt/cni/bin/|ExecStart=$(printf %s "$plugins" | sed 's/[\\&|]/\\&/g')/|" "$prefix/$unit"
