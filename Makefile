VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
GOOS    ?= $(shell go env GOOS)
GOARCH  ?= $(shell go env GOARCH)
OUT     ?= bin/langbox
PREFIX  ?= /usr/local

# These tags leave out text/template. Its use of reflection keeps the linker from dropping unused methods.
TAGS  := grpcnotrace,urfave_cli_no_template
BUILD := CGO_ENABLED=0 GOOS=$(GOOS) GOARCH=$(GOARCH) go build -trimpath -tags $(TAGS)

LINT_VERSION := v2.15.0
LINT         := .tools/golangci-lint-$(LINT_VERSION)
NFPM_VERSION := v2.48.0
NFPM         := .tools/nfpm-$(NFPM_VERSION)
PYTHON_LINT  := .tools/python

SHELL       := bash
.SHELLFLAGS := -o pipefail -c
.NOTPARALLEL:

.PHONY: build agent cross manual install packages package lint-packages deps prepare lint lint-python clean
.PHONY: test test-local test-vm test-linux510 test-arm64 test-ceiling test-servers test-compose test-kubernetes test-boxcheck test-programs test-release guest-kit bench stress fuzz

build: agent
	$(BUILD) -ldflags '-s -w -X main.version=$(VERSION)' -o $(OUT) ./cmd/langbox

# langbox embeds everything in built/, so agents for other architectures are removed first.
agent:
	find cmd/langbox/internal/agentbin/built -mindepth 1 -maxdepth 1 -type d ! -name $(GOARCH) -exec rm -r {} +
ifeq ($(GOOS),linux)
	$(BUILD) -ldflags '-s -w' -o cmd/langbox/internal/agentbin/built/$(GOARCH)/langbox-agent ./cmd/langbox-agent
endif

cross:
	$(MAKE) build GOOS=linux GOARCH=arm64 OUT=bin/langbox-linux-arm64
	$(MAKE) build GOOS=darwin GOARCH=arm64 OUT=bin/langbox-darwin-arm64

# The man page and the completions come from the program itself, built for this machine.
manual:
	mkdir -p bin/manual
	$(MAKE) build GOOS=$(shell go env GOHOSTOS) GOARCH=$(shell go env GOHOSTARCH) OUT=bin/langbox
	for format in man bash zsh fish; do bin/langbox manual $$format > bin/manual/$$format || exit; done

# put MODE TARGET writes standard input to TARGET under the prefix.
put = mkdir -p "$$(dirname "$(DESTDIR)$(PREFIX)/$2")" && rm -f "$(DESTDIR)$(PREFIX)/$2" && cat > "$(DESTDIR)$(PREFIX)/$2" && chmod $1 "$(DESTDIR)$(PREFIX)/$2"

install: manual build
	($(call put,755,bin/langbox)) < $(OUT)
	($(call put,644,share/langbox/hook/sitecustomize.py)) < daemon/hook/python/sitecustomize.py
	($(call put,644,share/man/man1/langbox.1)) < bin/manual/man
	($(call put,644,share/bash-completion/completions/langbox)) < bin/manual/bash
	($(call put,644,share/zsh/site-functions/_langbox)) < bin/manual/zsh
	($(call put,644,share/fish/vendor_completions.d/langbox.fish)) < bin/manual/fish
