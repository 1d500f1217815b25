package relay

import (
	"bytes"
	"context"
	"os"

	"langbox/box"
)

// atomicWrite is PIPE_BUF. A pipe takes a write of up to this size whole or not at all.
const atomicWrite = 4096

func weight(line []byte) int64 { return int64(min(len(line), maxQueuedBytes)) }

func (p *Process) send(ctx context.Context, line []byte) error {
	if err := p.inputSpace.Acquire(ctx, weight(line)); err != nil {
		return err
	}
	select {
	case p.input <- line:
		return nil
	case <-ctx.Done():
		p.inputSpace.Release(weight(line))
		return context.Cause(ctx)
	}
}

// writeInput writes each line completely, even if the sender has left. It begins with what
// an earlier daemon has not written, and leaves to the next daemon what it cannot write.
func (p *Process) writeInput() {
	defer close(p.inputDone)
	earlier, _ := os.ReadFile(p.unwritten) // Most often there is no such file.
	_ = os.Remove(p.unwritten)             // No line may be written twice.
	var rest []byte
	for line := range bytes.Lines(earlier) {
		rest = append(rest, p.writeLine(line)...)
	}

	for p.connected.Err() == nil || len(p.input) > 0 {
		select {
		case line := <-p.input:
			rest = append(rest, p.writeLine(line)...)
			p.inputSpace.Release(weight(line))
		case <-p.connected.Done():
		}
	}
	if len(rest) > 0 {
		_ = os.WriteFile(p.unwritten, rest, 0o600) // The client's own timeout covers a failure.
	}
}

// writeLine returns the part of the line that a restart has kept it from writing.
func (p *Process) writeLine(line []byte) (rest []byte) {
	if isClosed(p.suspended) {
		return line
	}
	stdin := p.process.Stdin()
	if p.unwritten != "" && len(line) > atomicWrite && !box.MakeRoom(stdin, len(line)) {
		// After a crash, the next daemon must end this line, or the next line would be joined to half of it.
		_ = os.WriteFile(p.unwritten, []byte("\n"), 0o600)
		defer os.Remove(p.unwritten) //nolint:errcheck // an empty line is harmless
	}
	n, _ := stdin.Write(line) // If the process has stopped reading, its exit status reports that.
	if !isClosed(p.suspended) {
		return nil
	}
	return line[n:]
}
