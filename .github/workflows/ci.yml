name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade tests build earlier releases
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba
          init-shell: none
      - run: sudo modprobe br_netfilter
      # The tests unpack Debian's packages, so they run on Debian. /tmp is a volume
      # because they lay overlays on it.
      - name: .ci/run
        run: |
          docker run --rm --init --privileged --cgroupns=host --env GOTOOLCHAIN=auto \
            --volume /tmp --volume "$PWD:/src:ro" --volume "$RUNNER_TEMP/micromamba:/usr/local/bin/micromamba:ro" \
            golang:1.26-bookworm sh -ec 'cp -R /src /gangway; /gangway/.ci/run'
