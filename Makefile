GO ?= go
MODULE := github.com/gangway-cni/gangway
VERSION ?= $(shell sed -n 's/^var Version = "\(.*\)"/\1/p' pkg/internal/version/version.go)
LDFLAGS := -s -w -X $(MODULE)/pkg/internal/version.Version=$(VERSION)
GOBUILD := CGO_ENABLED=0 $(GO) build -trimpath -buildvcs=false

# What "make install" installs.
.PHONY: all
all: bin/gangway bin/gangway-agent bin/share

.PHONY: build
build:
	$(GOBUILD) -ldflags '$(LDFLAGS)' -o bin/gangway ./plugins/gangway

PREFIX ?= /usr/local
CNI_BIN_DIR ?= /opt/cni/bin

# Built only if out of date, so that "make && sudo make install" needs no Go for root.
SOURCES := go.mod go.sum $(shell find pkg plugins -type f ! -name '*_test.go')
bin/gangway bin/gangway-agent: $(SOURCES)
	$(GOBUILD) -ldflags '$(LDFLAGS)' -o $@ ./plugins/$(@F) && touch $@

bin/share: $(SOURCES) README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md $(shell find docs conflist-examples scripts/packaging -type f) | bin/gangway bin/gangway-agent
	GO='$(GO)' VERSION='$(VERSION)' scripts/packaging/share.sh bin $@

# With DESTDIR the same files are staged, and "gangway install" is left for the target to run.
.PHONY: install
install: all
	scripts/packaging/files.sh install '$(DESTDIR)' '$(PREFIX)' '$(CNI_BIN_DIR)'
ifdef DESTDIR
	install -D bin/gangway '$(DESTDIR)$(CNI_BIN_DIR)/gangway'
else
	bin/gangway install $(if $(filter file,$(origin CNI_BIN_DIR)),,--dir '$(CNI_BIN_DIR)') $(INSTALL_FLAGS)
endif

.PHONY: uninstall
uninstall:
	'$(PREFIX)/bin/gangway' uninstall
	scripts/packaging/files.sh uninstall '' '$(PREFIX)' '$(CNI_BIN_DIR)'

# Tarballs and packages in dist/. For example: make dist ARCHES=amd64
.PHONY: dist
dist:
	GO='$(GO)' VERSION='$(VERSION)' ARCHES='$(ARCHES)' scripts/dist.sh

# The Kubernetes agent, which installs the plugin that lies beside it.
.PHONY: agent
agent: build
	$(GOBUILD) -ldflags '$(LDFLAGS)' -o bin/gangway-agent ./plugins/gangway-agent

# The agent's image. For example: make image ARCHES=amd64 IMAGE=registry.example.com/gangway
.PHONY: image
image:
	GO='$(GO)' VERSION='$(VERSION)' ARCHES='$(ARCHES)' IMAGE='$(IMAGE)' scripts/image.sh 'dist/gangway_$(VERSION:v%=%)_image.tar'

# The Kubernetes manifest, from the Helm chart. It needs helm.
.PHONY: manifest
manifest:
	sed -i -E 's/^(version|appVersion): .*/\1: $(VERSION:v%=%)/' conflist-examples/chart/Chart.yaml
	manifest=$$(scripts/manifest.sh) && printf '%s\n' "$$manifest" >conflist-examples/kubernetes-daemonset.yaml

# The image for this machine, and one to upgrade to.
.PHONY: test-images
test-images:
	export GO='$(GO)' ARCHES="$$($(GO) env GOARCH)" IMAGE= && \
		VERSION='$(VERSION)' scripts/image.sh .tools/image.tar && VERSION='$(VERSION)-next' scripts/image.sh .tools/image-next.tar

# Nomad sends CHECK only if the bridge plugin knows its version.
REFERENCE_VERSION = -X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion=$(shell $(GO) list -m -f '{{.Version}}' github.com/containernetworking/plugins)

