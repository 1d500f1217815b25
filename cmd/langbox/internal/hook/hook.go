// Package hook makes LangBot start langbox as its Box runtime. LangBot has no setting for that. The hook is a one-line
// .pth file in LangBot's Python environment, which replaces the runtime process with langbox.
package hook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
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
)

const (
	fileName = "langbox.pth"
	module   = "langbot_plugin.cli.__init__"
	timeout  = time.Minute
)

// An Environment is the Python that runs LangBot.
type Environment struct {
	Python string
	File   string // the hook's path; the file may not exist

	// Owner is the user who runs Python and writes the hook. Root acts as the owner of the
	// directory, because that owner could otherwise make root run any code.
	Owner box.User
}

// Find returns the environment at path, which is LangBot's directory, a virtual environment or a Python executable.
func Find(ctx context.Context, path string) (*Environment, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	for _, below := range []string{".venv/bin/python", "venv/bin/python", "bin/python", "bin/python3", ""} {
		// Symbolic links are not resolved, because Python finds its virtual environment by the path of the link.
		python := filepath.Join(path, below)
		if info, err := os.Stat(python); err == nil && info.Mode().IsRegular() {
			env := &Environment{Python: python}
			return env, env.inspect(ctx)
		}
	}
	return nil, fmt.Errorf("%s has no .venv, venv or bin/python: name the Python that runs LangBot", path)
}

func (e *Environment) inspect(ctx context.Context) (err error) {
	if e.Owner, err = ownerOf(e.Python); err != nil {
		return err
	}
	const script = `import importlib.util, sys, sysconfig
if sys.version_info < (3, 11): sys.exit("LangBot needs Python 3.11 or later, so this is not its Python")
if not importlib.util.find_spec("langbot_plugin"): sys.exit("langbot_plugin is not installed there, so this is not LangBot's Python")
print(sysconfig.get_path("purelib"))`
	out, err := e.run(ctx, "", "-c", script)
	e.File = filepath.Join(strings.TrimSpace(out), fileName)
	return err
}

// ownerOf returns the owner of the deepest part of path that root does not own. If there is no such
// part, or if this process is not root, ownerOf returns the current user.
func ownerOf(path string) (box.User, error) {
	self := box.CurrentUser()
	if self.UID != 0 {
		return self, nil
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return self, err
	}
	for _, name := range []string{path, resolved} {
		for ; name != "/"; name = filepath.Dir(name) {
			var stat syscall.Stat_t
			if err := syscall.Lstat(name, &stat); err != nil {
				return self, &fs.PathError{Op: "stat", Path: name, Err: err}
			}
			if stat.Uid != 0 {
				return lookUp(int(stat.Uid), int(stat.Gid)), nil
			}
		}
	}
	return self, nil
}

// lookUp returns a user with the groups of a new login. A user who has no account gets only gid.
func lookUp(uid, gid int) box.User {
	owner := box.User{UID: uid, GID: gid}
	if account, err := user.LookupId(strconv.Itoa(uid)); err == nil {
		owner.GID, _ = strconv.Atoi(account.Gid) // On Unix, ids are numbers.
		groups, _ := account.GroupIds()
		for _, group := range groups {
			id, _ := strconv.Atoi(group)
			owner.Groups = append(owner.Groups, id)
		}
	}
	return owner
}

// line returns the text of the hook. Every Python process of the environment runs the hook, so the hook prints nothing and
// matches only LangBot's stdio runtime. If binary has been removed, LangBot's own runtime starts.
func line(binary string) string {
	var literal []byte
	for _, c := range []byte(binary) {
		if c < ' ' || c > '~' || c == '\'' || c == '\\' {
			literal = fmt.Appendf(literal, `\x%02x`, c)
		} else {
			literal = append(literal, c)
		}
	}
	return fmt.Sprintf("import os, sys; sys.orig_argv[1:5] == ['-m', '%s', 'box', '-s'] and os.access(b'%s', os.X_OK) "+
		"and os.execv(b'%[2]s', ['langbox', 'stdio', *sys.orig_argv[4:]])\n", module, literal)
}

// Install writes a hook that starts binary, and tests the hook. If the test fails, Install restores the previous file.
func (e *Environment) Install(ctx context.Context, binary string) error {
	var before []byte
	err := hostfs.As(e.Owner, func() error {
		before, _ = os.ReadFile(e.File) // The file may not exist.
		return e.write([]byte(line(binary)))
	})
	if err != nil {
		return err
	}
	if err = e.check(ctx); err == nil {
		return nil
	}
	return errors.Join(fmt.Errorf("the hook does not work, and was not kept: %w", err), hostfs.As(e.Owner, func() error {
		if before == nil {
			return os.Remove(e.File)
		}
		return e.write(before)
	}))
}

// write replaces the file atomically, so that a starting Python never reads half a line.
func (e *Environment) write(content []byte) error {
	staging := e.File + ".new"
	if err := os.WriteFile(staging, content, 0o644); err != nil {
		return err
	}
	if err := os.Chmod(staging, 0o644); err != nil {
		return err
	}
	return os.Rename(staging, e.File)
}

func (e *Environment) check(ctx context.Context) error {
	child := []string{"-m", module, "box", "-s"}
	if help, err := e.run(ctx, "", append(child, "--help")...); err != nil || !strings.Contains(help, "langbox stdio") {
		return errors.Join(errors.New("the hook did not start langbox: check that LangBot's user can run the langbox binary"), err)
	}
	reply, err := e.run(ctx, `{"seq_id":1,"action":"__ping"}`+"\n", append(child, "--ws-control-port", "0")...)
	if err == nil && !strings.Contains(reply, `"code":0`) {
		return fmt.Errorf("langbox answered a ping with %.200q", reply)
	}
	return err
}

// Installed reports whether there is a hook, and whether it starts binary.
func (e *Environment) Installed(binary string) (present, current bool) {
	var content []byte
	err := hostfs.As(e.Owner, func() (err error) {
		content, err = os.ReadFile(e.File)
		return err
	})
	return err == nil, string(content) == line(binary)
}

// Uninstall removes the hook, and reports whether there was one.
func (e *Environment) Uninstall() (bool, error) {
	err := hostfs.As(e.Owner, func() error { return os.Remove(e.File) })
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

func (e *Environment) run(ctx context.Context, stdin string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, e.Python, args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr, cmd.WaitDelay = "/", strings.NewReader(stdin), &stderr, time.Second
	cmd.Env = os.Environ()
	if e.Owner.UID != os.Geteuid() {
		credential := &syscall.Credential{Uid: uint32(e.Owner.UID), Gid: uint32(e.Owner.GID)}
		for _, gid := range e.Owner.Groups {
			credential.Groups = append(credential.Groups, uint32(gid))
		}
		// The user must not get root's terminal or root's environment variables.
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: credential, Setsid: true}
		cmd.Env = slices.DeleteFunc(cmd.Env, func(entry string) bool {
			return !strings.HasPrefix(entry, "PATH=") && !strings.HasPrefix(entry, "LANGBOX_")
		})
		if account, err := user.LookupId(strconv.Itoa(e.Owner.UID)); err == nil {
			cmd.Env = append(cmd.Env, "HOME="+account.HomeDir)
		}
	}
	cmd.Env = append(cmd.Env, "LANGBOT_BOX_TRUSTED_INSTANCE_UUID=langbox-hook-check", "LANGBOX_LOG_LEVEL=error")
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %.1000q", e.Python, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}
