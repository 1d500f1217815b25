package e2b

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"langbox/remote/internal/rest"

	"langbox/box"
	"langbox/internal/proc"
)

const (
	startTimeout   = 2 * time.Minute
	launchVariable = "LANGBOX_LAUNCH"
	maxInline      = 100 << 10 // bytes of a launch script that is sent in a variable
	firstTreeMark  = 1 << 30
)

// superviseScript adds the process control that envd lacks. It takes the command's token, mark and directory.
//
//   - Only the attempt that creates the pid file runs the command, so a Start can be repeated.
//   - envd reports an end only once background children have closed the pipes. So both
//     streams get a trailer when the command exits, and a file keeps its status.
//   - The pipes to cat belong to the user. Otherwise the command could not open /dev/stdout.
//   - The mark is an rlimit that Linux no longer enforces. Every descendant inherits it,
//     even after a change of session, parent or environment.
const superviseScript = `
record=` + runDir + `/$1
cd "$3" 2>/dev/null || { why=$(mkdir -p "$3" 2>&1 && cd "$3" 2>&1) && cd "$3"; } ||
	{ echo "nodir ${why##*: }"; exit; }
unset OLDPWD
set -C
if ! { echo $$ >"$record.pid"; } 2>/dev/null; then
	[ -s "$record.pid" ] || sleep 1
	echo "again $(cat "$record.pid")"
	exit
fi
{ { {
	(exec setsid prlimit --locks="$2" /bin/sh -c 'echo "run $0"; eval "$` + launchVariable + `"' $$ 2>&3 3>&- 4>&-)
	status=$?
	echo $status >"$record.status"
	printf '\377%s%03d' "$1" $status
	printf '\377%s%03d' "$1" $status >&3
} 2>/dev/null | cat >&4; } 3>&1 | cat >&2; } 4>&1`

// launcher returns the shell script that runs cmd, and the files to upload first.
// envd's JSON cannot carry text that is long or is not UTF-8.
func launcher(cmd *box.Command, token string) (launch string, files []upload) {
	inFile := func(suffix, content string) string {
		path := runDir + "/" + token + suffix
		// The rm shares the first line, so that line numbers in error messages stay the same.
		files = append(files, text(path, "command -p rm -f "+path+"; "+content))
		return ". " + path
	}
	script := cmd.Script
	if len(script) > box.MaxArgLen {
		script = inFile(".script", script)
	}
	var words []string
	for _, name := range slices.Sorted(maps.Keys(cmd.Env)) {
		words = append(words, name+"="+cmd.Env[name])
	}
	if path, ok := cmd.Env["PATH"]; ok {
		words = append(words, proc.PathVariable+"="+path)
	}
	shell := len(words)
	words = slices.Concat(words, []string{cmp.Or(cmd.Shell, "/bin/sh"), "-lc", script}, cmd.Args)
	if len(cmd.Args) == 0 {
		words = append(words, "sh")
	}
	for i, word := range words {
		words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	if cmd.Shell != "" {
		words[shell] = `"$(command -v ` + words[shell] + ` || echo /bin/sh)"`
	}
	launch = "unset " + launchVariable + "; exec env -- " + proc.PathVariable + `="$PATH" ` + strings.Join(words, " ")
	if !cmd.Stdin {
		launch += " </dev/null"
	}
	if len(launch) > maxInline || !utf8.ValidString(launch) {
		launch = inFile(".launch", launch)
	}
	return launch, files
}

func (m *machine) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	token := rand.Text()
	launch, files := launcher(cmd, token)
	if len(files) > 0 {
		send := func(ctx context.Context) error { return m.upload(ctx, commandUser, files...) }
		if err := m.Retry(ctx, startTimeout, send); err != nil {
			return nil, fmt.Errorf("send the command: %w", err)
		}
	}
	p, err := newProcess(m, token)
	if err != nil {
		return nil, err
	}

	request := shellRequest(superviseScript, token, p.mark, cmd.Dir)
	request.Process.Envs, request.Stdin = map[string]string{launchVariable: launch}, cmd.Stdin
	var hello startLine
	mayHaveRun := false
	err = m.Retry(ctx, startTimeout, func(ctx context.Context) (err error) {
		hello, err = p.tryStart(ctx, request)
		mayHaveRun = mayHaveRun || err != nil && !notDelivered(err)
		return err
	})
	switch {
	case err == nil:
		if p.pid = hello.pid; cmd.Stdin {
			p.stdin = newInput(p.ctx, m, p.pid)
		}
		m.work.Go(func() { p.follow(hello) })
		return p, nil
	case errors.Is(err, box.ErrInvalid):
		err = fmt.Errorf("working directory %q: %w", cmd.Dir, err)
	case mayHaveRun:
		m.work.Go(func() { _ = p.endTree(0) })
		// Wrapping [box.ErrSandboxDead] would make the caller retry.
		err = fmt.Errorf("start the command, which may have run: %s", err.Error())
	default:
		err = fmt.Errorf("start the command: %w", err)
	}
	p.Release()
	return nil, err
}

// A startLine is the first line of superviseScript, and the output that arrived with that line.
type startLine struct {
	pid            int
	events         *stream // nil if an earlier attempt has started the command
	stdout, stderr []byte
}

// tryStart makes one attempt to start the process. The stream outlives ctx.
func (p *process) tryStart(ctx context.Context, request *startRequest) (hello startLine, err error) {
	streamCtx, cancel := context.WithCancel(p.ctx)
	defer context.AfterFunc(ctx, cancel)()
	events, err := p.machine.open(streamCtx, "Start", commandUser, request)
	if err != nil {
		return hello, err
	}
	defer func() {
		if hello.events == nil {
			events.close()
		}
	}()
	for !bytes.Contains(hello.stdout, []byte("\n")) {
		ev, err := events.next()
		if err != nil {
			return hello, err
		}
		hello.stdout, hello.stderr = append(hello.stdout, ev.Data.Stdout...), append(hello.stderr, ev.Data.Stderr...)
		if ev.End != nil || len(hello.stdout)+len(hello.stderr) > maxReply {
			return hello, shellFailure(hello.stderr)
		}
	}
	var line []byte
	line, hello.stdout, _ = bytes.Cut(hello.stdout, []byte("\n"))
	word, value, _ := strings.Cut(string(line), " ")
	hello.pid, err = strconv.Atoi(value)
	switch {
	case word == "nodir":
		return hello, box.ErrInvalid.Errorf("%s", rest.Printable(value))
	case err != nil:
		return hello, shellFailure(slices.Concat(line, []byte(" "), hello.stderr))
	case word == "run":
		hello.events = events
	}
	return hello, nil
}

func shellFailure(output []byte) error {
	return fmt.Errorf("the sandbox's shell failed: %s", rest.Printable(string(output)))
}
