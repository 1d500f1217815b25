// Package manual writes the man page and the shells' completions from the tree of commands.
package manual

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"
)

// Write writes one of man, bash, zsh and fish.
func Write(w io.Writer, format string, root *cli.Command) error {
	writer := map[string]func(*strings.Builder, []command){"man": man, "bash": bash, "zsh": zsh, "fish": fish}[format]
	if writer == nil {
		return fmt.Errorf("the format must be man, bash, zsh or fish, not %q", format)
	}
	var text strings.Builder
	writer(&text, flatten(root, nil))
	_, err := io.WriteString(w, text.String())
	return err
}

type command struct {
	path        string // such as "langbox image pull"
	usage, args string
	flags       []flag // its own; the root's hold for every command
	children    []*cli.Command
}

type flag struct {
	spellings []string // with their dashes
	value     string   // "" if it takes none
	usage     string
	notes     string
}

func flatten(c *cli.Command, parents []string) []command {
	path := append(slices.Clip(parents), c.Name)
	own := command{path: strings.Join(path, " "), usage: c.Usage, args: c.ArgsUsage}
	own.children = slices.DeleteFunc(c.VisibleCommands(), func(child *cli.Command) bool { return child.Name == "help" })
	for _, f := range c.VisibleFlags() {
		if doc, ok := f.(cli.DocGenerationFlag); ok && f.Names()[0] != "help" {
			own.flags = append(own.flags, describe(f.Names(), doc))
		}
	}
	all := []command{own}
	for _, child := range own.children {
		all = append(all, flatten(child, path)...)
	}
	return all
}

func describe(names []string, doc cli.DocGenerationFlag) flag {
	f := flag{usage: strings.ReplaceAll(doc.GetUsage(), "`", "")}
	for _, name := range names {
		f.spellings = append(f.spellings, "--"[:min(len(name), 2)]+name)
	}
	if doc.TakesValue() {
		f.value = "VALUE"
		if parts := strings.Split(doc.GetUsage(), "`"); len(parts) > 2 {
			f.value = parts[1]
		}
		if text := doc.GetDefaultText(); text != "" {
			f.notes = " Default: " + text + "."
		} else if value := strings.Trim(doc.GetValue(), `"`); value != "" {
			f.notes = " Default: " + value + "."
		}
	}
	for _, name := range doc.GetEnvVars() {
		f.notes += " Variable: " + name + "."
	}
	return f
}

func man(w *strings.Builder, commands []command) {
	roff := strings.NewReplacer(`\`, `\e`, "-", `\-`, "`", "", "~", `\(ti`).Replace
	flags := func(c command) {
		for _, f := range c.flags {
			fmt.Fprintf(w, ".TP\n\\fB%s\\fR \\fI%s\\fR\n\\&%s.%s\n", roff(strings.Join(f.spellings, ", ")), f.value, roff(f.usage), roff(f.notes))
		}
	}
	root := commands[0]
	fmt.Fprintf(w, ".TH LANGBOX 1\n.SH NAME\nlangbox \\- %s\n.SH SYNOPSIS\n.B langbox\n.I command\n[options]\n.SH OPTIONS\n", root.usage)
	flags(root)
	w.WriteString(".SH COMMANDS\n")
	for _, c := range commands[1:] {
		fmt.Fprintf(w, ".SS \"%s\"\n\\&%s.\n", roff(strings.TrimSpace(c.path+" "+c.args)), roff(c.usage))
		flags(c)
	}
	w.WriteString(`.SH FILES
.TP
.I /etc/langbox/config.yaml
The operator's file: a ceiling that no client can raise.
.TP
.I /run/langbox.sock
The service's socket, for the group langbox.
.TP
.I /usr/share/doc/langbox
The manual.
`)
}

// cases writes the part of a completion that bash and zsh share. It follows the words
// typed so far down the tree, and sets $offer to the subcommands or flags there.
func cases(w *strings.Builder, commands []command, typed string) {
	var paths []string
	for _, c := range commands[1:] {
		paths = append(paths, "'"+c.path+"'")
	}
	fmt.Fprintf(w, "\tlocal at=langbox word offer flags\n\tfor word in %s; do\n\t\tcase \"$at $word\" in %s) at=\"$at $word\" ;; esac\n\tdone\n\tcase $at in\n",
		typed, strings.Join(paths, "|"))
	for i, c := range commands {
		var names, flags []string
		for _, child := range c.children {
			names = append(names, child.Name)
		}
		if i > 0 {
			c.flags = slices.Concat(c.flags, commands[0].flags)
		}
		for _, f := range c.flags {
			flags = append(flags, f.spellings...)
		}
		fmt.Fprintf(w, "\t'%s') offer='%s' flags='%s' ;;\n", c.path, strings.Join(names, " "), strings.Join(flags, " "))
	}
	w.WriteString("\tesac\n")
}

func bash(w *strings.Builder, commands []command) {
	w.WriteString("_langbox() {\n")
	cases(w, commands, `"${COMP_WORDS[@]:1:COMP_CWORD-1}"`)
	w.WriteString(`	[[ $2 != -* ]] || offer=$flags
	mapfile -t COMPREPLY < <(compgen -W "$offer" -- "$2")
}
complete -o default -F _langbox langbox
`)
}

func zsh(w *strings.Builder, commands []command) {
	w.WriteString("#compdef langbox\n")
	cases(w, commands, `"${(@)words[2,CURRENT-1]}"`)
	w.WriteString(`	[[ $PREFIX != -* ]] || offer=$flags
	compadd -- ${=offer} || _files
`)
}

func fish(w *strings.Builder, commands []command) {
	quote := func(text string) string { return "'" + strings.NewReplacer(`\`, `\\`, "'", `\'`).Replace(text) + "'" }
	for _, c := range commands {
		here := "complete -c langbox"
		for _, name := range strings.Fields(c.path)[1:] {
			here += " -n '__fish_seen_subcommand_from " + name + "'"
		}
		var names []string
		for _, child := range c.children {
			names = append(names, child.Name)
		}
		for _, child := range c.children {
			fmt.Fprintf(w, "%s -n 'not __fish_seen_subcommand_from %s' -f -a %s -d %s\n", here, strings.Join(names, " "), child.Name, quote(child.Usage))
		}
		for _, f := range c.flags {
			fmt.Fprintf(w, "%s -l %s -d %s", here, strings.TrimLeft(f.spellings[0], "-"), quote(f.usage))
			if f.value != "" {
				w.WriteString(" -r")
			}
			w.WriteString("\n")
		}
	}
}
