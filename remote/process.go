package remote

import (
	"context"
	"io"
	"strings"

	"langbox/box"
)

// A process is a machine's process that copies its changes to the host when it exits.
// Done does not wait for that sync, so the sync does not count towards the command's timeout.
type process struct {
	box.Process
	stderr io.Reader

	ctx    context.Context // ends when nobody waits for the sync any more
	cancel context.CancelFunc

	synced chan struct{} // closed once these are set
	result box.Result
	err    error
	notes  []string
}

func (s *Sandbox) follow(started box.Process, managed bool) *process {
	p := &process{Process: started, synced: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.stderr = &notedReader{output: started.Stderr(), notes: p.awaitNotes}
	if managed { // It may run for days, so the notes so far come first.
		s.managed.Add(1)
		p.stderr = io.MultiReader(readerOf(s.mirror.TakeNotes()), p.stderr)
	}

	go func() {
		defer close(p.synced)
		p.result, p.err = started.Wait()
		if managed {
			s.managed.Add(-1)
		}
		if p.err != nil {
			return
		}

		err := s.pull(p.ctx)
		p.notes = s.mirror.TakeNotes()
		if err != nil {
			p.notes = append(p.notes, "Could not "+err.Error()+".")
		}
		p.err = s.Err() // A kernel that kills a whole pod for memory may get to the agent last.
	}()
	return p
}

func (p *process) awaitNotes() []string {
	select {
	case <-p.synced:
		return p.notes
	case <-p.ctx.Done():
		return nil
	}
}

func (p *process) Stderr() io.Reader { return p.stderr }

func (p *process) Wait() (box.Result, error) {
	<-p.synced
	return p.result, p.err
}

func (p *process) Suspend() {
	p.cancel()
	p.Process.Suspend()
}

func (p *process) Release() {
	p.cancel()
	p.Process.Release()
}

// Note returns a message of langbox as a line of a command's stderr.
func Note(text string) string { return "[langbox] " + text + "\n" }

func readerOf(notes []string) *strings.Reader {
	var text strings.Builder
	for _, note := range notes {
		text.WriteString(Note(note))
	}
	return strings.NewReader(text.String())
}

// A notedReader reads an output, and then the notes, which start on a new line.
type notedReader struct {
	output  io.Reader
	notes   func() []string // nil once it has been called
	midLine bool
}

func (r *notedReader) Read(data []byte) (int, error) {
	n, err := r.output.Read(data)
	if n > 0 {
		r.midLine = data[n-1] != '\n'
		return n, nil
	}
	if err == nil || r.notes == nil {
		return 0, err
	}

	notes := readerOf(r.notes())
	r.output, r.notes = notes, nil
	if r.midLine && notes.Len() > 0 {
		r.output = io.MultiReader(strings.NewReader("\n"), notes)
	}
	return r.output.Read(data)
}
