package server

import (
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"langbox/box"
)

var (
	// interpreter matches the programs whose first operand is the real program.
	interpreter = regexp.MustCompile(`^(/.*/)?((ba|da|z)?sh|node(js)?|python[\d.]*|deno|bunx?|tsx|ts-node|uvx?|` +
		`np[mx]|pnp[mx]|yarn|pipx|poetry|java|ruby|perl|php|dotnet|go|env|exec|cd|\.|source|fastmcp|mcp)$`)
	subcommand = regexp.MustCompile(`^(run|exec|x|dlx|tool|start|\w+=.*)$`)
	// noValue matches the options of interpreters that do not take the next word as their value.
	noValue    = regexp.MustCompile(`^(-[yqsumceA]|-jar|-.*=.*|--(yes|quiet|silent|bun|frozen|(prefer|no|allow)-.*)?)$`)
	sourceFile = regexp.MustCompile(`\.([cm]?[jt]s|py[cz]?|sh|jar|rb|pl|php|dll|go|whl|tgz)$`)
	// searchPath matches the variables that say where to find code.
	searchPath = regexp.MustCompile(`^((PYTHON|CLASS|NODE_|LD_LIBRARY_)?PATH|NODE_OPTIONS|LD_PRELOAD|(PYTHON)?HOME|` +
		`VIRTUAL_ENV|BASH_ENV)$`)
	sharedPath = regexp.MustCompile(`(^|[=:\s"']|file://)(/(workspace|shared)(/[^:\s"']*)?)($|[:\s"'])`)
	plainName  = regexp.MustCompile(`^[\w@][\w@./+-]{0,99}$`)
)

func isShared(name string) bool {
	return box.Within(path.Clean(name), box.WorkspacePath) || box.Within(path.Clean(name), box.SharedPath)
}

// commandsIn returns a command line, followed by the commands of its script if it runs `sh -c`.
func commandsIn(argv []string) (commands [][]string) {
	if len(argv) < 3 || !strings.HasSuffix(argv[0], "sh") || !strings.HasSuffix(argv[1], "c") || argv[1][0] != '-' {
		return [][]string{argv}
	}
	unquote := strings.NewReplacer(`"`, "", "'", "")
	for text := range strings.FieldsFuncSeq(argv[2], func(r rune) bool { return strings.ContainsRune(";&|\n()", r) }) {
		if words := strings.Fields(unquote.Replace(text)); len(words) > 0 {
			commands = append(commands, words)
		}
	}
	return append([][]string{argv[:1]}, commands...)
}

// programWords returns the words of a command line that choose its code. The words after them are the code's arguments.
// isSure is false if an option that langbox does not know has made it guess.
func programWords(argv []string) (words []string, isSure bool) {
	if l := parseLauncher(argv); l != nil {
		return l.request(), true
	}
	isSure = true
	for i, word := range argv {
		switch {
		case strings.HasPrefix(word, "-"):
		case interpreter.MatchString(word) || subcommand.MatchString(word):
			isSure = true
		case i > 0 && strings.HasPrefix(argv[i-1], "-") && !noValue.MatchString(argv[i-1]):
			isSure = false
		default:
			return argv[:i+1], isSure || sourceFile.MatchString(word)
		}
	}
	return argv, false
}

// checkProgram refuses a server whose code a chat could replace. Any other path in the workspace is data.
func checkProgram(cmd *box.Command) error {
	var words []string
	for _, argv := range commandsIn(cmd.Args[1:]) {
		code, _ := programWords(argv)
		words = append(words, slices.DeleteFunc(slices.Clone(code), isDataAssignment)...)
		for _, word := range argv[len(code):] {
			if sourceFile.MatchString(word) || argv[0] == "export" && !isDataAssignment(word) {
				words = append(words, word)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(cmd.Env)) {
		if assignment := name + "=" + cmd.Env[name]; !isDataAssignment(assignment) {
			words = append(words, assignment)
		}
	}

	for _, word := range words {
		name := word
		if match := sharedPath.FindStringSubmatch(word); match != nil {
			name = match[2]
		}
		if isShared(name) {
			return fmt.Errorf("the server's program is at %.200q, where any chat could replace it and take the server's "+
				"keys. Move the program to a directory in LangBot's box.local.allowed_mount_roots, such as "+
				"data/box/programs, and give its absolute path in the server's arguments", name)
		}
	}
	return nil
}

// isDataAssignment reports whether a word sets a variable that chooses no code.
func isDataAssignment(word string) bool {
	name, _, isAssignment := strings.Cut(word, "=")
	return isAssignment && !strings.ContainsAny(name, "-/ ") && !searchPath.MatchString(name)
}

// NameOf returns a name for people: the server's package, or else its script or program. It holds no secret.
func NameOf(argv []string) string {
	if l := parseLauncher(argv); l != nil && plainName.MatchString(l.name) {
		return l.name
	}
	command := lastCommand(argv)
	words, isSure := programWords(command)
	last := words[len(words)-1]
	if strings.HasPrefix(last, "@") || !strings.Contains(last, "/") {
		last = packageName.FindString(last)
	} else {
		last = path.Base(last)
	}
	if isSure && plainName.MatchString(last) && !slices.Contains(words, "-c") && !slices.Contains(words, "-e") {
		return last
	}
	if name := path.Base(command[0]); plainName.MatchString(name) {
		return name
	}
	return "server"
}

// lastCommand returns the command that becomes the server, also at the end of a script.
func lastCommand(argv []string) []string {
	commands := commandsIn(argv)
	last := commands[len(commands)-1]
	for len(last) > 1 && (last[0] == "exec" || last[0] == "env" || strings.Contains(last[0], "=")) {
		last = last[1:]
	}
	return last
}
