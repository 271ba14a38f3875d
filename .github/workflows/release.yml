name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
          cache: false
      - name: Check the version, and take its notes from the changelog
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "var Version = \"$version\"" pkg/internal/version/version.go
          awk -v version="$version" '$1 == "##" { on = $2 == version; next } on' CHANGELOG.md >"$RUNNER_TEMP/notes.md"
          grep -q . "$RUNNER_TEMP/notes.md"
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}:$version" >>"$GITHUB_ENV"
      - run: make dist image
      - name: Publish the image
        run: |
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy --all "oci-archive:dist/gangway_${GITHUB_REF_NAME#v}_image.tar" "docker://$IMAGE"
      - name: Publish the packages
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file "$RUNNER_TEMP/notes.md" dist/*
