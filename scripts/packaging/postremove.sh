#!/bin/sh
set -e

if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
fi

# The removal left only conflists in the ledger, and gangway is gone. As it would,
# take away those that are unchanged, and put back what they replaced.
ledger=/var/lib/gangway
if [ "$1" = purge ] && [ -f $ledger/installed.json ]; then
	sed -n 's/^ *"\(\/.*\)": "\([0-9a-f]*\)",\{0,1\}$/\2 \1/p' $ledger/installed.json | while read -r sum path; do
		if [ ! -f "$path" ] || [ "$(sha256sum <"$path")" != "$sum  -" ]; then
			continue
		fi
		rm "$path"
		if [ -e "$ledger/originals$path" ] || [ -L "$ledger/originals$path" ]; then
			mv "$ledger/originals$path" "$path"
		fi
	done
	rm $ledger/installed.json
	find $ledger -type d -empty -delete
fi