# cnitool and the reference plugins, at the versions in go.mod.
.PHONY: reference
reference:
	$(GOBUILD) -ldflags '-s -w $(REFERENCE_VERSION)' -o .tools/reference/ $$($(GO) list tool | grep /containernetworking/)

# The earlier releases, built from the repository's history.
RELEASE_0.1.0 := 05d9dea97caf466793e47ece60a87fa8f4b3a0e5
RELEASE_0.2.0 := ee9a95ff82a2c08d254f0a7b397aab9b169a69f4
.PHONY: released
released: .tools/released/0.1.0/gangway .tools/released/0.2.0/gangway .tools/released/0.2.0/gangway-agent
.tools/released/%/gangway:
	$(BUILD_RELEASED)
.tools/released/%/gangway-agent:
	$(BUILD_RELEASED)
define BUILD_RELEASED
	@git cat-file -e $(RELEASE_$*) 2>/dev/null || { \
		echo "gangway $* is built from commit $(RELEASE_$*), which this checkout lacks." >&2; \
		echo "Use a full clone, or run: git fetch --unshallow" >&2; exit 1; }
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && git archive $(RELEASE_$*) | tar -x -C "$$source" && \
		cd "$$source" && $(GOBUILD) -ldflags '-s -w' -o '$(CURDIR)/$@' ./plugins/$(@F)
endef

# In a user namespace a netlink message cannot outgrow net.core.wmem_max, and the
# test of 10,000 ports sends a large one. Where the limit is low, tests use sudo.
GANGWAY_PRIVILEGE ?= $(shell [ "$$(cat /proc/sys/net/core/wmem_max)" -ge 1048576 ] || ! command -v sudo >/dev/null || echo sudo)
AS_ROOT_ENV = GANGWAY_PRIVILEGE=$(GANGWAY_PRIVILEGE)

# Tests build as the user and only run as root, so root owns nothing afterwards.
# For example: make test TESTFLAGS='-run UDP -v'
# They are compiled as the programs are, which saves compiling everything twice. make lint runs vet.
GOTEST = $(AS_ROOT_ENV) GANGWAY_TEST_PREBUILT=1 CGO_ENABLED=$(if $(filter -race,$(TESTFLAGS)),1,0) \
	$(GO) test -trimpath -vet=off -count=1 -exec "'$(CURDIR)/scripts/as-root.sh'"

.PHONY: test-setup
test-setup: build reference
	@scripts/need.sh unshare nsenter setpriv sysctl ip tc nft iptables iptables-legacy conntrack socat strace dnsmasq
	@$(AS_ROOT_ENV) scripts/as-root.sh true

# The tests mostly wait for the kernel, so more of them run at once than there are cores.
.PHONY: test
test: test-setup
	$(GOTEST) -timeout 30m -parallel 8 ./... $(TESTFLAGS)

# Upgrades from each earlier release, with containers running. It needs a full clone.
.PHONY: test-upgrade
test-upgrade: test-setup released agent
	$(GOTEST) -tags upgrade -parallel 8 ./test -run '^TestUpgrade' $(TESTFLAGS)
	programs=$$(scripts/e2e-setup.sh) && \
		PATH="$$PATH:$$programs" $(GOTEST) -tags e2e,upgrade ./test/e2e -run '^TestUpgrade' $(TESTFLAGS)

# Real Nomad, Kubernetes, firewalls and packages. For example: make e2e TESTFLAGS='-run Nomad'
.PHONY: e2e
e2e: test-setup agent test-images
	programs=$$(scripts/e2e-setup.sh) && \
		PATH="$$PATH:$$programs" $(GOTEST) -tags e2e -timeout 30m -parallel 4 ./test/e2e $(TESTFLAGS) && \
		PATH="$$PATH:$$programs" $(GOTEST) -tags e2e ./test $(TESTFLAGS) -run '^TestModelOfClusterPolicy$$'

