package runtime

import (
	"errors"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/runtime/backends"
	"langbox/runtime/config"
	"langbox/runtime/session"
)

func TestLocalTakesTheFirstThatWorksAndKeepsIt(t *testing.T) {
	host, docker, jail := newBackend(box.Host), newBackend(box.Docker), newBackend(box.Nsjail)
	f := newFixture(t, func(r *Runtime) { r.Backends = []box.Backend{host, docker, jail} })
	choose := func() backends.Choice {
		f.principal.backends.Refresh()
		return f.principal.Backend(t.Context())
	}
	docker.broken.Store(new(errors.New("no socket")))
	jail.broken.Store(new(errors.New("no namespaces")))
	expect.Mentions(t, choose().Err, "no socket", "no namespaces")
	docker.broken.Store(nil)
	jail.broken.Store(nil)
	expect.Equal(t, "the choice", choose().Backend.Traits().Family, box.Docker)
	docker.broken.Store(new(errors.New("down")))
	f.expectClass("the choice while it is down", choose().Err, box.ErrUnavailable)
	docker.broken.Store(nil)
	expect.NoError(t, choose().Err)
}

func TestAChangedBackendWaitsForTheLastSession(t *testing.T) {
	f := newFixture(t, func(r *Runtime) { r.Backends = append(r.Backends, newBackend(box.Host)) })
	f.create("s", f.spec())
	expect.NoError(t, f.configure(`{"backend": "host"}`))
	expect.Equal(t, "the backend meanwhile", f.principal.Backend(t.Context()).Backend.Traits().Family, box.Nsjail)
	expect.NoError(t, f.Delete(t.Context(), "s"))
	expect.Equal(t, "the backend afterwards", f.principal.Backend(t.Context()).Backend.Traits().Family, box.Host)
}

func TestConfigureReplacesTopLevelKeysOrNothing(t *testing.T) {
	f := newFixture(t)
	expect.NoError(t, f.configure(`{"limits": {"max_sessions": 3, "max_managed_processes": 3}, "backend": "nsjail"}`))
	expect.NoError(t, f.configure(`{"limits": {"max_sessions": 4}}`))
	expect.Mentions(t, f.configure(`{"backend": "host", "local": {"default_workspace": "/elsewhere"}}`), "outside local.allowed_mount_roots")
	c := f.principal.Config()
	expect.Equal(t, "the config", []any{int(c.Limits.MaxSessions), int(c.Limits.MaxManagedProcesses), c.Backend}, []any{4, 64, box.Nsjail})
}

func TestABadFirstConfigFailsClosed(t *testing.T) {
	f := newFixture(t)
	p := f.principal.runtime.NewPrincipal(f.principal.identity, config.Sections{"limits": []byte(`{"max_sessions": -1}`)})
	defer p.Close()
	expect.Mentions(t, p.Backend(t.Context()).Err, "limits.max_sessions")
	expect.Mentions(t, p.Configure(nil), "limits.max_sessions")
	expect.NoError(t, p.Configure(config.Sections{"limits": []byte(`{}`)}))
	expect.NoError(t, p.Backend(t.Context()).Err)
}

func TestTheOperatorsCeiling(t *testing.T) {
	f := newFixture(t, func(r *Runtime) {
		r.Operator.Max = config.Ceiling{Sessions: 1, CPUs: 1, MemoryMB: 512, PIDs: 128, TimeoutSec: 10}
	})
	expect.NoError(t, f.configure(`{"limits": {"max_sessions": 99}}`))
	big := f.spec()
	big.Limits.MemoryMB++
	_, err := f.Create(t.Context(), request("s", big))
	expect.Mentions(t, err, "memory_mb of 513 is above the operator's max.memory_mb of 512")
	_, err = f.exec("s", f.spec(), "true", 11)
	expect.Mentions(t, err, "max.timeout_sec")
	f.create("s", f.spec())
	_, err = f.StartProcess(t.Context(), "s", &session.ProcessSpec{ID: "p", Command: "cat", Dir: "/", MemoryMB: 513})
	expect.Mentions(t, err, "max.memory_mb")
	_, err = f.Create(t.Context(), request("t", f.spec()))
	f.expectClass("a second session", err, box.ErrCapacity)
}
