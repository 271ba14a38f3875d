GO ?= go
MODULE := github.com/gangway-cni/gangway
VERSION ?= $(shell sed -n 's/^var Version = "\(.*\)"/\1/p' pkg/internal/version/version.go)
LDFLAGS := -s -w -X $(MODULE)/pkg/internal/version.Version=$(VERSION)
GOBUILD := CGO_ENABLED=0 $(GO) build -trimpath -buildvcs=false

.PHONY: build
build:
	$(GOBUILD) -ldflags '$(LDFLAGS)' -o bin/gangway ./plugins/gangway

# cnitool and the reference plugins, at the versions in go.mod.
.PHONY: reference
reference:
	$(GOBUILD) -ldflags '-s -w' -o .tools/reference/ $$($(GO) list tool | grep /containernetworking/)