# NetworkPolicy against cyclonus's truth tables. For example: make conformance TESTFLAGS='-include named-port'
.PHONY: conformance
conformance: test-setup test-images
	cd test/conformance && $(GOBUILD) -ldflags '-s -w' -o '$(CURDIR)/.tools/conformance/' ./...
	programs=$$(scripts/e2e-setup.sh) && cd test/e2e && \
		PATH="$$PATH:$$programs" $(GOTEST) -tags e2e,conformance -timeout 1h -v -run '^TestConformance$$' $(TESTFLAGS)

# Debian's kernels, under QEMU. For example: make test-kernels KERNELS=6.12
# Two tests each need a boot in which no module is loaded yet. The policy test
# loads br_netfilter, so it comes last in its boot.
KERNELS ?= 5.10 6.1 6.12
KERNEL_TESTS ?= ^Test(VLAN|LockedPortIsMended)
GUEST := .tools/guest
.PHONY: test-kernels
test-kernels: test-setup
	@scripts/need.sh qemu-system-x86_64 depmod cpio unxz
	rm -rf $(GUEST) && mkdir -p $(GUEST) && cp --parents go.mod bin/gangway .tools/reference/bridge .tools/reference/host-local $(GUEST)
	CGO_ENABLED=0 $(GO) test -c -tags kernels -ldflags '-s -w' -o $(GUEST)/ ./test ./test/kernels
	for kernel in $(KERNELS); do \
		scripts/test-kernels.sh $$kernel $(GUEST) './kernels.test -test.v -test.run "Missing|Policy"' && \
		scripts/test-kernels.sh $$kernel $(GUEST) './kernels.test -test.v -test.run Cold; ./kernels.test -test.v -test.skip "Missing|Policy|Cold"; ./test.test -test.v -test.run "$(KERNEL_TESTS)"' || exit; \
	done

# gangway beside its peers, for docs/performance.md.
.PHONY: bench
bench: agent test-images bench-setup
	$(BENCH) -chart '$(CURDIR)/docs/add-time.svg' $(TESTFLAGS)

# Some of the plugin's rows, with no agent or image to build. For example: make bench-quick ROWS=OnePort TESTFLAGS='-rounds 100'
ROWS ?= OnePort|LastRelease|Footprint
.PHONY: bench-quick
bench-quick: bench-setup
	$(BENCH) -run '$(ROWS)' -rounds 15 $(TESTFLAGS)

.PHONY: bench-setup
bench-setup: test-setup .tools/released/0.2.0/gangway
	@scripts/need.sh time prlimit
BENCH = programs=$$(scripts/e2e-setup.sh --bench) && cd test/bench && PATH="$$PATH:$$programs" $(GOTEST) -tags bench -timeout 60m

# The model test at length, and 1,000 kills each of ADD and DEL. For example: make soak SEED=7
SEED ?= 100
.PHONY: soak
soak: test-setup
	$(GOTEST) -timeout 3h -parallel 4 ./test -v -run '^Test(Model|Killed)' -seed $(SEED) -runs 10 -hosts 500 -steps 150 -kills 1000 -stride 1 $(TESTFLAGS)

.PHONY: demo
demo: build reference
	@scripts/need.sh unshare ip iptables socat
	@scripts/demo.sh

GOLANGCI_VERSION := v2.15.0
GOLANGCI ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gangway/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint

$(GOLANGCI):
	@echo "Installing golangci-lint $(GOLANGCI_VERSION) in $(@D)"
	GOBIN='$(@D)' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

.PHONY: lint
lint: $(GOLANGCI)
	@scripts/need.sh shellcheck
	$(GOLANGCI) run ./...
	$(GO) vet -tags e2e,bench,kernels,conformance,upgrade ./...
	shellcheck .ci/run $$(find scripts test -name '*.sh')

.PHONY: clean
clean:
	rm -rf bin dist .tools
