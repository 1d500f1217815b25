package backends

import (
	"context"
	"fmt"

	"langbox/box"
)

// A Client is who asks for the backend `local`.
type Client struct {
	User  box.User
	Image string // from its config
	Fetch bool   // start to get the image if it is missing

	// HasSession reports whether the client has a session on a backend of the family. It may be nil.
	HasSession func(box.Family) bool
}

// A user is what `local` has meant for one user so far.
type user struct {
	used   box.Backend // ran the user's latest session
	logged string      // the latest choice in the log
}

func needsImage(backend box.Backend) bool {
	_, ok := backend.(box.ImageStore)
	return ok
}

// ChooseLocal returns the backend that `local` stands for.
// While the preferred backend cannot run the client's image, an interim backend that needs no image takes its place.
// The choice moves up when the client has no session there, and never moves down again.
func (s *Set) ChooseLocal(ctx context.Context, client Client) Choice {
	s.mu.Lock()
	used := s.users[client.User.UID].used
	s.mu.Unlock()
	if needsImage(used) {
		return s.Choose(ctx, used.Traits().Family)
	}
	preferred := s.Choose(ctx, box.Local)
	if !needsImage(preferred.Backend) || preferred.Err != nil && used == nil && s.hadImage.Load() {
		return preferred
	}
	why := preferred.Err
	if why == nil {
		why = checkImage(ctx, preferred.Backend, client, used)
	}
	if ctx.Err() != nil {
		return Choice{Err: context.Cause(ctx)}
	}
	if why == nil {
		s.hadImage.Store(true)
		s.logChange(client, preferred)
		return preferred
	}
	interim := s.choose(ctx, request{family: box.Local, noImage: true})
	if interim.Backend == nil {
		return Choice{Err: fmt.Errorf("%w; %w", interim.Err, why)}
	}
	interim.Interim, interim.Passed = true, joinReasons(preferred.Passed, why.Error(), interim.Passed)
	s.logChange(client, interim)
	return interim
}

// checkImage returns why the client cannot move to a backend that keeps images now.
func checkImage(ctx context.Context, backend box.Backend, client Client, used box.Backend) error {
	images, engine := backend.(box.ImageStore), backend.Traits().Engine
	if err := images.CheckImage(ctx, client.Image); err != nil {
		if client.Fetch {
			images.Prefetch(client.Image, client.User)
		}
		return fmt.Errorf("%s: %w", engine, err)
	}
	if used != nil && client.HasSession != nil && client.HasSession(used.Traits().Family) {
		return fmt.Errorf("%s: the image is ready, and is used once no session is left on %s", engine, used.Traits().Engine)
	}
	return nil
}

// RecordLocal notes that a session of the user runs on backend, as `local`.
func (s *Set) RecordLocal(uid int, backend box.Backend) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if u := s.users[uid]; !needsImage(u.used) {
		u.used = backend
		s.users[uid] = u
	}
}

// logChange logs each new reason for an interim backend, and the choice of the preferred backend.
func (s *Set) logChange(client Client, choice Choice) {
	s.mu.Lock()
	u := s.users[client.User.UID]
	summary := choice.Backend.Traits().Engine + choice.Passed
	changed := u.logged != summary
	u.logged = summary
	s.users[client.User.UID] = u
	s.mu.Unlock()
	switch log := s.log.With("engine", choice.Backend.Traits().Engine, "uid", client.User.UID); {
	case changed && choice.Interim:
		log.Warn("backend local uses another engine for now", "passed_over", choice.Passed)
	case changed:
		log.Info("backend chosen", "for", box.Local, "image", client.Image)
	}
}