ifeq ($(GOOS),linux)
	($(call put,644,lib/sysusers.d/langbox.conf)) < packaging/sysusers.conf
	cd systemd/units && for unit in system/* user/*; do \
		[[ $$unit == user/* ]] && under=share || under=lib; \
		sed 's|/usr/bin/langbox|"$(PREFIX)/bin/langbox"|' $$unit | ($(call put,644,$$under/systemd/$$unit)) || exit; \
	done
endif

packages: manual
	rm -rf dist
	for arch in arm64 amd64; do $(MAKE) package GOOS=linux GOARCH=$$arch OUT=bin/langbox-linux-$$arch || exit; done

# Builds the packages of one architecture. Run `make manual` first.
DIST    ?= dist
FORMATS ?= deb rpm
package: build $(NFPM)
	packaging/build.sh $(NFPM) $(OUT) $(GOARCH) $(DIST) $(FORMATS)

$(NFPM):
	GOOS= GOARCH= GOBIN=$(abspath .tools) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
	mv .tools/nfpm $@

# Each set of flags compiles every dependency again, so the tests and linters use only two: the product's and the race detector's.
PLAIN := -trimpath -tags $(TAGS),guest
RACE  := -race -tags netgo,osusergo

# `make lint` runs vet, which would read every dependency once more here.
TEST := go test -vet=off -count=1

# The suite has no time limit. watch.sh stops it if it falls silent.
SUITE := ../watch.sh $(TEST) -timeout 0 -parallel 4 -v

CLUSTER := { ! command -v micromamba || tests/fixtures.sh kubernetes; }

SLOWEST := TestAPlainGoBuild|TestWithTheSystemCallsOfLinux510|TestConformanceForAnotherOwner|TestKubernetesAPI/500
SLOWEST := $(SLOWEST)|TestThousandSessions|TestAnImagesOwnAuthorities|TestDoctorSeesWhatBypasses|TestRouteFromPipx
SLOWEST := $(SLOWEST)|TestAKillThatFails|TestAContainersRootLeaves|TestATaskThatHasLostItsRecord

# The tests need root. Anyone else gets it through sudo, with the same Go.
ifneq ($(shell id -u),0)
test test-local test-vm test-linux510 test-arm64 test-ceiling test-servers test-compose test-kubernetes test-boxcheck test-programs test-release bench stress lint-packages:
	sudo env "PATH=$$PATH" $(foreach name,$(filter LANGBOX_TEST_%,$(.VARIABLES)),"$(name)=$($(name))") $(MAKE) $@
else
# Everything is built first, so that no test competes with the compiler. Then the two suites run side by side.
# The slowest tests are left to test-local and test-vm alone.
test: export LANGBOX_TEST_SKIP  ?= $(SLOWEST)
test: export LANGBOX_TEST_GUEST ?= TestGuestScope|TestGuestCeiling|TestGuestNetwork|TestLimitsThatCannotHold|TestLocalNever|TestPackaged
test: deps
	tests/fixtures.sh guest & guest=$$!; \
	(tests/fixtures.sh rootfs && tests/fixtures.sh debs && $(CLUSTER)) & rootfs=$$!; \
	$(MAKE) guest-kit && go build $(RACE) ./... && wait $$guest && wait $$rootfs
	(tests/vm/vmrun bin/guest 2>&1 | sed -u 's/^/vm: /') & vm=$$!; \
	$(MAKE) test-local; here=$$?; wait $$vm && exit $$here

test-local: deps
	$(TEST) $(RACE) $$(go list ./... | grep -v /tests)
	status=0; for suite in e2e stress; do \
		(cd tests/$$suite && $(SUITE) $(RACE) -skip "$$LANGBOX_TEST_SKIP") | \
			grep --line-buffered -Ev '^(=== | +--- PASS)' || status=1; \
	done; exit $$status
	cd tests/stress && LANGBOX_TEST_CALLS=50000 CGO_ENABLED=0 $(SUITE) $(PLAIN) -run '^TestStressOf(ManySessions|Output)$$' # these measure memory

test-vm: deps guest-kit
	tests/vm/vmrun bin/guest

# The conformance suite and the promises about mounts and quotas, on the oldest supported kernel.
# With two emulated processors this kernel can lock up.
test-linux510: export LANGBOX_TEST_VM    = linux510
test-linux510: export LANGBOX_TEST_VM_CPUS = 1
test-linux510: export LANGBOX_TEST_GUEST ?= TestGuestScopes|TestGuestNetwork|TestGuestProjectQuotas|TestMountsBelow|TestAJailOfRoot|TestConformance$$/builtin
test-linux510: test-vm

# Installs the arm64 package in an emulated guest, and runs the conformance suite there.
test-arm64: export LANGBOX_TEST_VM    = arm64
test-arm64: export LANGBOX_TEST_GUEST ?= TestConformance$$|TestPackaged/(^units|member|containerd)
test-arm64:
	tests/deps.sh qemu-system-arm kmod
	$(MAKE) guest-kit GOARCH=arm64
	tests/vm/vmrun bin/guest

# Overloads a VM with 1 GB, with the default settings.
test-ceiling: export LANGBOX_TEST_VM_MB = 1024
test-ceiling: export LANGBOX_TEST_GUEST ?= TestASmallMachine
test-ceiling: test-vm

# Installs and calls ten real MCP servers: here in a small cgroup, and then in a VM with 1 GB. It needs micromamba.
test-servers: export LANGBOX_TEST_VM_MB = 1024
test-servers: export LANGBOX_TEST_GUEST = TestTenRealServers
test-servers: deps guest-kit
	cp -a "$$(tests/fixtures.sh servers)" bin/guest/servers
	cd tests/e2e && LANGBOX_TEST_SERVERS=$(abspath bin/guest/servers) CGO_ENABLED=0 $(SUITE) $(PLAIN) -run $$LANGBOX_TEST_GUEST
	tests/vm/vmrun bin/guest

# Builds the container image, and follows the manual's two Compose sections in a VM with Docker. It needs micromamba.
test-compose: deps manual
	tests/deps.sh buildah jq
	rm -rf bin/compose
	tests/compose/image.sh bin/compose/docker
	cp -r tests/compose/{guest.sh,docker-compose.yaml,boxcheck.py} docs/install.md packaging/container bin/compose
	[[ -z $$LANGBOX_TEST_BOXCHECK ]] || cp -r "$$(dirname "$$LANGBOX_TEST_BOXCHECK")" bin/compose/boxcheck
	[[ -z $$LANGBOX_TEST_LANGBOT ]] || tests/compose/langbot.sh bin/compose
	printf %s "$$LANGBOX_TEST_GUEST" >bin/compose/pattern
	$(MAKE) -s package OUT=bin/compose/langbox DIST=bin/compose/deb FORMATS=deb PACKAGE_VERSION=1
	CGO_ENABLED=0 go test -vet=off $(PLAIN) -ldflags '-s -w' -c -o bin/compose/ ./tests/vm
	LANGBOX_TEST_VM=docker LANGBOX_TEST_VM_REBOOT=reset tests/vm/vmrun bin/compose

# Runs real pods on a node in a VM. It needs micromamba.
test-kubernetes: deps
	tests/fixtures.sh node && tests/fixtures.sh policies
	cd tests/e2e && LANGBOX_TEST_NODE=1 CGO_ENABLED=0 $(SUITE) $(PLAIN) -run "^TestKubernetesNode$$/$$LANGBOX_TEST_GUEST"

test-boxcheck: deps
	cd tests/e2e && CGO_ENABLED=0 $(SUITE) $(PLAIN) -run '^TestBoxcheck$$'

# Runs Chromium, LibreOffice and other large programs in every engine. Building their fixture needs micromamba, for uv.
test-programs: deps
	programs=$$(tests/fixtures.sh programs) && cd tests/e2e && LANGBOX_TEST_PROGRAMS=$$programs CGO_ENABLED=0 $(SUITE) $(PLAIN) -run '^TestLargePrograms$$'
	clients=$$(tests/fixtures.sh clients) && cd tests/e2e && LANGBOX_TEST_CLIENTS=$$clients CGO_ENABLED=0 $(SUITE) $(PLAIN) -run '^TestCommonClients$$'

# Checks that the last release's sessions are taken over.
RELEASE   ?= 964608b
TAKEOVERS := ^TestUpgrade$$|^TestLangBotUpgrades|^TestKubernetesAPI$$/^takeover$$|^TestATakenOverSandboxTrustsTheGatewayForNewHosts$$
test-release: export LANGBOX_TEST_RELEASE = $(abspath bin/release/bin/langbox)
test-release: deps
	rm -rf bin/release && mkdir -p bin/release && git archive $(RELEASE) | tar -x -C bin/release --anchored --exclude tests
	$(MAKE) -C bin/release build VERSION=$(RELEASE)
	cd tests/e2e && CGO_ENABLED=0 $(SUITE) $(PLAIN) -run '$(TAKEOVERS)'

lint-packages: deps packages
	packaging/check.sh

# The long form of the stress tests.
stress: export LANGBOX_TEST_SEED     ?= $(shell date +%s)
stress: export LANGBOX_TEST_SESSIONS ?= 1000
stress: export LANGBOX_TEST_CALLS    ?= 100000
stress: export LANGBOX_TEST_ROUNDS   ?= 15
stress: deps
	cd tests/stress && CGO_ENABLED=0 go test $(PLAIN) -count=1 -timeout 0 -v -run '^TestStress'

bench: deps
	tests/deps.sh bubblewrap
	go test ./tests/bench -run '^$$' -bench 'Warm|Relay' -benchtime 2000x
	go test ./tests/bench -run '^$$' -bench 'BenchmarkCold|Download|E2B' -benchtime 32x
	go test ./tests/bench -run '^$$' -bench 'Paced|Peers' -benchtime 12x
	go test ./tests/bench -run '^$$' -bench 'Server|Chats|Skill' -benchtime 24x
	go test ./tests/bench -run '^$$' -bench 'Packages|GatewayMemory' -benchtime 3x
endif

deps:
	tests/deps.sh

# What the VM runs: langbox, two versions of its packages, the tests, and nsjail if this machine has it.
guest-kit: manual
	rm -rf bin/guest
	install -D -t bin/guest tests/vm/guest.sh
	printf %s "$$LANGBOX_TEST_GUEST" >bin/guest/pattern
	printf %s "$$LANGBOX_TEST_ROUNDS" >bin/guest/rounds
	for version in 1 2; do $(MAKE) -s package OUT=bin/guest/langbox DIST=bin/guest/packages PACKAGE_VERSION=$$version || exit; done
	cp cmd/langbox/internal/agentbin/built/*/langbox-agent bin/guest
	CGO_ENABLED=0 GOARCH=$(GOARCH) go test -vet=off $(PLAIN) -ldflags '-s -w' -c -o bin/guest/ ./tests/...
	if [[ $(GOARCH) == amd64 ]] && nsjail=$$(command -v nsjail); then \
		cp "$$nsjail" bin/guest && install -D -t bin/guest/lib $$(ldd "$$nsjail" | awk '$$3 ~ "^/" { print $$3 }'); \
	fi
	chmod -R a+rX bin/guest

