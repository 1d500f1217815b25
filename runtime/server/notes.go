package server

import (
	"fmt"
	"io"
	"os"
	"os/user"
	"path"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/proc"
)

// note adds a line to the standard error that LangBot shows. LangBot takes its log level from ERROR and WARNING.
func (p *Process) note(format string, args ...any) {
	fmt.Fprintf(p.stderr, "\n[langbox] %s\n", fmt.Sprintf(format, args...))
}

// copyStderr returns once the process has exited.
func (p *Process) copyStderr(from box.Process) {
	_, _ = proc.Drain(io.MultiWriter(p.stderr, &loginWatcher{process: p}), from.Stderr())
}

// loginCallback matches the address to which a browser returns after an OAuth login.
var loginCallback = regexp.MustCompile(`(?i)(?:callback|redirect).{0,60}?` +
	`(?:localhost|127\.0\.0\.1)(?::|%3A)(\d{2,5})\D`)

// A loginWatcher explains, once, why a login cannot finish.
type loginWatcher struct {
	process *Process
	recent  []byte
	scanned int
}

func (w *loginWatcher) Write(text []byte) (int, error) {
	const overlap, maxScanned = 200, 1 << 20 // A server asks for a login early.
	if w.scanned > maxScanned || !w.process.request.Backend.Traits().Confined() {
		return len(text), nil
	}
	w.recent, w.scanned = append(w.recent[max(0, len(w.recent)-overlap):], text...), w.scanned+len(text)
	if match := loginCallback.FindSubmatch(w.recent); match != nil {
		w.scanned += maxScanned
		w.process.note("WARNING: The server waits for a login at localhost:%[1]s, which is inside its sandbox. "+
			"Run `sudo langbox forward %[2]s %[1]s` on the host, and then open the link.", match[1], w.process.server.Name)
	}
	return len(text), nil
}

const notFound = 127 // the shell's exit code

// explain names the likely cause of a failure before the handshake, if that cause is the sandbox.
func (p *Process) explain(code int) {
	traits, argv := p.request.Backend.Traits(), lastCommand(p.command.Args[1:])
	words, _ := programWords(argv)
	program, script := path.Base(argv[0]), words[len(words)-1]
	isFile := sourceFile.MatchString(script) || strings.HasPrefix(script, "./")
	switch {
	case isFile && !path.IsAbs(script) && p.command.Dir == inSandbox(workDir):
		p.note("ERROR: A server does not start in /workspace, where chats could replace its code. " +
			"Put the program in LangBot's box.local.allowed_mount_roots, and give its absolute path.")
	case !traits.Isolated:
	case program == "docker" || program == "podman":
		p.note("ERROR: `%s` cannot run containers inside a sandbox. Use the server's npx or uvx command. "+
			"Or run the container yourself, and add it to LangBot as an HTTP server.", program)
	case code != notFound || !plainName.MatchString(program):
	case !traits.HostPrograms:
		p.note("ERROR: The image may lack `%s`. Choose an image that has it in the server's box options.", program)
	default:
		p.explainHidden(program)
	}
}

// explainHidden looks for a program where the host's user may have installed it.
func (p *Process) explainHidden(program string) {
	host, home := p.request.Host, box.Getenv(p.request.Env, "HOME")
	if account, err := user.LookupId(strconv.Itoa(host.User.UID)); err == nil && home == "" {
		home = account.HomeDir
	}
	var found []string
	_ = hostfs.As(host.User, func() error { // nothing is found if this fails
		dirs, _ := filepath.Glob(home + "/.nvm/versions/node/*/bin") // a bad pattern matches nothing
		dirs = append(dirs, home+"/.local/bin", home+"/.cargo/bin", home+"/.bun/bin")
		for _, dir := range append(filepath.SplitList(box.Getenv(p.request.Env, "PATH")), dirs...) {
			if _, err := os.Stat(filepath.Join(dir, program)); err == nil && found == nil && filepath.IsAbs(dir) {
				found = neededPaths(dir, hostfs.ResolveSetting(filepath.Join(dir, program)))
			}
		}
		return nil
	})

	if found == nil {
		p.note("ERROR: The host may lack `%s`. Install it in /usr/local, or use npx or uvx.", program)
		return
	}
	p.note("ERROR: The host has `%s`, but where a sandbox cannot see it. Add %s to jail.read_only_paths "+
		"in the operator's file, and reload langbox.", program, strings.Join(found, " and "))
}

// neededPaths returns the directories that a jail needs for a program, which may be a link from dir to target.
func neededPaths(dir, target string) []string {
	switch prefix := filepath.Dir(dir); {
	case filepath.Dir(target) == dir:
		return []string{dir}
	case box.Within(target, prefix+"/lib"): // nvm
		return []string{prefix}
	}
	return []string{dir, filepath.Dir(filepath.Dir(target))} // pipx
}
