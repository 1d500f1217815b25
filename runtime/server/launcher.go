package server

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"

	"langbox/box"
)

// A launcher is a command that downloads a package, and then runs a program from it.
type launcher struct {
	options []string // the launcher and its options
	spec    string   // the package, or the program if an option names the package
	args    []string // the program's
	name    string   // the package without its version
}

// The options that langbox understands, and whether each takes a value.
var launcherOptions = map[string]map[string]bool{
	"npx": {
		"-y": false, "--yes": false, "-q": false, "--quiet": false, "-s": false, "--silent": false, "--": false,
		"-p": true, "--package": true, "--registry": true,
	},
	"uvx": {
		"-q": false, "--quiet": false, "--isolated": false, "--no-progress": false, "--native-tls": false, "--": false,
		"--from": true, "--with": true, "-p": true, "--python": true, "--prerelease": true,
		"-i": true, "--index": true, "--index-url": true, "--default-index": true, "--extra-index-url": true,
	},
}

var (
	packageName = regexp.MustCompile(`^(@[\w.-]+/)?\w[\w.-]*`)
	// A package in a directory or an archive can change at any time.
	localPackage = regexp.MustCompile(`^([./~]|file:)|\.(tgz|whl|tar\.gz)$`)
)

// parseLauncher returns nil for any other command, and for a form that it does not know.
func parseLauncher(argv []string) *launcher {
	known, source := launcherOptions[path.Base(argv[0])], ""
	for i := 1; known != nil && i < len(argv); i++ {
		if !strings.HasPrefix(argv[i], "-") {
			l := &launcher{options: argv[:i], spec: argv[i], args: argv[i+1:]}
			if l.name = nameOfPackage(cmp.Or(source, l.spec)); l.name == "" || localPackage.MatchString(l.spec) {
				return nil
			}
			return l
		}

		option, value, hasValue := strings.Cut(argv[i], "=")
		takesValue, isKnown := known[option]
		if takesValue && !hasValue && i+1 < len(argv) {
			i++
			value = argv[i]
		}
		if !isKnown || localPackage.MatchString(value) {
			return nil
		}
		if option == "--from" || option == "--package" || option == "-p" && path.Base(argv[0]) == "npx" {
			source = cmp.Or(source, value)
		}
	}
	return nil
}

// nameOfPackage leaves out a version, and the parts of a URL that can hold a token.
func nameOfPackage(spec string) string {
	if strings.Contains(spec, ":") {
		spec, _, _ = strings.Cut(spec, "#")
		spec, _, _ = strings.Cut(spec, "?")
		return strings.TrimSuffix(packageName.FindString(path.Base(spec)), ".git")
	}
	return packageName.FindString(spec)
}

// request is what decides the installation.
func (l *launcher) request() []string { return append(slices.Clone(l.options), l.spec) }

func (l *launcher) wantsLatest() bool {
	return slices.ContainsFunc(l.request(), func(word string) bool { return strings.HasSuffix(word, "@latest") })
}

// npm runs the program through its script shell. This shell notes the program's path instead.
// The scripts of packages go to the real shell.
const (
	npxShellName = "shell"
	npxShell     = `#!/bin/sh
[ "$npm_lifecycle_event" = npx ] || { unset npm_config_script_shell; exec /bin/sh "$@"; }
staging=${0%/*}
eval "set -- $2"
command -v "$1" >"$staging/` + foundName + `"
`
)

// foundName is the file in which an installation leaves the path of the program.
const foundName = "program"

// installCommand runs the real launcher with an empty cache in the staging directory, and does not start the server.
// An upgrade does not wait for a registry that is down, because the old version can serve.
func (l *launcher) installCommand(isUpgrade bool) *box.Command {
	staging := inSandbox(stagingDir)
	script := `export npm_config_cache=` + staging + ` UV_CACHE_DIR=` + staging + `
export npm_config_yes=true npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false
`
	if isUpgrade {
		script += "export npm_config_fetch_retries=0 UV_HTTP_RETRIES=0\n"
	}
	if path.Base(l.options[0]) == "npx" {
		script += `npm_config_script_shell=` + staging + "/" + npxShellName + ` exec "$@" >&2`
		return &box.Command{Script: script, Args: append([]string{"sh"}, l.request()...)}
	}

	args := slices.DeleteFunc(slices.Clone(l.options), func(option string) bool { return option == "--" })
	if !slices.ContainsFunc(args, func(option string) bool { return strings.HasPrefix(option, "--from") }) {
		args = append(args, "--from", l.spec)
	}
	const which = "import shutil, sys; print(shutil.which(sys.argv[1]) or '')"
	args = append(args, "python", "-I", "-c", which, nameOfPackage(l.spec))
	return &box.Command{Script: script + `exec "$@" >` + staging + "/" + foundName, Args: append([]string{"sh"}, args...)}
}

// installedProgram splits the path of a program in the staging directory into its environment and the rest.
// Both launchers make environments that can be moved.
var installedProgram = regexp.MustCompile(`/` + stagingDir + `/((?:_npx|archive-v\d+|environments-v\d+/[^/]+)/[^/]+)/` +
	`((?:node_modules/\.bin|bin)/[^/\n]+)\n$`)

// runCommand starts an installed program with the PATH that its launcher would give it.
func (l *launcher) runCommand(program string) (script string, args []string) {
	return `PATH=${0%/*}:$PATH; exec "$0" "$@"`, append([]string{path.Join(inSandbox(installDir), program)}, l.args...)
}
