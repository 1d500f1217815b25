package remote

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

	"langbox/box"
	"langbox/internal/proc"
)

const (
	startTimeout   = 2 * time.Minute
	launchVariable = "LANGBOX_LAUNCH"
	maxInline      = 100 << 10 // bytes of a launch script that is sent in a variable
	firstTreeMark  = 1 << 30
)

// superviseScript adds the process control that envd lacks. Its arguments are the command's token, its tree's mark and its directory.
//
//   - Only the attempt that creates the pid file runs the command, so a Start can be repeated.
//   - envd reports an end only once background children have closed the pipes. So both
//     streams get a trailer when the command exits, and a file keeps its status.
//   - The pipes to cat belong to the user. Otherwise the command could not open /dev/stdout.
//   - The mark is an rlimit that Linux no longer enforces. Every descendant inherits it,
//     even after a change of session, parent or environment.
const superviseScript = `
record=` + runDir + `/$1
cd "$3" 2>/dev/null || { why=$(mkdir -p "$3" 2>&1 && cd "$3" 2>&1) && cd "$3"; } || { echo "nodir ${why##*: }"; exit; }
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
	if words = append(append(words, cmp.Or(cmd.Shell, "/bin/sh"), "-lc", script), cmd.Args...); len(cmd.Args) == 0 {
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

// Start implements [box.Sandbox]. A budget cannot be enforced, and only marks a managed process.
func (s *sandbox) Start(ctx context.Context, cmd *box.Command) (box.Process, error) {
	if s.ctx.Err() != nil {
		return nil, context.Cause(s.ctx)
	}
	if cmd.Terminal != nil {
		return nil, box.ErrUnsupported.Errorf("an E2B sandbox has no terminals: use -i without -t")
	}
	if err := s.mirror.Push(ctx); err != nil {
		return nil, err
	}
	token := rand.Text()
	launch, files := launcher(cmd, token)
	if len(files) > 0 {
		if err := s.withRetry(ctx, startTimeout, func(ctx context.Context) error { return s.envd.upload(ctx, commandUser, files...) }); err != nil {
			return nil, fmt.Errorf("send the command: %w", err)
		}
	}
	p, err := newProcess(s, cmd, token)
	if err != nil {
		return nil, err
	}
	request := shellRequest(superviseScript, token, p.mark, cmd.Dir)
	request.Process.Envs, request.Stdin = map[string]string{launchVariable: launch}, cmd.Stdin
	var hello startLine
	mayHaveRun := false
	err = s.withRetry(ctx, startTimeout, func(ctx context.Context) (err error) {
		hello, err = p.tryStart(ctx, request)
		mayHaveRun = mayHaveRun || err != nil && !notDelivered(err)
		return err
	})
	switch {
	case err == nil:
		s.work.Go(func() { p.follow(hello) })
		return p, nil
	case errors.Is(err, box.ErrInvalid):
		err = fmt.Errorf("working directory %q: %w", cmd.Dir, err)
	case mayHaveRun:
		s.work.Go(func() { _ = p.endTree(0) })
		err = fmt.Errorf("start the command, which may have run: %s", err.Error()) // Wrapping [box.ErrSandboxDead] would make the caller retry.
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
	events, err := p.sandbox.envd.open(streamCtx, "Start", commandUser, request)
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
			return hello, fmt.Errorf("the sandbox's shell failed: %s", printable(string(hello.stderr)))
		}
	}
	var line []byte
	line, hello.stdout, _ = bytes.Cut(hello.stdout, []byte("\n"))
	word, rest, _ := strings.Cut(string(line), " ")
	hello.pid, err = strconv.Atoi(rest)
	switch {
	case word == "nodir":
		return hello, box.ErrInvalid.Errorf("%s", printable(rest))
	case err != nil:
		return hello, fmt.Errorf("the sandbox's shell failed: %s", printable(string(line)+" "+string(hello.stderr)))
	case word == "run":
		hello.events = events
	}
	return hello, nil
}
