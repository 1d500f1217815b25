package remote

import (
	"bytes"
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
	maxInline      = 100 << 10 // of a launch that travels as a variable
	firstTreeMark  = 1 << 30
)

// superviseScript makes up for what envd lacks. Its arguments are the command's token, its tree's mark and its folder.
//
//   - Only the first to make the pid file runs the command, so a Start can be repeated.
//   - envd reports an end only once background children have closed the pipes. So both
//     streams get a trailer when the command exits, and a file keeps its status.
//   - The pipes to cat are the user's own, without which /dev/stdout could not be opened.
//   - The mark is a limit that Linux no longer applies and every descendant inherits,
//     whatever becomes of its session, its parent or its environment.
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

// launcher returns the shell text that becomes cmd, and the files that must be there first.
// What is long, or is not UTF-8, cannot travel in envd's JSON.
func launcher(cmd *box.Command, token string) (launch string, files []upload) {
	inFile := func(suffix, content string) string {
		path := runDir + "/" + token + suffix
		// On the first line, so that error messages count lines as they would otherwise.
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
	if words = append(append(words, "/bin/sh", "-lc", script), cmd.Args...); len(cmd.Args) == 0 {
		words = append(words, "sh")
	}
	for i, word := range words {
		words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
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
	if err := s.push(ctx); err != nil {
		return nil, err
	}
	token := rand.Text()
	launch, files := launcher(cmd, token)
	if len(files) > 0 {
		if err := s.persist(ctx, startTimeout, func(ctx context.Context) error { return s.envd.upload(ctx, commandUser, files...) }); err != nil {
			return nil, fmt.Errorf("send the command: %w", err)
		}
	}
	p, err := newProcess(s, cmd, token)
	if err != nil {
		return nil, err
	}
	request := shellRequest(superviseScript, token, p.mark, cmd.Dir)
	request.Process.Envs, request.Stdin = map[string]string{launchVariable: launch}, cmd.Stdin
	var hello greeting
	mayHaveRun := false
	err = s.persist(ctx, startTimeout, func(ctx context.Context) (err error) {
		hello, err = p.greet(ctx, request)
		mayHaveRun = mayHaveRun || err != nil && !unheard(err)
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
		err = fmt.Errorf("start the command, which may have run: %s", err.Error()) // so not as [box.ErrSandboxDead]
	default:
		err = fmt.Errorf("start the command: %w", err)
	}
	p.Release()
	return nil, err
}

// A greeting is the first line of superviseScript, and what came with it.
type greeting struct {
	pid            int
	events         *stream // nil if an earlier attempt has started the command
	stdout, stderr []byte
}

// greet makes one attempt to start the process. The stream outlives ctx.
func (p *process) greet(ctx context.Context, request *startRequest) (hello greeting, err error) {
	streamCtx, abandon := context.WithCancel(p.ctx)
	defer context.AfterFunc(ctx, abandon)()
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
		news, err := events.next()
		if err != nil {
			return hello, err
		}
		hello.stdout, hello.stderr = append(hello.stdout, news.Data.Stdout...), append(hello.stderr, news.Data.Stderr...)
		if news.End != nil || len(hello.stdout)+len(hello.stderr) > maxReply {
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
