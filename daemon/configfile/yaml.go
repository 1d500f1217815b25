package configfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"sort"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// A document is a YAML mapping whose keys, at every depth, are in lower case.
type document = map[string]any

// parseYAML returns the file's one document, with its keys in lower case.
func parseYAML(path string, content []byte) (*yaml.Node, error) {
	for i, line := range bytes.Split(content, []byte("\n")) {
		if !utf8.Valid(line) {
			return nil, fmt.Errorf("%s: line %d is not UTF-8 text: save the file as UTF-8", path, i+1)
		}
	}
	root := &yaml.Node{}
	// Every document is read, so that a stray `---` cannot hide the settings after it.
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var next yaml.Node
		switch err := decoder.Decode(&next); {
		case errors.Is(err, io.EOF):
			lowerKeys(root)
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%s: %w%s", path, err, syntaxHint(content))
		case next.Content[0].Tag == "!!null":
		case !root.IsZero():
			return nil, fmt.Errorf("%s holds more than one YAML document: remove the `---` on line %d", path, next.Line)
		case next.Content[0].Kind != yaml.MappingNode:
			return nil, fmt.Errorf("%s: line %d: expected `key: value`%s", path, next.Content[0].Line, syntaxHint(content))
		default:
			root = next.Content[0]
		}
	}
}

// lowerKeys runs before the decoder, so that the decoder refuses two keys that differ only in case.
func lowerKeys(node *yaml.Node) {
	for i, child := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 0 {
			child.Value = strings.ToLower(child.Value)
		}
		lowerKeys(child)
	}
}

// firstLine returns the first line at which the document, cut after that line, passes the test.
func firstLine(root *yaml.Node, test func(part *yaml.Node) bool) int {
	return sort.Search(math.MaxInt32, func(line int) bool { return test(cut(root, line)) })
}

// cut returns a copy of node without what starts after the line.
func cut(node *yaml.Node, line int) *yaml.Node {
	if node.Line > line {
		return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null"}
	}
	part := *node
	part.Content = nil
	for i, child := range node.Content {
		isValue := node.Kind == yaml.MappingNode && i%2 == 1
		if child.Line > line && !isValue {
			break
		}
		part.Content = append(part.Content, cut(child, line))
	}
	return &part
}

var (
	// bareStar matches a value that starts with *, which YAML reads as an alias.
	bareStar   = regexp.MustCompile(`(?m)^[^#'"\n]*(: |- |[\[,] ?)\*`)
	curlyQuote = regexp.MustCompile(`(?m)^[^#\n]*[“”‘’]`)
	bareDash   = regexp.MustCompile(`(?m)^ *-[^\s-]`)
)

// syntaxHint names a common cause of errors that the content has, or returns "".
func syntaxHint(content []byte) string {
	switch {
	case bytes.Contains(content, []byte("\n\t")):
		return " (YAML is indented with spaces, and this file has tabs)"
	case bytes.ContainsAny(content, "\u00a0\u3000"):
		return " (this file has no-break or full-width spaces, which YAML does not accept as spaces)"
	case bytes.HasPrefix(content, []byte("```")):
		return " (remove the ``` lines around it)"
	case bareStar.Match(content):
		return " (put quotes around a value that starts with *)"
	case curlyQuote.Match(content):
		return " (this file has curly quotes, which YAML does not accept as quotes)"
	case bareDash.Match(content):
		return " (put a space after the - that starts an entry of a list)"
	}
	return ""
}
