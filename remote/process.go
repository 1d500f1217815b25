package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"langbox/box"
	"langbox/internal/proc"
)

const (
	killedCode  = 137
	stopTimeout = 15 * time.Second // added to the grace period
	maxInput    = 256 << 10        // bytes in one request
)

// stopScript sends TERM to every process that has the mark $1, and KILL after $2 ms.
const stopScript = `
mark=$1
alive() { tree=$(grep -lsE "^Max file locks +[0-9]+ +$mark " /proc/[0-9]*/limits | cut -d/ -f3); [ "$tree" ]; }
alive || exit 0
kill -TERM $tree 2>/dev/null || :
deadline=$(($(date +%s%3N) + $2))
while alive && [ "$(date +%s%3N)" -lt $deadline ]; do sleep 0.02; done
for round in $(seq 200); do
	alive || exit 0
	kill -KILL $tree 2>/dev/null || :
	sleep 0.02
done
echo "some processes still run after KILL" >&2
exit 1`

type process struct {
	sandbox        *sandbox
	token          string // names its records, and marks the end of its output
	mark           string // identifies its process tree
	managed        bool
	stdin          *input // nil unless asked for
	stdout, stderr *output

	ctx    context.Context // ends when we no longer follow it
	cancel context.CancelCauseFunc

	done   chan struct{} // closed once these are set
	code   int
	err    error
	synced chan struct{} // closed once its changes are on the host
}

func newProcess(s *sandbox, cmd *box.Command, token string) (p *process, err error) {
	p = &process{
		sandbox: s, token: token, mark: fmt.Sprint(firstTreeMark + s.commands.Add(1)), managed: cmd.Budget != nil,
		done: make(chan struct{}), synced: make(chan struct{}),
	}
	if p.stdout, err = newOutput(token); err != nil {
		return nil, err
	}
	if p.stderr, err = newOutput(token); err != nil {
		p.stdout.close()
		return nil, err
	}
	p.ctx, p.cancel = context.WithCancelCause(s.ctx)
	context.AfterFunc(p.ctx, p.drain)
	if cmd.Stdin {
		p.stdin = &input{sandbox: s, known: make(chan struct{})}
		p.stdin.ctx, p.stdin.cancel = context.WithCancel(p.ctx)
	}
	return p, nil
}

func (p *process) drain() {
	p.stdout.drain()
	p.stderr.drain()
}

// follow relays the output until the process exits, and then copies its changes to the host.
func (p *process) follow(hello startLine) {
	s := p.sandbox
	if p.managed {
		s.mirror.Managed.Add(1)
		defer s.mirror.Managed.Add(-1)
		p.writeNotes(s.mirror.TakeNotes()) // The process may run for days.
	}
	if p.stdin != nil {
		p.stdin.pid = hello.pid
		close(p.stdin.known)
	}
	p.stdout.take(hello.stdout)
	p.stderr.take(hello.stderr)
	if p.code, p.err = p.await(hello.events, hello.pid); s.ctx.Err() != nil && p.err != nil {
		p.err = box.ErrSandboxDead
	}
	_ = p.stdout.writer.Close()
	close(p.done) // The sync does not count towards the command's timeout.
	if p.err == nil {
		if err := s.mirror.Pull(p.ctx); err != nil {
			p.stderr.note("Could not " + err.Error() + ".")
		}
		p.writeNotes(s.mirror.TakeNotes())
	}
	_ = p.stderr.writer.Close()
	close(p.synced)
}

func (p *process) writeNotes(notes []string) {
	for _, note := range notes {
		p.stderr.note(note)
	}
}

// await relays the output, reconnects when a stream fails, and returns the exit status.
func (p *process) await(events *stream, pid int) (int, error) {
	for backoff := time.Duration(0); ; backoff = min(2*backoff+firstBackoff, maxBackoff) {
		if events != nil {
			began := time.Now()
			err := p.relay(events)
			if p.stdout.found && p.stderr.found {
				return p.stdout.status, nil
			}
			if err == nil { // The command has killed its supervisor.
				return p.lastStatus()
			}
			if time.Since(began) > maxBackoff {
				backoff = 0
			}
		}
		if !proc.Sleep(p.ctx, backoff) || p.ctx.Err() != nil {
			return 0, context.Cause(p.ctx)
		}
		// envd does not buffer output while no client is connected.
		p.stdout.endLine()
		if events != nil || backoff == 0 {
			p.stderr.note("The connection to the sandbox broke. Output from just after that may be missing.")
		}
		status, exited := 0, false
		if err := p.sandbox.withRetry(p.ctx, startTimeout, func(ctx context.Context) (err error) {
			events, status, exited, err = p.reattach(ctx, pid)
			return err
		}); err == nil && exited {
			return status, nil
		}
	}
}

