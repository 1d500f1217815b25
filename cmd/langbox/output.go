package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"

	"github.com/urfave/cli/v3"
)

// An escapingWriter keeps control and bidi characters, which a sandbox can put in names and errors, away
// from the terminal. It writes them as \uXXXX, so JSON keeps its meaning. Newlines and tabs pass unchanged.
type escapingWriter struct{ raw io.Writer }

func (w escapingWriter) Write(p []byte) (int, error) {
	var text []byte
	for _, r := range string(p) { // an invalid byte becomes U+FFFD
		if r == '\n' || r == '\t' || strconv.IsGraphic(r) {
			text = append(text, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			text = fmt.Appendf(text, `\u%04x`, unit)
		}
	}
	if _, err := w.raw.Write(text); err != nil {
		return 0, err
	}
	return len(p), nil
}

// raw returns one of the root command's writers without escaping, for the protocol
// and for the output of `run` and `exec`.
func raw(w io.Writer) io.Writer { return w.(escapingWriter).raw }

// printable quotes text that has special characters, so that a newline or tab cannot forge a row of a table.
func printable(text string) string {
	if quoted := strconv.QuoteToGraphic(text); len(quoted) != len(text)+2 {
		return quoted
	}
	return text
}

// oneLine is [printable] for a sentence, in which quotes are usual.
var oneLine = strings.NewReplacer("\n", `\n`, "\t", `\t`)

func jsonFlag() cli.Flag { return &cli.BoolFlag{Name: "json", Usage: "print JSON"} }

func printJSON(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func newTable(w io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(w, 0, 0, 2, ' ', 0) }
