VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
GOOS    ?= $(shell go env GOOS)
GOARCH  ?= $(shell go env GOARCH)
OUT     ?= bin/langbox

# Both keep text/template out, whose reflection stops the linker from dropping unused methods.
TAGS  := grpcnotrace,urfave_cli_no_template
BUILD := CGO_ENABLED=0 GOOS=$(GOOS) GOARCH=$(GOARCH) go build -trimpath -tags $(TAGS)

LINT_VERSION := v2.15.0
LINT         := .tools/golangci-lint-$(LINT_VERSION)

SHELL       := bash
.SHELLFLAGS := -o pipefail -c
.NOTPARALLEL:

.PHONY: build agent cross deps prepare test test-local test-vm lint bench clean

build: agent
	$(BUILD) -ldflags '-s -w -X main.version=$(VERSION)' -o $(OUT) ./cmd/langbox

# langbox embeds the agent, and no other architecture's.
agent:
	find internal/agentbin/built -mindepth 1 -maxdepth 1 -type d ! -name $(GOARCH) -exec rm -r {} +
ifeq ($(GOOS),linux)
	$(BUILD) -ldflags '-s -w' -o internal/agentbin/built/$(GOARCH)/langbox-agent ./cmd/langbox-agent
endif

cross:
	$(MAKE) build GOOS=linux GOARCH=arm64 OUT=bin/langbox-linux-arm64
	$(MAKE) build GOOS=darwin GOARCH=arm64 OUT=bin/langbox-darwin-arm64

# The tests need root. Anyone else gets it through sudo, with the same Go.
ifneq ($(shell id -u),0)
test test-local test-vm bench:
	sudo env "PATH=$$PATH" $(foreach name,$(filter LANGBOX_TEST_%,$(.VARIABLES)),"$(name)=$($(name))") $(MAKE) $@
else
test: test-local test-vm

test-local: deps
	go test -race -count=1 -timeout 20m $$(go list ./... | grep -v /tests)
	cd tests && go test -race -count=1 -timeout 20m -v | grep --line-buffered -Ev '^(=== | +--- PASS)'

test-vm: deps
	go test -count=1 -timeout 20m -v ./tests/vm

bench: deps
	go test ./tests -run '^$$' -bench 'Warm|Relay' -benchtime 2000x
	go test ./tests -run '^$$' -bench 'Cold|Download' -benchtime 32x
endif

deps:
	tests/deps.sh

# Everything slow that does not depend on our code, side by side.
prepare: deps
	tests/fixtures.sh rootfs & rootfs=$$!; tests/fixtures.sh guest & guest=$$!; $(MAKE) $(LINT) && wait $$rootfs && wait $$guest

$(LINT):
	GOBIN=$(abspath .tools) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv .tools/golangci-lint $@

lint: $(LINT)
	@unformatted=$$(gofmt -l .); [ -z "$$unformatted" ] || { echo "run gofmt on: $$unformatted"; exit 1; }
	go vet -tags guest ./...
	$(LINT) run

clean:
	rm -rf bin .tools internal/agentbin/built/*/
