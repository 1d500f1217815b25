package hook

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
)

// InstallAsTool tells a user of `uvx langbot` or `pipx run langbot` how to get an environment that lasts.
const InstallAsTool = "as LangBot's user, run `uv tool install langbot` (or `pipx install langbot`); " +
	"run `sudo langbox langbot install`; and from then on, start LangBot with the command `langbot`"

// Find returns the environment at path, which is LangBot's directory, a virtual environment or a Python executable.
func Find(ctx context.Context, path string) (*Environment, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	python := pythonAt(path)
	if python == "" {
		return nil, fmt.Errorf("%s has no .venv, venv or bin/python: name the Python that runs LangBot", path)
	}
	e := newEnvironment(python, nil)
	for _, p := range runningLangBots() {
		if e.sameAs(p.python()) {
			e.Process = p
		}
	}
	return e, e.Inspect(ctx)
}

// pythonAt does not resolve symbolic links, because Python finds its virtual environment by the path of the link.
func pythonAt(path string) string {
	for _, below := range []string{".venv/bin/python", "venv/bin/python", "bin/python", "bin/python3", ""} {
		if python := filepath.Join(path, below); isRegular(python) {
			return python
		}
	}
	return ""
}

func isRegular(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// Discover returns the running LangBots, and then the other LangBots of this user and of the user who ran sudo.
// It runs no program, so each File is a guess until [Environment.Inspect] is called.
func Discover() (found []*Environment) {
	for _, p := range runningLangBots() {
		found = append(found, newEnvironment(p.python(), p))
	}
	for _, path := range usualPlaces() {
		python := pythonAt(path)
		if python == "" || slices.ContainsFunc(found, func(e *Environment) bool { return e.sameAs(python) }) {
			continue
		}
		e := newEnvironment(python, nil)
		if e.File != "" && (exists(e.prefix()+"/bin/langbot") || exists(path+"/src/langbot")) {
			found = append(found, e)
		}
	}
	return found
}

// usualPlaces returns the paths that may be a checkout or a virtual environment of LangBot.
func usualPlaces() []string {
	here, _ := os.Getwd()
	onPath, _ := exec.LookPath("langbot")
	places, commands, homes := []string{here}, []string{onPath}, []string{os.Getenv("HOME")}
	if caller, err := user.Lookup(os.Getenv("SUDO_USER")); err == nil {
		homes = append(homes, caller.HomeDir)
	}
	for _, home := range homes {
		places, commands = append(places, home+"/LangBot"), append(commands, home+"/.local/bin/langbot")
	}
	// uv and pipx install the command as a link into its virtual environment.
	for _, command := range commands {
		if script, err := filepath.EvalSymlinks(command); err == nil {
			places = append(places, filepath.Dir(filepath.Dir(script)))
		}
	}
	return slices.DeleteFunc(places, func(path string) bool { return !filepath.IsAbs(path) })
}

func newEnvironment(python string, p *Process) *Environment {
	e := &Environment{Python: python, Process: p, Owner: box.CurrentUser()}
	home := os.Getenv("HOME")
	if p != nil {
		home = box.Getenv(p.env, "HOME")
	}
	paths := []string{python}
	for _, root := range []string{e.prefix(), e.prefix() + "/local", home + "/.local"} {
		sdks, _ := filepath.Glob(globEscaper.Replace(root) + "/lib/python3*/*-packages/langbot_plugin*")
		if len(sdks) > 0 {
			e.File, paths = filepath.Join(filepath.Dir(sdks[0]), fileName), append(paths, sdks[0])
			break
		}
	}
	switch {
	case e.Owner.UID != 0:
	case p != nil && p.uid != 0:
		e.Owner = lookUp(p.uid, p.gid) // The user chose the path, so root must not run it even if root owns it.
	default:
		e.Owner = ownerOf(paths)
	}
	return e
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`)

// prefix returns the directory that has Python's bin and lib.
func (e *Environment) prefix() string { return filepath.Dir(filepath.Dir(e.Python)) }

func (e *Environment) sameAs(python string) bool {
	return sameFile(filepath.Dir(e.Python), filepath.Dir(python))
}

func sameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

// Cached reports whether the environment is an entry of a cache, which the next upgrade replaces.
// uv and pipx mark their caches by the Cache Directory Tagging standard.
// uv also marks each virtual environment itself.
func (e *Environment) Cached() bool {
	dir := e.prefix()
	for range 2 {
		if dir = filepath.Dir(dir); exists(dir + "/CACHEDIR.TAG") {
			return true
		}
	}
	return false
}

// IsUVTool reports whether `uv tool install` created the environment.
func (e *Environment) IsUVTool() bool { return exists(e.prefix() + "/uv-receipt.toml") }

// Choose returns the one LangBot that a command without a path refers to. A running LangBot comes before the others.
func Choose(found []*Environment) (*Environment, error) {
	lasting := slices.DeleteFunc(slices.Clone(found), (*Environment).Cached)
	running := slices.DeleteFunc(slices.Clone(lasting), func(e *Environment) bool { return e.Process == nil })
	if len(running) > 0 {
		lasting = running
	}
	switch {
	case len(found) == 0:
		return nil, fmt.Errorf("found no LangBot: name its directory, its virtual environment or its Python. "+
			"If you start it with uvx, then %s", InstallAsTool)
	case len(lasting) == 0:
		return found[0], nil
	case slices.ContainsFunc(lasting, func(e *Environment) bool { return !e.sameAs(lasting[0].Python) }):
		return nil, fmt.Errorf("found more than one LangBot, so name the Python of one: %v", lasting)
	}
	return lasting[0], nil
}