// relay returns nil once it has seen both trailers, or the supervisor's end.
func (p *process) relay(events *stream) error {
	for !p.stdout.found || !p.stderr.found {
		ev, err := events.next()
		if err != nil || ev.End != nil {
			events.close()
			return err
		}
		p.stdout.take(ev.Data.Stdout)
		p.stderr.take(ev.Data.Stderr)
	}
	p.sandbox.work.Go(events.finish)
	return nil
}

// reattach returns a new stream, or else the status of a command that has exited meanwhile.
// The status is read second: if there is none yet, the trailers are still to come.
func (p *process) reattach(ctx context.Context, pid int) (events *stream, status int, exited bool, err error) {
	if events, err = p.sandbox.envd.open(p.ctx, "Connect", commandUser, processRequestFor(pid)); err != nil {
		return nil, 0, false, err
	}
	_, err = events.next()
	refused, _ := errors.AsType[*rpcError](err)
	gone := refused != nil && refused.Code == "not_found"
	if err == nil || gone {
		status, exited, err = p.readStatus(ctx)
	}
	if err != nil || exited || gone {
		events.close()
		return nil, status, err == nil, err
	}
	return events, 0, false, nil
}

// readStatus returns killedCode if none is recorded.
func (p *process) readStatus(ctx context.Context) (status int, recorded bool, err error) {
	var written []byte
	err = p.sandbox.envd.script(ctx, func(r io.Reader) (err error) {
		written, err = io.ReadAll(io.LimitReader(r, statusDigits))
		return err
	}, `[ ! -f "$1" ] || head -c 4 "$1"`, runDir+"/"+p.token+".status")
	if code, bad := strconv.ParseUint(strings.TrimSpace(string(written)), 10, 8); bad == nil {
		return int(code), true, err
	}
	return killedCode, false, err
}

func (p *process) lastStatus() (status int, err error) {
	err = p.sandbox.withRetry(p.ctx, startTimeout, func(ctx context.Context) (err error) {
		status, _, err = p.readStatus(ctx)
		return err
	})
	return status, err
}

func (p *process) Stdin() io.WriteCloser {
	if p.stdin == nil {
		return nil
	}
	return p.stdin
}

func (p *process) Stdout() io.Reader     { return p.stdout.reader }
func (p *process) Stderr() io.Reader     { return p.stderr.reader }
func (p *process) Done() <-chan struct{} { return p.done }

func (p *process) Wait() (box.Result, error) {
	<-p.synced
	return box.Result{Code: p.code}, p.err
}

func (p *process) Stop(grace time.Duration) error {
	err := p.endTree(grace)
	p.drain()
	if err == nil {
		select {
		case <-p.done:
			return nil
		case <-time.After(stopTimeout):
			err = errors.New("envd did not report its exit")
		}
	}
	err = fmt.Errorf("stop the command: %w", err)
	p.cancel(err)
	<-p.done
	return err
}

func (p *process) endTree(grace time.Duration) error {
	s := p.sandbox
	err := s.withRetry(s.ctx, grace+stopTimeout, func(ctx context.Context) error {
		return s.envd.script(ctx, nil, stopScript, p.mark, fmt.Sprint(grace.Milliseconds()))
	})
	if errors.Is(err, box.ErrSandboxDead) || errors.Is(err, errClosed) {
		return nil // The process ended with the sandbox.
	}
	return err
}

func (p *process) Release() {
	p.cancel(nil)
	p.stdout.close()
	p.stderr.close()
}

// An input is a process's standard input. Writes must come one at a time.
type input struct {
	sandbox *sandbox
	ctx     context.Context // ends at Close, which unblocks a write that the process does not read
	cancel  context.CancelFunc
	known   chan struct{} // closed once pid is set
	pid     int
}

// Write repeats only a request that is known not to have arrived.
func (in *input) Write(data []byte) (n int, err error) {
	<-in.known
	for chunk := range slices.Chunk(data, maxInput) {
		request := processRequestFor(in.pid)
		request.Input = map[string][]byte{"stdin": chunk}
		err := retry(in.ctx, func(err error) bool {
			return notDelivered(err) && (isTemporaryError(err) || statusOf(err) == http.StatusTooManyRequests)
		}, func() error {
			_, err := in.sandbox.envd.call(in.ctx, http.MethodPost, "/process.Process/SendInput", request, nil)
			return err
		})
		if err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

func (in *input) Close() error {
	<-in.known
	in.cancel()
	return in.sandbox.withRetry(in.sandbox.ctx, undoTimeout, func(ctx context.Context) error {
		_, err := in.sandbox.envd.call(ctx, http.MethodPost, "/process.Process/CloseStdin", processRequestFor(in.pid), nil)
		return err
	})
}

func (*process) Resize(box.WindowSize) {}
func (*process) Load() box.Load        { return box.Load{} }
func (*process) Handle() string        { return "" }
func (*process) Suspend()              {}
