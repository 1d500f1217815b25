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

SHELL       := bash
.SHELLFLAGS := -o pipefail -c
.NOTPARALLEL:

.PHONY: build agent cross manual install packages package lint-packages deps prepare test test-local test-vm lint bench clean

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

# The tests need root. Anyone else gets it through sudo, with the same Go.
ifneq ($(shell id -u),0)
test test-local test-vm bench lint-packages:
	sudo env "PATH=$$PATH" $(foreach name,$(filter LANGBOX_TEST_%,$(.VARIABLES)),"$(name)=$($(name))") $(MAKE) $@
else
# Side by side: the VM keeps one core busy, and the others mostly wait.
test: deps build
	$(MAKE) test-vm > bin/test-vm.log 2>&1 & vm=$$!; \
	$(MAKE) test-local; here=$$?; wait $$vm; there=$$?; cat bin/test-vm.log; exit $$((here || there))

test-local: deps
	go test -race -count=1 -timeout 20m $$(go list ./... | grep -v /tests)
	cd tests && go test -race -count=1 -timeout 20m -v | grep --line-buffered -Ev '^(=== | +--- PASS)'

test-vm: deps
	go test -count=1 -timeout 20m -v ./tests/vm

lint-packages: deps packages
	packaging/check.sh

bench: deps
	go test ./tests -run '^$$' -bench 'Warm|Relay' -benchtime 2000x
	go test ./tests -run '^$$' -bench 'Cold|Download|E2B' -benchtime 32x
endif

deps:
	tests/deps.sh

# Everything slow that does not depend on our code, side by side.
prepare: deps
	tests/fixtures.sh rootfs & rootfs=$$!; tests/fixtures.sh guest & guest=$$!; tests/fixtures.sh linters & linters=$$!; \
	$(MAKE) $(LINT) $(NFPM) && wait $$rootfs && wait $$guest && wait $$linters

$(LINT):
	GOBIN=$(abspath .tools) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv .tools/golangci-lint $@

lint: $(LINT)
	@unformatted=$$(gofmt -l .); [ -z "$$unformatted" ] || { echo "run gofmt on: $$unformatted"; exit 1; }
	go vet -tags guest ./...
	$(LINT) run

clean:
	rm -rf bin dist .tools cmd/langbox/internal/agentbin/built/*/

.PHONY: stress fuzz

# The long form of the stress tests. See docs/stress.md.
stress: export LANGBOX_TEST_SEED     ?= $(shell date +%s)
stress: export LANGBOX_TEST_SESSIONS ?= 1000
stress: export LANGBOX_TEST_CALLS    ?= 100000
stress: export LANGBOX_TEST_FAULTS   ?= 135
stress: deps
	cd tests && $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$$PATH") go test -count=1 -timeout 0 -v -run '^TestStress'

# A count: when a time runs out, Go may fail a target with "context deadline exceeded".
FUZZTIME ?= 5000x
fuzz:
	git grep -Eo '^func Fuzz\w+' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		echo "$$target"; go test "./$${file%/*}" -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) || exit; \
	done
