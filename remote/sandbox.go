package remote

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/remote/internal/mirror"
)

// These are langbox's directories in a sandbox.
const (
	runDir    = box.PrivatePath + "/run"    // the commands' records
	mountsDir = box.PrivatePath + "/mounts" // the copy of each mount, by number; only root can enter it
	syncDir   = box.PrivatePath + "/sync"   // what a sync uploads
)

const killTimeout = time.Minute

// prepareScript creates our directories. Commands' records are in memory, so that a command can still start on a full disk.
const prepareScript = `
for program in tar find xargs grep setsid prlimit flock mount mountpoint sha256sum; do
	command -v $program >/dev/null || { echo "the template has no $program" >&2; exit 1; }
done
mkdir -p ` + runDir + ` /etc/profile.d
mkdir -p -m 700 ` + mountsDir + ` ` + syncDir + `
mountpoint -q ` + runDir + ` || mount -t tmpfs -o mode=1777 langbox ` + runDir + `
printf %s "$1" >/etc/profile.d/zz-langbox.sh`

// mountScript bind-mounts each copy. It takes three arguments for each mount:
// ro or rw, whether the target is inside another mount, and the target.
const mountScript = `
for number in $(seq 0 $(($# / 3 - 1))); do
	copy=` + mountsDir + `/$number
	if $2 && [ "$(realpath -m "$3")" != "$3" ]; then echo "the mount point $3 is, or passes through, a link" >&2; exit 1; fi
	if [ -d $copy ]; then mkdir -p "$3"; elif [ ! -e "$3" ]; then mkdir -p "$(dirname "$3")"; touch "$3"; fi
	[ "$3" -ef $copy ] || mount --bind $copy "$3"
	mount -o remount,bind,$1 "$3"
	shift 3
done`

var errClosed = mirror.ErrClosed

type sandbox struct {
	backend *Backend
	id      string // E2B's
	shape   box.Shape
	envd    envd
	mirror  *mirror.Mirror
	log     *slog.Logger

	ctx      context.Context // ends with [box.ErrSandboxDead] or errClosed
	end      context.CancelCauseFunc
	work     sync.WaitGroup
	commands atomic.Int64 // how many have been started
}

func newSandbox(b *Backend, id string, shape *box.Shape) *sandbox {
	s := &sandbox{backend: b, id: id, shape: *shape, log: b.log.With("e2b_sandbox", printable(id))}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	s.work.Go(s.keepAlive)
	return s
}

func (s *sandbox) prepare(ctx context.Context) error {
	err := s.withRetry(ctx, createTimeout, func(ctx context.Context) error { return s.envd.script(ctx, nil, prepareScript, proc.RestorePath) })
	if err != nil {
		return fmt.Errorf("prepare the sandbox: %w", err)
	}
	return nil
}

// Attach copies the mounts into the sandbox and mounts them.
func (s *sandbox) Attach(ctx context.Context, session *box.Session) (err error) {
	if s.mirror != nil {
		return errors.ErrUnsupported
	}
	if s.mirror, err = mirror.Open(&s.shape, session.Binds); err != nil {
		return err
	}
	s.mirror.Copies, s.mirror.Reserve = copies{s}, s.backend.Reserve
	s.work.Go(func() { s.mirror.SyncPeriodically(s.ctx, s.backend.syncEvery, s.log) })
	s.log.Info("sandbox started", "session", session.Label)
	if err := s.mirror.Push(ctx); err != nil {
		return err
	}
	err = s.withRetry(ctx, createTimeout, func(ctx context.Context) error {
		return s.envd.script(ctx, nil, mountScript, mountArguments(s.mirror.MountPoints())...)
	})
	if err != nil {
		return fmt.Errorf("mount the workspace: %w", err)
	}
	return nil
}

// keepAlive renews the lifetime, because traffic and running processes do not extend it.
func (s *sandbox) keepAlive() {
	for proc.Sleep(s.ctx, s.backend.lifetime/5) {
		if err := s.backend.control.renew(s.ctx, s.id, s.backend.lifetime); err != nil && !s.confirmDead(s.ctx) && s.ctx.Err() == nil {
			s.log.Warn("lifetime not renewed", "error", explain(err))
		}
	}
}

// confirmDead asks the control plane. An error from envd does not prove that the sandbox is dead.
func (s *sandbox) confirmDead(ctx context.Context) bool {
	if s.ctx.Err() == nil && s.backend.control.gone(ctx, s.id) {
		s.end(box.ErrSandboxDead)
	}
	return s.Dead()
}

// withRetry is retry with a timeout.
func (s *sandbox) withRetry(ctx context.Context, timeout time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return s.retry(ctx, try)
}

// retry repeats a request to envd after temporary errors. It returns [box.ErrSandboxDead] if the sandbox has died.
func (s *sandbox) retry(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	err := retry(ctx, func(err error) bool {
		// A 429 from E2B's proxy is a limit on connections, which is temporary.
		return statusOf(err) == http.StatusTooManyRequests || !s.confirmDead(ctx) && isTemporaryError(err)
	}, func() error { return try(ctx) })
	if err != nil && s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	return err
}

// Sync implements [box.Sandbox].
func (s *sandbox) Sync(ctx context.Context) error { return s.mirror.Sync(ctx) }

func (s *sandbox) Enforced() box.Enforced { return box.Enforced{} }

func (s *sandbox) Died() <-chan struct{} { return s.ctx.Done() }

func (s *sandbox) Dead() bool { return errors.Is(context.Cause(s.ctx), box.ErrSandboxDead) }

func (s *sandbox) Destroy(ctx context.Context) error {
	if s.commands.Load() > 0 && s.ctx.Err() == nil {
		s.mirror.PullLast(s.log)
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), killTimeout) // The sync may have outlasted ctx.
		defer cancel()
	}
	s.end(errClosed)
	s.work.Wait()
	if s.mirror != nil {
		s.mirror.Close()
	}
	if err := s.backend.control.kill(ctx, s.id); err != nil && !s.Dead() {
		return fmt.Errorf("kill the sandbox, which will expire within %v: %w", s.backend.lifetime, explain(err))
	}
	return nil
}

func (s *sandbox) Load() box.Load { return box.Load{} }

func (s *sandbox) Err() error {
	if s.Dead() {
		return context.Cause(s.ctx)
	}
	return nil
}

func (s *sandbox) Detach() error { return errors.ErrUnsupported }
