VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
GOOS    ?= $(shell go env GOOS)
GOARCH  ?= $(shell go env GOARCH)
OUT     ?= bin/langbox

# Both keep text/template out, whose reflection stops the linker from dropping unused methods.
TAGS  := grpcnotrace,urfave_cli_no_template
BUILD := CGO_ENABLED=0 GOOS=$(GOOS) GOARCH=$(GOARCH) go build -trimpath -tags $(TAGS)
LINT  := .tools/golangci-lint-v2.15.0

.PHONY: build agent cross deps test test-local test-vm lint bench clean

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
	$(MAKE) build GOOS=darwin GOARCH=amd64 OUT=bin/langbox-darwin-amd64

clean:
	rm -rf bin .tools internal/agentbin/built/*/
