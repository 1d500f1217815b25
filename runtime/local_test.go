package runtime

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/runtime/backends"
)

// An imageBackend can run one image.
type imageBackend struct {
	*testBackend
	image   atomic.Value
	fetched atomic.Value
}

func (b *imageBackend) Traits() box.Traits {
	traits := b.testBackend.Traits()
	traits.Engine = "images"
	return traits
}

func (b *imageBackend) Prefetch(image string, _ box.User) { b.fetched.Store(image) }

func (b *imageBackend) CheckImage(_ context.Context, image string) error {
	if b.image.Load() != image {
		return errors.New("no image " + image)
	}
	return nil
}

func newImageFixture(t *testing.T) (f *fixture, docker *imageBackend, choose func() backends.Choice) {
	docker = &imageBackend{testBackend: newBackend(box.Docker)}
	f = newFixture(t, func(r *Runtime) { r.Backends = append([]box.Backend{docker}, r.Backends...) })
	return f, docker, func() backends.Choice {
		f.principal.backends.Refresh()
		return f.principal.Backend(t.Context())
	}
}

func TestLocalMovesUpAndNeverDown(t *testing.T) {
	f, docker, choose := newImageFixture(t)
	expect.Mentions(t, choose().Passed, "images: no image "+box.DefaultImage)
	expect.Equal(t, "the image fetched before the client has named one", docker.fetched.Load(), nil)
	expect.NoError(t, f.configure(`{"local": {"image": "mine"}}`))
	f.create("s", f.spec())
	expect.Equal(t, "the image fetched", docker.fetched.Load(), "mine")

	// An engine that has never been used cannot take the jail away by failing.
	docker.broken.Store(new(errors.New("down")))
	expect.NoError(t, choose().Err)
	docker.broken.Store(nil)

	docker.image.Store("mine")
	expect.Equal(t, "the choice during a session", choose().Backend.Traits().Family, box.Nsjail)
	expect.NoError(t, f.Delete(t.Context(), "s"))
	expect.Equal(t, "the choice afterwards", choose().Backend.Traits().Family, box.Docker)
	f.create("s", f.spec())
	expect.NoError(t, f.Delete(t.Context(), "s"))

	expect.NoError(t, f.configure(`{"local": {"image": "missing"}}`))
	expect.Equal(t, "the choice for a missing image", choose().Backend.Traits().Family, box.Docker)
	other := f.principal.runtime.ChooseLocal(t.Context(), box.User{UID: 54321}, "missing")
	expect.Equal(t, "the choice for another user", other.Backend.Traits().Family, box.Nsjail)
	docker.broken.Store(new(errors.New("down")))
	f.expectClass("the choice while it is down", choose().Err, box.ErrUnavailable)
}

func TestLocalKeepsAnEngineThatHadTheImage(t *testing.T) {
	f, docker, choose := newImageFixture(t)
	docker.image.Store(box.DefaultImage)
	jailed := f.spec()
	jailed.Backend = box.Nsjail
	f.create("s", jailed)
	expect.Equal(t, "the choice beside a session that asked for a jail", choose().Backend.Traits().Family, box.Docker)
	docker.broken.Store(new(errors.New("down")))
	f.expectClass("the choice while it is down", choose().Err, box.ErrUnavailable)
}

func TestLocalWithNoImageAndNoJail(t *testing.T) {
	f, docker, choose := newImageFixture(t)
	f.backend.broken.Store(new(errors.New("no namespaces")))
	f.expectClass("the choice", choose().Err, box.ErrUnavailable)
	expect.Mentions(t, choose().Err, "no namespaces", "no image")
	docker.image.Store(box.DefaultImage)
	expect.NoError(t, choose().Err)
}
