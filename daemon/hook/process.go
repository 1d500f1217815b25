package hook

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
)

// A Process is a running LangBot.
type Process struct {
	PID     int
	Runtime Runtime

	parent, uid, gid int
	dir              string
	args, env        []string
}

// A Runtime is the Box runtime that a LangBot has started as its child.
type Runtime int

// The runtimes.
const (
	NoRuntime Runtime = iota
	Original
	Langbox
)

// runningLangBots returns the LangBots in this process's PID and network namespaces. Without /proc there are none.
func runningLangBots() (found []*Process) {
	runtimes := map[int]Runtime{} // by the parent's PID
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		// A sandbox can give its processes any command line. Its namespaces keep it from posing as LangBot.
		if !sharesNamespace(dir, "pid") || !sharesNamespace(dir, "net") {
			continue
		}
		switch p := readProcess(dir); {
		case p == nil:
		case hasPrefix(p.args, "langbox", "stdio"):
			runtimes[p.parent] = Langbox
		case hasPrefix(p.args[1:], "-m", module, "box"):
			runtimes[p.parent] = Original
		case p.isLangBot():
			// Any user can choose the arguments of a set-user-id program, so root's process must really run that Python.
			if p.env = readList(dir + "/environ"); p.uid != 0 || sameFile(p.python(), dir+"/exe") {
				found = append(found, p)
			}
		}
	}
	for _, p := range found {
		p.Runtime = runtimes[p.PID]
	}
	return found
}

func sharesNamespace(dir, kind string) bool {
	theirs, err := os.Readlink(dir + "/ns/" + kind)
	ours, _ := os.Readlink("/proc/self/ns/" + kind)
	return err == nil && theirs == ours
}

func hasPrefix(args []string, prefix ...string) bool {
	return len(args) >= len(prefix) && slices.Equal(args[:len(prefix)], prefix)
}

// readProcess returns nil if the process has ended.
func readProcess(dir string) *Process {
	p := &Process{args: readList(dir + "/cmdline")}
	status, _ := os.ReadFile(dir + "/status")
	for label, value := range map[string]*int{"Pid": &p.PID, "PPid": &p.parent, "Uid": &p.uid, "Gid": &p.gid} {
		_, rest, _ := strings.Cut(string(status), "\n"+label+":")
		if _, err := fmt.Sscan(rest, value); err != nil {
			return nil
		}
	}
	p.dir, _ = os.Readlink(dir + "/cwd")
	return p
}

// readList reads strings that end with NUL. It returns at least one string.
func readList(path string) []string {
	content, _ := os.ReadFile(path)
	return strings.Split(strings.TrimSuffix(string(content), "\x00"), "\x00")
}

// isLangBot recognises `python …/langbot`, `python -m langbot`, and `python main.py` in a checkout.
func (p *Process) isLangBot() bool {
	first := slices.IndexFunc(p.args[1:], func(arg string) bool { return !strings.HasPrefix(arg, "-") })
	if first < 0 || !strings.HasPrefix(filepath.Base(p.args[0]), "python") {
		return false
	}
	dir, script := filepath.Split(p.absolute(p.args[1+first]))
	return script == "langbot" || script == "main.py" && exists(dir+"src/langbot")
}

// python returns the path by which the process started Python. /proc/PID/exe has lost the virtual environment.
func (p *Process) python() string {
	if !strings.Contains(p.args[0], "/") {
		for _, dir := range filepath.SplitList(box.Getenv(p.env, "PATH")) {
			if path := p.absolute(filepath.Join(dir, p.args[0])); exists(path) {
				return path
			}
		}
	}
	return p.absolute(p.args[0])
}

func (p *Process) absolute(path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(p.dir, path)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
