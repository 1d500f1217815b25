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
	interpreter = regexp.MustCompile(`^((ba|da|z)?sh|node(js)?|python[\d.]*|deno|bunx?|tsx|ts-node|uvx?|np[mx]|pnp[mx]|` +
		`yarn|pipx|poetry|java|ruby|perl|php|dotnet|go|env|exec|cd|\.|source|fastmcp|mcp)$`)
	subcommand = regexp.MustCompile(`^(run|exec|x|dlx|tool|start|\w+=.*)$`)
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
func programWords(argv []string) []string {
	for i, word := range argv {
		if !interpreter.MatchString(path.Base(word)) && !subcommand.MatchString(word) && !strings.HasPrefix(word, "-") {
			return argv[:i+1]
		}
	}
	return argv
}

// checkProgram refuses a server whose code a chat could replace. Any other path in the workspace is data.
func checkProgram(cmd *box.Command) error {
	var words []string
	for _, argv := range commandsIn(cmd.Args[1:]) {
		code := programWords(argv)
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
	commands := commandsIn(argv)
	words := programWords(commands[len(commands)-1])
	if last := words[len(words)-1]; !slices.Contains(words, "-c") && !slices.Contains(words, "-e") {
		if name := path.Base(last); plainName.MatchString(name) {
			return name
		}
	}
	if name := path.Base(argv[0]); plainName.MatchString(name) {
		return name
	}
	return "server"
}
