//go:build linux

package kubernetes

import (
	"context"
	"io"
	"strings"

	"langbox/box"
	"langbox/internal/agent/stream"
)

// A process copies its changes to the host when it exits.
type process struct {
	*stream.Process
	tail    io.Reader // the notes, once the command's own stderr has ended
	midLine bool      // of stderr

	ctx    context.Context // ends when nobody waits for the sync any more
	cancel context.CancelFunc

	synced chan struct{} // closed once these are set
	exit   box.Result
	err    error
	notes  []string
}

func (s *sandbox) follow(agent *link, started *stream.Process, managed bool) *process {
	p := &process{Process: started, synced: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if managed {
		s.mirror.Managed.Add(1)
	}
	go func() {
		defer close(p.synced)
		if p.exit, p.err = started.Wait(); managed {
			s.mirror.Managed.Add(-1)
		}
		if p.err != nil {
			p.err = s.whyLost(agent)
			return
		}
		err := s.mirror.Pull(p.ctx)
		if p.notes = s.mirror.TakeNotes(); s.Dead() {
			p.err = context.Cause(s.ctx) // a kernel that kills a whole pod for memory may get to the agent last
		} else if err != nil {
			p.notes = append(p.notes, "Could not "+err.Error()+".")
		}
	}()
	return p
}

func (p *process) Stderr() io.Reader { return (*stderr)(p) }

// A stderr ends with the notes of the sync.
type stderr process

func (e *stderr) Read(data []byte) (int, error) {
	if e.tail != nil {
		return e.tail.Read(data)
	}
	n, err := e.Process.Stderr().Read(data)
	if n > 0 {
		e.midLine = data[n-1] != '\n'
	}
	if n > 0 || err == nil {
		return n, nil
	}
	select {
	case <-e.synced:
	case <-e.ctx.Done():
		return 0, io.EOF
	}
	var text string
	if e.midLine && len(e.notes) > 0 {
		text = "\n"
	}
	for _, note := range e.notes {
		text += "[langbox] " + note + "\n"
	}
	e.tail = strings.NewReader(text)
	return e.tail.Read(data)
}

func (p *process) Wait() (box.Result, error) {
	<-p.synced
	return p.exit, p.err
}

func (p *process) Suspend() {
	p.cancel()
	p.Process.Suspend()
}

func (p *process) Release() {
	p.cancel()
	p.Process.Release()
}

func (*process) Resize(box.WindowSize) {}

func (*process) Load() box.Load { return box.Load{} }
