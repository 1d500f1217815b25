//go:build linux

package gateway

import (
	"fmt"
	"io"
	"net"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"langbox/internal/gateway/packages"
	"langbox/internal/hostfs"
)

const (
	maxLauncherWords = 4 // as in `python -I -m pip`

	// A look at an installer is the daemon's work, outside the sandbox's CPU limit.
	maxProcBytes, maxSettingsBytes = 32 << 10, 8 << 10
	looksPerSecond, lookBurst      = 5, 200
)

var (
	// installer matches the path of a program that the cache serves.
	installer = regexp.MustCompile(
		`^([^:]*/)?(npm|npx|pnp[mx]|yarn(pkg)?|bunx?|pip|__pip-runner__|uvx?)(-cli|-?[\d.]+)?(\.[cm]?js|\.py)?$`)

	// ownTrust matches the variables, options and settings with which installers choose their certificates.
	ownTrust = regexp.MustCompile(strings.Join(TrustVariables, "|") +
		`|(?im:--ca(cert)?\b|--cert\b|pip_cert|cafile|^\s*(ca|cert)(\[\])?\s*[=:])`)
)

// settingsFiles are those of the installers, in HOME or in a project.
var settingsFiles = []string{
	".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", ".bunfig.toml", ".config/pnpm/rc",
	".config/pip/pip.conf", ".pip/pip.conf",
}

// wantsCache reports whether the gateway serves a connection to an optional site. A refused certificate cannot be taken
// back, so the gateway ends TLS only for an installer that names no authority. Other programs get the real server.
func (g *Gateway) wantsCache(from net.Addr, site *Site) bool {
	if g.distrust.seen.Load() {
		return false
	} else if !site.TLS {
		return true
	}
	pid := g.Holder(from)
	if pid == 0 {
		return true
	}
	dir := fmt.Sprint("/proc/", pid)
	args := readProc(dir + "/cmdline")
	words := strings.Fields(strings.ReplaceAll(args, "\x00", " "))
	if !slices.ContainsFunc(words[:min(len(words), maxLauncherWords)], installer.MatchString) {
		return false
	}
	return !g.lookLimit.Allow() || !ownTrust.MatchString(args) && !g.hasOwnTrust(dir)
}

// hasOwnTrust looks at the variables and the files of the process with that directory in /proc.
func (g *Gateway) hasOwnTrust(dir string) bool {
	env := map[string]string{}
	for entry := range strings.SplitSeq(readProc(dir+"/environ"), "\x00") {
		name, value, _ := strings.Cut(entry, "=")
		if env[name] = value; ownTrust.MatchString(name) && !slices.Contains(g.Env, entry) {
			return true
		}
	}

	root, err := os.OpenRoot(dir + "/root")
	if err != nil {
		return false
	}
	defer root.Close()
	cwd, _ := os.Readlink(dir + "/cwd") // The process may have ended.
	files := []string{
		packages.GlobalNpmrc, "/etc/pip.conf", env["VIRTUAL_ENV"] + "/pip.conf",
		env["PIP_CONFIG_FILE"], env["NPM_CONFIG_USERCONFIG"],
	}
	for _, name := range settingsFiles {
		files = append(files, name, env["HOME"]+"/"+name)
	}
	return slices.ContainsFunc(files, func(name string) bool {
		if !path.IsAbs(name) {
			name = path.Join(cwd, name)
		}
		return ownTrust.Match(readSettings(root, "."+name))
	})
}

func readProc(name string) string {
	file, err := os.Open(name)
	if err != nil {
		return ""
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxProcBytes)) // A part is enough for a guess.
	return string(text)
}

// readSettings reads no more than a file's size, so that a file of the kernel cannot make the daemon wait.
func readSettings(root *os.Root, name string) (text []byte) {
	file, err := hostfs.OpenRegular(root, name)
	if err != nil {
		return nil
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil {
		text, _ = io.ReadAll(io.LimitReader(file, min(info.Size(), maxSettingsBytes))) // A part is enough for a guess.
	}
	return text
}
