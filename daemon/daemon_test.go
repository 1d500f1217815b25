//go:build linux

package daemon

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"testing"

	"langbox/daemon/service"
	"langbox/internal/expect"
	"langbox/rpc/wire"
)

// newOptions describes a daemon that has no backend to use, so that it touches nothing outside its directory.
func newOptions(t *testing.T) *Options {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("CONTAINERD_ADDRESS", dir+"/containerd.sock")
	t.Setenv("LANGBOT_BOX_CONFIG", `{"enabled": false}`)
	t.Setenv("LANGBOT_BOX_CONTROL_TOKEN", strings.Repeat("t", 32))
	t.Setenv("LANGBOT_BOX_TRUSTED_INSTANCE_UUID", "instance")
	const operator = "containerd: {docker_socket: ''}\npackages: {cache_mb: 0}"
	expect.NoError(t, os.WriteFile(dir+"/operator.yaml", []byte(operator), 0o600))

	return &Options{
		StateDir: dir + "/state", OperatorFile: dir + "/operator.yaml", Socket: dir + "/socket", Host: "127.0.0.1",
		Log:          slog.New(slog.NewTextHandler(t.Output(), nil)),
		InstallAgent: func(path string) error { return os.WriteFile(path, nil, 0o500) },
	}
}

// askThroughBridge sends one request as LangBot does, and then ends the input.
func askThroughBridge(t *testing.T, o Options) {
	requests, toBridge := io.Pipe()
	fromBridge, replies := io.Pipe()
	defer replies.Close()
	o.Stdin, o.Stdout = requests, replies
	ended := make(chan error, 1)
	go func() { ended <- Bridge(t.Context(), &o) }()

	peer := &wire.Peer{Transport: wire.Stdio(fromBridge, toBridge), Log: slog.New(slog.DiscardHandler)}
	go func() { _ = peer.Serve(t.Context()) }()
	var backend struct{ Error string }
	expect.NoError(t, peer.Call(t.Context(), "box_get_backend_info", nil, struct{}{}, &backend))
	expect.Mentions(t, backend.Error, "box.enabled is false")

	expect.NoError(t, toBridge.Close())
	expect.NoError(t, <-ended)
}

func TestADaemonServesABridgeUntilItsContextEnds(t *testing.T) {
	o := newOptions(t)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- Serve(ctx, o) }()
	socket := service.FindSocket(o.Socket)
	expect.Eventually(t, "the service answers", func() bool {
		_, err := socket.Sessions(ctx, true)
		return err == nil
	})

	askThroughBridge(t, *o)
	expect.Mentions(t, socket.Kill(ctx, "nothing", ""), "no sandbox, session or MCP server is called")
	stop()
	expect.NoError(t, <-ended)
	_, err := socket.Sessions(t.Context(), false)
	expect.Mentions(t, err, service.ErrAbsent.Error())
}

func TestABridgeWithNoServiceLeavesNoRun(t *testing.T) {
	o := newOptions(t)
	askThroughBridge(t, *o)
	runs, err := os.ReadDir(o.StateDir + "/runs")
	expect.NoError(t, err)
	expect.Equal(t, "the runs", fmt.Sprint(runs), "[]")
}

func TestAMistakeInTheOperatorsFileIsAnError(t *testing.T) {
	o := newOptions(t)
	expect.NoError(t, os.WriteFile(o.OperatorFile, []byte("\nmax: {sesions: 1}"), 0o600))
	expect.Mentions(t, Serve(t.Context(), o), "line 2", "sesions")
}
