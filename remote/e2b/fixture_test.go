//go:build linux

package e2b

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/statedir"
	"langbox/remote/e2btest"
)

// Requests, as the fake names them.
const (
	creates  = "POST /sandboxes"
	commands = "Start as user"
	scripts  = "Start as root"
	uploads  = "POST /files"
)

// A fixture is a backend on the fake, and one sandbox, which starts on first use.
type fixture struct {
	testing.TB
	*e2btest.Service
	backend   *Backend
	shape     *box.Shape
	binds     []box.Bind
	workspace string
	sandbox   box.Sandbox
}

func newBackend(tb testing.TB, site box.Site, stateDir string) *Backend {
	state, err := statedir.Open(stateDir)
	expect.NoError(tb, err)
	backend := New(site, state, slog.New(slog.DiscardHandler))
	tb.Cleanup(func() { expect.NoError(tb, backend.Close(context.Background())) })
	return backend
}

func newFixture(tb testing.TB) *fixture {
	if os.Geteuid() != 0 {
		tb.Skip("the fake for E2B needs root")
	}
	f := &fixture{TB: tb, Service: e2btest.Start(tb), workspace: tb.TempDir()}
	f.backend = newBackend(tb, f.Site(), tb.TempDir())
	f.shape = &box.Shape{ID: "shape", Dir: tb.TempDir(), Owner: box.CurrentUser(), Image: box.DefaultImage,
		Network: box.NetworkOff}
	f.bind(f.workspace, box.WorkspacePath, false)
	return f
}

func (f *fixture) bind(source, target string, readOnly bool) {
	file, err := os.Open(source)
	expect.NoError(f, err)
	f.Cleanup(func() { _ = file.Close() })
	f.binds = append(f.binds, box.Bind{Source: file, Target: target, ReadOnly: readOnly})
}

// asRoot runs a script beside the sandbox's commands, with no sync.
func (f *fixture) asRoot(script string) {
	f.Helper()
	f.box()
	var running instance
	_, err := f.backend.control.call(f.Context(), http.MethodGet, instancePath(f.Sandboxes()[0].ID), nil, &running)
	expect.NoError(f, err)
	envd, err := f.backend.envdOf(running)
	expect.NoError(f, err)
	expect.NoError(f, envd.script(f.Context(), nil, script))
}

// create takes the runtime's steps for a new session.
func (f *fixture) create(ctx context.Context) (box.Sandbox, error) {
	sandbox, err := f.backend.Prepare(ctx, f.shape)
	if err != nil {
		return nil, err
	}
	if err := sandbox.Attach(ctx, &box.Session{Binds: f.binds}); err != nil {
		return nil, errors.Join(err, sandbox.Destroy(ctx))
	}
	return sandbox, nil
}

func (f *fixture) box() box.Sandbox {
	f.Helper()
	if f.sandbox == nil {
		sandbox, err := f.create(f.Context())
		expect.NoError(f, err)
		for _, bind := range f.binds {
			expect.NoError(f, bind.Source.Close())
		}
		f.sandbox = sandbox
		f.Cleanup(func() { expect.NoError(f, sandbox.Destroy(context.Background())) })
	}
	return f.sandbox
}

func (f *fixture) start(cmd *box.Command) box.Process {
	f.Helper()
	cmd.Dir = box.WorkspacePath
	process, err := f.box().Start(f.Context(), cmd)
	expect.NoError(f, err)
	return process
}

type result struct {
	code           int
	stdout, stderr string
}

func (f *fixture) finish(process box.Process) result {
	f.Helper()
	defer process.Release()
	stdout, _ := io.ReadAll(process.Stdout())
	stderr, _ := io.ReadAll(process.Stderr())
	exit, err := process.Wait()
	expect.NoError(f, err)
	return result{exit.Code, strings.TrimSpace(string(stdout)), strings.TrimSpace(string(stderr))}
}

func (f *fixture) run(script string) result {
	f.Helper()
	return f.finish(f.start(&box.Command{Script: script}))
}

func (f *fixture) prints(script, want string) {
	f.Helper()
	expect.Equal(f, script, f.run(script), result{stdout: want})
}

func (f *fixture) path(name string) string { return filepath.Join(f.workspace, name) }

func (f *fixture) write(name, content string) {
	f.Helper()
	expect.NoError(f, os.MkdirAll(filepath.Dir(f.path(name)), 0o755))
	expect.NoError(f, os.WriteFile(f.path(name), []byte(content), 0o644))
}

// read returns "missing" for a file that is.
func (f *fixture) read(name string) string {
	content, err := os.ReadFile(f.path(name))
	if err != nil {
		return "missing"
	}
	return strings.TrimSpace(string(content))
}
