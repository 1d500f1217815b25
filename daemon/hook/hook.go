// Package hook makes LangBot start langbox as its Box runtime. LangBot has no setting for that. The hook is a one-line
// .pth file in LangBot's Python environment, which replaces the runtime process with langbox, and loads [Source].
package hook

import (
	"bytes"
	"context"
	"crypto/rand"
	_ "embed" // for Source
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/internal/loose"
	"langbox/internal/setting"
	"langbox/internal/statedir"
	"langbox/rpc/wire"
)

const (
	fileName = "langbox.pth"
	module   = "langbot_plugin.cli.__init__"
	timeout  = time.Minute

	maxFileSize = 64 << 10
)

// An Environment is the Python that runs LangBot.
type Environment struct {
	Python  string
	File    string   // the hook's path; the file may not exist
	Process *Process // nil if LangBot is not running

	// Owner is the user who runs Python and writes the hook. Root acts as the owner of the
	// environment, because that owner could otherwise make root run any code.
	Owner box.User
}

func (e *Environment) String() string {
	if e.Process == nil {
		return strconv.QuoteToGraphic(e.Python)
	}
	return fmt.Sprintf("%s (process %d)", strconv.QuoteToGraphic(e.Python), e.Process.PID)
}

// Inspect asks Python whether it has LangBot, and sets File.
func (e *Environment) Inspect(ctx context.Context) error {
	const script = `import importlib.util, site, sys, sysconfig
if sys.version_info < (3, 11): sys.exit("LangBot needs Python 3.11 or later, so this is not its Python")
sdk = importlib.util.find_spec("langbot_plugin")
if not sdk: sys.exit("langbot_plugin is not installed there, so this is not LangBot's Python")
own = site.getusersitepackages()
print(own if any(path.startswith(own) for path in sdk.submodule_search_locations) else sysconfig.get_path("purelib"))`
	out, err := e.output(ctx, "-c", script)
	e.File = filepath.Join(strings.TrimSpace(out), fileName)
	return err
}

// ownerOf returns the first owner other than root of a path, of its parents, or of what a link among them names.
func ownerOf(paths []string) box.User {
	seen := map[string]bool{"/": true}
	for i := 0; i < len(paths); i++ {
		for name := paths[i]; !seen[name]; name = filepath.Dir(name) {
			seen[name] = true
			var stat syscall.Stat_t
			if syscall.Lstat(name, &stat) != nil {
				const nobody = 65534
				return box.User{UID: nobody, GID: nobody} // Any user might create the missing file.
			}
			if stat.Uid != 0 {
				return lookUp(int(stat.Uid), int(stat.Gid))
			}
			if target, err := os.Readlink(name); err == nil {
				if parent, _ := filepath.EvalSymlinks(filepath.Dir(name)); !filepath.IsAbs(target) {
					target = filepath.Join(parent, target)
				}
				paths = append(paths, target)
			}
		}
		if resolved, err := filepath.EvalSymlinks(paths[i]); err == nil && !seen[resolved] {
			paths = append(paths, resolved)
		}
	}
	return box.CurrentUser()
}

// lookUp returns a user with the groups of a new login. A user who has no account gets only gid.
func lookUp(uid, gid int) box.User {
	if owner, err := setting.LookupUser(strconv.Itoa(uid)); err == nil && owner.UID == uid {
		return owner
	}
	return box.User{UID: uid, GID: gid}
}

// Source is the Python that runs inside LangBot, and keeps its chats apart.
//
//go:embed python/sitecustomize.py
var Source string

// loader runs in every Python process of the environment, so it prints nothing and acts only in LangBot and in its
// stdio runtime. It gets [Source] from the binary, so that an upgrade of langbox also upgrades the hook.
// If the binary has been removed, LangBot runs with its own runtime.
const loader = `import os, sys
binary = b'%s'
if sys.orig_argv[1:5] == ['-m', '%s', 'box', '-s'] and os.access(binary, os.X_OK):
    os.execv(binary, ['langbox', 'stdio', *sys.orig_argv[4:]])
class Langbox:
    def find_spec(self, name, *_):
        if name == 'langbot.pkg':
            import contextlib, subprocess
            with contextlib.suppress(Exception):
                source = subprocess.check_output([binary, 'langbot', 'hook'], stderr=subprocess.DEVNULL, timeout=60)
                exec(compile(source, '<langbox hook>', 'exec'), {'__name__': 'langbox_hook'})
sys.meta_path.insert(0, Langbox())
`

// line returns the text of the .pth file, in which Python runs only single lines that start with import.
func line(binary string) string {
	var literal []byte
	for _, c := range []byte(binary) {
		if c < ' ' || c > '~' || c == '\'' || c == '\\' {
			literal = fmt.Appendf(literal, `\x%02x`, c)
		} else {
			literal = append(literal, c)
		}
	}
	return fmt.Sprintf("import sys; exec(%q, {})\n", fmt.Sprintf(loader, literal, module))
}

// Install writes a hook that starts binary, tests the hook, and returns the engine that
// LangBot will get. If the test fails, Install restores the previous file.
func (e *Environment) Install(ctx context.Context, binary string) (engine string, err error) {
	before := e.read()
	if err := hostfs.As(e.Owner, func() error { return e.write([]byte(line(binary))) }); err != nil {
		return "", fmt.Errorf("write the hook as user %d: %w; "+
			"if another user owns the environment, name its path and use sudo", e.Owner.UID, err)
	}
	if engine, err = e.check(ctx); err == nil {
		return engine, nil
	}
	return "", errors.Join(fmt.Errorf("the hook was not kept: %w", err), hostfs.As(e.Owner, func() error {
		if before == nil {
			return os.Remove(e.File)
		}
		return e.write(before)
	}))
}

