// Package manual writes the man page from the tree of commands.
// The CLI library's own generator needs text/template, which the build leaves out.
package manual

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v3"
)

var roff = strings.NewReplacer(`\`, `\e`, "-", `\-`, "`", "", "~", `\(ti`).Replace

const files = `.SH FILES
.TP
.I /etc/langbox/config.yaml
The operator's configuration. No client can raise the limits in this file.
.TP
.I /run/langbox.sock
The socket of the service. Members of the group langbox can connect to it.
.TP
.I /usr/share/doc/langbox
The manual.
`

// Write writes the man page of root.
func Write(w io.Writer, root *cli.Command) error {
	var page strings.Builder
	fmt.Fprintf(&page, ".TH LANGBOX 1\n.SH NAME\nlangbox \\- %s\n.SH SYNOPSIS\n.B langbox\n.I command\n[options]\n"+
		".SH DESCRIPTION\n%s\n.SH OPTIONS\n", root.Usage, roff(root.Description))
	writeFlags(&page, root)
	page.WriteString(".SH COMMANDS\n")
	writeCommands(&page, root, root.Name)
	_, err := io.WriteString(w, page.String()+files)
	return err
}

func writeCommands(page io.Writer, parent *cli.Command, parentPath string) {
	for _, c := range parent.VisibleCommands() {
		if c.Name == "help" {
			continue
		}
		path := parentPath + " " + c.Name
		fmt.Fprintf(page, ".SS \"%s\"\n\\&%s.\n", roff(strings.TrimSpace(path+" "+c.ArgsUsage)), roff(c.Usage))
		writeFlags(page, c)
		writeCommands(page, c, path)
	}
}

func writeFlags(page io.Writer, c *cli.Command) {
	for _, flag := range c.VisibleFlags() {
		doc, ok := flag.(cli.DocGenerationFlag)
		if !ok || flag.Names()[0] == "help" {
			continue
		}
		var names []string
		for _, name := range flag.Names() {
			names = append(names, "--"[:min(len(name), 2)]+name)
		}
		placeholder, text := "", doc.GetUsage()+"."
		if doc.TakesValue() {
			placeholder = "VALUE"
			if parts := strings.Split(text, "`"); len(parts) > 2 {
				placeholder = parts[1]
			}
			if value := cmp.Or(doc.GetDefaultText(), strings.Trim(doc.GetValue(), `"`)); value != "" {
				text += " Default: " + value + "."
			}
		}
		for _, name := range doc.GetEnvVars() {
			text += " Environment variable: " + name + "."
		}
		fmt.Fprintf(page, ".TP\n\\fB%s\\fR \\fI%s\\fR\n\\&%s\n", roff(strings.Join(names, ", ")), placeholder, roff(text))
	}
}
