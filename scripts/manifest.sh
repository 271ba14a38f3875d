#!/bin/sh
# Prints the Kubernetes manifest that the Helm chart gives with its default values.
set -eu
cd "$(dirname "$0")/.."

command -v helm >/dev/null || {
	echo "$0: helm is not on PATH; scripts/e2e-setup.sh fetches it" >&2
	exit 1
}
objects=$(helm template gangway conflist-examples/chart --namespace kube-system --kube-version 1.30.0)
echo "# A cluster's pod network and NetworkPolicy, for Kubernetes 1.30 and later. See docs/kubernetes.md."
echo "# \"make manifest\" writes this file from the Helm chart in conflist-examples/chart."
printf '%s\n' "$objects" | sed -e 1d -e '/^# Source: /d' -e '/^$/d'