// read returns the start of the hook's file, or nil if there is no file.
func (e *Environment) read() (content []byte) {
	_ = hostfs.As(e.Owner, func() error {
		file, err := os.OpenFile(e.File, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		_ = file.SetDeadline(time.Now().Add(time.Second)) // Only a FIFO has a deadline.
		content, err = io.ReadAll(io.LimitReader(file, maxFileSize))
		return err
	})
	return content
}

// write replaces the file atomically, so that a starting Python never reads half a line.
func (e *Environment) write(content []byte) error {
	staging := e.File + ".new"
	if err := statedir.WritePublic(staging, string(content)); err != nil {
		return err
	}
	return os.Rename(staging, e.File)
}

var errNotStarted = errors.New("it did not start langbox: check that LangBot's user can run the langbox binary")

// check starts the runtime as LangBot does, and returns the engine of LangBot's backend.
// The runtime tries a sandbox for that answer.
func (e *Environment) check(ctx context.Context) (engine string, err error) {
	child := []string{"-m", module, "box", "-s"}
	if help, err := e.output(ctx, append(child, "--help")...); err != nil || !strings.Contains(help, "langbox stdio") {
		return "", errors.Join(errNotStarted, err)
	}
	// Only the settings that choose an engine are sent, because LangBot's paths are relative to its own directory.
	var settings struct {
		Backend json.RawMessage `json:"backend,omitempty"`
		E2B     json.RawMessage `json:"e2b,omitempty"`
		Local   struct {
			Image json.RawMessage `json:"image,omitempty"`
		} `json:"local"`
	}
	sections := e.boxSection()
	settings.Backend, settings.E2B = sections["backend"], sections["e2b"]
	_ = loose.Decode(sections["local"], &settings.Local) // A bad section keeps the default image.
	text, _ := json.Marshal(settings)                    // The values were decoded from JSON.
	variables := append(withPrefix(e.environ(), "E2B_"),
		"LANGBOT_BOX_CONFIG="+string(text), "LANGBOT_BOX_CONTROL_TOKEN="+rand.Text()+rand.Text())

	var backend struct {
		Available     bool
		Engine, Error string
	}
	args := slices.Concat(child, []string{"--ws-control-port", "0"})
	err = e.run(ctx, args, variables, func(ctx context.Context, stdout io.Reader, stdin io.Writer) error {
		peer := &wire.Peer{Transport: wire.Stdio(stdout, stdin), Log: slog.New(slog.DiscardHandler)}
		go func() { _ = peer.Serve(ctx) }() // Call reports a failure.
		return peer.Call(ctx, "box_get_backend_info", nil, struct{}{}, &backend)
	})
	if err == nil && !backend.Available {
		err = fmt.Errorf("no engine works on this machine: %.2000s; see `langbox doctor`", backend.Error)
	}
	return backend.Engine, err
}

// Installed reports whether there is a hook, and whether it starts binary.
func (e *Environment) Installed(binary string) (present, current bool) {
	content := e.read()
	return content != nil, string(content) == line(binary)
}

// Uninstall removes the hook, and reports whether there was one.
func (e *Environment) Uninstall() (bool, error) {
	err := hostfs.As(e.Owner, func() error { return os.Remove(e.File) })
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func (e *Environment) output(ctx context.Context, args ...string) (string, error) {
	var out []byte
	err := e.run(ctx, args, nil, func(_ context.Context, stdout io.Reader, _ io.Writer) (err error) {
		out, err = io.ReadAll(io.LimitReader(stdout, maxFileSize))
		return err
	})
	return string(out), err
}

// run runs Python as the owner. Python's input stays open until talk returns.
func (e *Environment) run(
	ctx context.Context, args, variables []string, talk func(ctx context.Context, stdout io.Reader, stdin io.Writer) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, e.Python, args...)
	cmd.Dir, cmd.Env, cmd.Stderr, cmd.WaitDelay = "/", os.Environ(), &stderr, time.Second
	if os.Geteuid() == 0 {
		// Another user must not get root's variables.
		// Root must not load code from the HOME or PYTHONPATH that sudo has kept.
		cmd.Env = withPrefix(cmd.Env, "PATH=", "LANGBOX_", "CONTAINERD_ADDRESS=")
		if account, err := user.LookupId(strconv.Itoa(e.Owner.UID)); err == nil {
			cmd.Env = append(cmd.Env, "HOME="+account.HomeDir)
		}
	}
	if e.Owner.UID != os.Geteuid() {
		credential := &syscall.Credential{Uid: uint32(e.Owner.UID), Gid: uint32(e.Owner.GID)}
		for _, gid := range e.Owner.Groups {
			credential.Groups = append(credential.Groups, uint32(gid))
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: credential, Setsid: true} // The user must not get root's terminal.
	}
	cmd.Env = append(cmd.Env, variables...)
	cmd.Env = append(cmd.Env, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=langbox-hook-check", "LANGBOX_LOG_LEVEL=error")

	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = stdout.Close() })() // A child of Python may keep the pipe open.
	err := talk(ctx, stdout, stdin)
	_ = stdin.Close()
	if failure := cmd.Wait(); failure != nil {
		err = failure
	}
	if err != nil {
		return fmt.Errorf("%s: %w: %.1000q", e.Python, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}

func withPrefix(environ []string, prefixes ...string) []string {
	return slices.DeleteFunc(slices.Clone(environ), func(entry string) bool {
		return !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
}
