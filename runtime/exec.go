package runtime

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"

	"langbox/box"
	"langbox/internal/config"
	"langbox/internal/proc"
)

// maxOutput is how much of each stream a result keeps.
const maxOutput = 1 << 20

// A Result is an [Outcome] with the command's output as LangBot shows it.
type Result struct {
	*Outcome
	Stdout, Stderr string
}

// Exec runs a script with empty input, and collects its output.
func (w *Workspace) Exec(ctx context.Context, session string, spec *box.Spec, cmd *box.Command, timeoutSec int) (*Result, error) {
	if cmd.Script == "" {
		return nil, box.ErrInvalid.Errorf("cmd must not be empty")
	}
	ceiling := int(w.principal.runtime.Operator.Max.TimeoutSec)
	if err := cmp.Or(box.CheckRange("timeout_sec", timeoutSec, 1, config.MaxTimeoutSec), atMost("timeout_sec", timeoutSec, ceiling)); err != nil {
		(&ending{workspace: w, sessionID: session, command: cmd, err: err}).account()
		return nil, err
	}
	var stdout, stderr capture
	outcome, err := w.Run(ctx, &Job{
		Session: session, Spec: spec, Command: cmd, Timeout: time.Duration(timeoutSec) * time.Second, Stdout: &stdout, Stderr: &stderr,
	})
	if err != nil {
		return nil, err
	}
	complaint := stderr.text()
	if complaint == "" && outcome.TimedOut {
		complaint = fmt.Sprintf("Command timed out after %d seconds.", timeoutSec)
	}
	complaint = strings.Join(append([]string{complaint}, outcome.Notes(spec.Limits)...), "\n")
	return &Result{outcome, stdout.text(), strings.TrimPrefix(complaint, "\n")}, nil
}

// A capture keeps the start of a stream, and counts the rest.
type capture struct {
	kept      bytes.Buffer
	discarded int64
}

// ReadFrom spares a command that prints little the large buffer of [io.Copy].
func (c *capture) ReadFrom(r io.Reader) (int64, error) {
	kept, err := c.kept.ReadFrom(io.LimitReader(r, int64(maxOutput-c.kept.Len())))
	if err != nil || c.kept.Len() < maxOutput {
		return kept, err
	}
	rest, err := proc.Drain(io.Discard, r)
	c.discarded += rest
	return kept + rest, err
}

func (c *capture) Write(p []byte) (int, error) {
	n, err := c.ReadFrom(bytes.NewReader(p))
	return int(n), err
}

func (c *capture) text() string {
	decoded, _ := unicode.UTF8.NewDecoder().Bytes(c.kept.Bytes()) // it replaces what it cannot decode
	text := string(bytes.TrimSpace(decoded))
	if c.discarded > 0 {
		text += fmt.Sprintf("\n... [raw output clipped at %d bytes, %d bytes discarded]", maxOutput, c.discarded)
	}
	return text
}
