package e2b

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"langbox/remote/internal/rest"

	"langbox/box"
	"langbox/internal/proc"
	"langbox/remote"
)

// These are langbox's directories in a sandbox.
const (
	runDir    = box.PrivatePath + "/run"    // the commands' records
	mountsDir = box.PrivatePath + "/mounts" // the copy of each mount, by number; only root can enter it
	syncDir   = box.PrivatePath + "/sync"   // what a sync uploads
)

// prepareScript creates our directories. Commands' records are in memory, so that a command can start on a full disk.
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
	if $2 && [ "$(realpath -m "$3")" != "$3" ]; then
		echo "the mount point $3 is, or passes through, a link" >&2
		exit 1
	fi
	if [ -d $copy ]; then mkdir -p "$3"; elif [ ! -e "$3" ]; then mkdir -p "$(dirname "$3")"; touch "$3"; fi
	[ "$3" -ef $copy ] || mount --bind $copy "$3"
	mount -o remount,bind,$1 "$3"
	shift 3
done`

// A machine is one of E2B's sandboxes. It implements [remote.Machine].
type machine struct {
	envd
	id       string // E2B's
	control  *control
	lifetime time.Duration
	log      *slog.Logger

	ctx      context.Context
	end      context.CancelCauseFunc
	work     sync.WaitGroup
	commands atomic.Int64 // how many have been started
}

func (m *machine) Context() context.Context   { return m.ctx }
func (m *machine) Enforced() box.Enforced     { return box.Enforced{} }
func (m *machine) Detach(time.Duration) error { return errors.ErrUnsupported }

func (m *machine) prepare(ctx context.Context) error {
	if err := m.run(ctx, createTimeout, prepareScript, proc.RestorePath); err != nil {
		return fmt.Errorf("prepare the sandbox: %w", err)
	}
	return nil
}

func (m *machine) Attach(ctx context.Context, _ *box.Session, points []box.MountPoint) error {
	var args []string
	for i, point := range points {
		mode := box.ReadWrite
		if point.ReadOnly {
			mode = box.ReadOnly
		}
		contains := func(parent box.MountPoint) bool { return box.Within(point.Target, parent.Target) }
		args = append(args, string(mode), strconv.FormatBool(slices.ContainsFunc(points[:i], contains)), point.Target)
	}
	if err := m.run(ctx, createTimeout, mountScript, args...); err != nil {
		return fmt.Errorf("mount the workspace: %w", err)
	}
	return nil
}

// keepAlive renews the lifetime, because traffic and running processes do not extend it.
func (m *machine) keepAlive() {
	for proc.Sleep(m.ctx, m.lifetime/5) {
		if err := m.control.renew(m.ctx, m.id, m.lifetime); err != nil && m.isAlive(m.ctx) {
			m.log.Warn("lifetime not renewed", "error", explain(err))
		}
	}
}

// isAlive asks the control plane. An error from envd does not prove that the sandbox is dead.
func (m *machine) isAlive(ctx context.Context) bool {
	if m.ctx.Err() == nil && m.control.gone(ctx, m.id) {
		m.end(box.ErrSandboxDead)
	}
	return m.ctx.Err() == nil
}

// Retry returns [box.ErrSandboxDead] if the sandbox has died.
func (m *machine) Retry(ctx context.Context, timeout time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer context.AfterFunc(m.ctx, cancel)()

	retryable := func(err error) bool { return isCrowded(err) || m.isAlive(ctx) && isTemporary(err) }
	err := rest.Retry(ctx, timeout, retryable, try)
	if err != nil && m.ctx.Err() != nil {
		return context.Cause(m.ctx)
	}
	return err
}

// run runs a script that is safe to repeat.
func (m *machine) run(ctx context.Context, timeout time.Duration, script string, args ...string) error {
	return m.Retry(ctx, timeout, func(ctx context.Context) error { return m.script(ctx, nil, script, args...) })
}

func (m *machine) Destroy(ctx context.Context) error {
	m.end(remote.ErrClosed)
	m.work.Wait()
	err := m.control.kill(ctx, m.id)
	if err != nil && !errors.Is(context.Cause(m.ctx), box.ErrSandboxDead) {
		return fmt.Errorf("kill the sandbox, which will expire within %v: %w", m.lifetime, explain(err))
	}
	return nil
}