# Everything slow that does not depend on our code, side by side.
prepare: deps
	$(CLUSTER)
	tests/fixtures.sh rootfs & rootfs=$$!; tests/fixtures.sh guest & guest=$$!; tests/fixtures.sh linters & linters=$$!; \
	$(MAKE) $(LINT) $(NFPM) && wait $$rootfs && wait $$guest && wait $$linters

$(LINT):
	GOBIN=$(abspath .tools) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv .tools/golangci-lint $@

# .golangci.yml holds the source to 120 columns. Tests are held to that in the lines that changed after this commit.
LONG_TESTS := $(shell git log -1 --format=%h --diff-filter=A -- tests/harness/daemon.go)
lint: $(LINT)
	@unformatted=$$(gofmt -l .); [ -z "$$unformatted" ] || { echo "run gofmt on: $$unformatted"; exit 1; }
	CGO_ENABLED=0 go vet $(PLAIN) ./...
	CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath" $(LINT) run --build-tags $(TAGS)
	CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath" $(LINT) run --build-tags $(TAGS),guest \
		--no-config --enable-only lll --max-issues-per-linter 0 --max-same-issues 0 --new-from-rev $(LONG_TESTS)

$(PYTHON_LINT):
	micromamba create -qy -p $(abspath $@) -c conda-forge --override-channels ruff=0.16 mypy=2.3

# Both files have the same module name, so mypy reads one at a time.
lint-python: SHIPPED := daemon/hook/python/sitecustomize.py internal/gateway/sitecustomize.py
lint-python: $(PYTHON_LINT)
	$</bin/ruff check --no-cache --line-length 120 $(SHIPPED)
	$</bin/ruff format --no-cache --line-length 120 --diff $(SHIPPED)
	for file in $(SHIPPED); do $</bin/mypy --strict --cache-dir /dev/null $$file || exit; done

clean:
	rm -rf bin dist .tools cmd/langbox/internal/agentbin/built/*/

# A count: when a time runs out, Go may fail a target with "context deadline exceeded".
FUZZTIME ?= 5000x
fuzz:
	git grep -Eo '^func Fuzz\w+' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		echo "$$target"; go test "./$${file%/*}" -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) || exit; \
	done
