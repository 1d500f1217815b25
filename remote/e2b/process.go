package e2b

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"langbox/remote/internal/rest"

	"langbox/box"
	"langbox/remote"
)

const (
	killedCode   = 137
	stopTimeout  = 15 * time.Second // added to the grace period
	maxInput     = 256 << 10        // bytes in one request
	inputTimeout = math.MaxInt64    // A write waits until the process reads.
)

const lostOutput = "The connection to the sandbox broke. Output from just after that may be missing."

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
	machine        *machine
	token          string // names its records, and marks the end of its output
	mark           string // identifies its process tree
	pid            int    // of its supervisor
	stdin          io.WriteCloser
	stdout, stderr *output

	ctx    context.Context // ends when we no longer follow it
	cancel context.CancelCauseFunc

	done chan struct{} // closed once these are set
	code int
	err  error
}

func newProcess(m *machine, token string) (p *process, err error) {
	p = &process{machine: m, token: token, mark: fmt.Sprint(firstTreeMark + m.commands.Add(1)), done: make(chan struct{})}
	if p.stdout, err = newOutput(token); err != nil {
		return nil, err
	}
	if p.stderr, err = newOutput(token); err != nil {
		p.stdout.close()
		return nil, err
	}
	p.ctx, p.cancel = context.WithCancelCause(m.ctx)
	context.AfterFunc(p.ctx, p.drain)
	return p, nil
}

func (p *process) drain() {
	p.stdout.drain()
	p.stderr.drain()
}

// follow relays the output until the process exits.
func (p *process) follow(hello startLine) {
	p.stdout.take(hello.stdout)
	p.stderr.take(hello.stderr)
	if p.code, p.err = p.await(hello.events); p.err != nil && p.machine.ctx.Err() != nil {
		p.err = box.ErrSandboxDead
	}
	_, _ = p.stdout.writer.Close(), p.stderr.writer.Close()
	close(p.done)
}

// await relays the output, reconnects when a stream fails, and returns the exit status.
func (p *process) await(events *stream) (status int, err error) {
	var backoff rest.Backoff
	for exited := false; !exited; {
		if events != nil && p.relay(events) == nil {
			return p.finalStatus()
		}
		if p.ctx.Err() == nil { // envd does not buffer output while no client is connected.
			p.stdout.endLine()
			p.stderr.endLine()
			p.stderr.write([]byte(remote.Note(lostOutput)))
		}

		for attached := false; !attached; attached = err == nil {
			if !backoff.Wait(p.ctx, err) {
				return 0, context.Cause(p.ctx)
			}
			err = p.machine.Retry(p.ctx, startTimeout, func(ctx context.Context) (err error) {
				events, status, exited, err = p.reattach(ctx)
				return err
			})
		}
	}
	return status, nil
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
	p.machine.work.Go(events.finish)
	return nil
}

// reattach returns a new stream, or else the status of a command that has exited meanwhile.
// The status is read second: if there is none yet, the trailers are still to come.
func (p *process) reattach(ctx context.Context) (events *stream, status int, exited bool, err error) {
	if events, err = p.machine.open(p.ctx, "Connect", commandUser, processRequestFor(p.pid)); err != nil {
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
	err = p.machine.script(ctx, func(r io.Reader) (err error) {
		written, err = io.ReadAll(io.LimitReader(r, statusDigits))
		return err
	}, `[ ! -f "$1" ] || head -c 4 "$1"`, runDir+"/"+p.token+".status")
	if code, bad := strconv.ParseUint(strings.TrimSpace(string(written)), 10, 8); bad == nil {
		return int(code), true, err
	}
	return killedCode, false, err
}

// finalStatus is in the trailers, unless the command has killed its supervisor.
func (p *process) finalStatus() (status int, err error) {
	if p.stdout.found && p.stderr.found {
		return p.stdout.status, nil
	}
	err = p.machine.Retry(p.ctx, startTimeout, func(ctx context.Context) (err error) {
		status, _, err = p.readStatus(ctx)
		return err
	})
	return status, err
}

func (p *process) Stdin() io.WriteCloser { return p.stdin }
func (p *process) Stdout() io.Reader     { return p.stdout.reader }
func (p *process) Stderr() io.Reader     { return p.stderr.reader }
func (p *process) Done() <-chan struct{} { return p.done }
func (p *process) Load() box.Load        { return box.Load{} }
func (p *process) Handle() string        { return "" }
func (p *process) Resize(box.WindowSize) {}
func (p *process) Suspend()              {}

func (p *process) Wait() (box.Result, error) {
	<-p.done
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
	err := p.machine.run(p.machine.ctx, grace+stopTimeout, stopScript, p.mark, fmt.Sprint(grace.Milliseconds()))
	if p.machine.ctx.Err() != nil {
		return nil //nolint:nilerr // The process ended with the sandbox.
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
	machine *machine
	pid     int
	ctx     context.Context // ends at Close, which unblocks a write that the process does not read
	cancel  context.CancelFunc
}

func newInput(ctx context.Context, m *machine, pid int) *input {
	ctx, cancel := context.WithCancel(ctx)
	return &input{m, pid, ctx, cancel}
}

// Write repeats only a request that is known not to have arrived.
func (in *input) Write(data []byte) (n int, err error) {
	retryable := func(err error) bool { return notDelivered(err) && (isTemporary(err) || isCrowded(err)) }
	for chunk := range slices.Chunk(data, maxInput) {
		if err := rest.Retry(in.ctx, inputTimeout, retryable, in.send("SendInput", chunk)); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

func (in *input) Close() error {
	in.cancel()
	return in.machine.Retry(in.machine.ctx, undoTimeout, in.send("CloseStdin", nil))
}

func (in *input) send(method string, data []byte) func(context.Context) error {
	request := processRequestFor(in.pid)
	request.Input.Stdin = data
	return func(ctx context.Context) error {
		_, err := in.machine.call(ctx, http.MethodPost, "/process.Process/"+method, request, nil)
		return err
	}
}
