package skills

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

const (
	maxFrontMatter = 256 << 10 // The parsed tree takes up to a hundred times as much memory.
	maxInvalidYAML = 32 << 10  // Front matter with a mistake is parsed many times.
)

// escapeMark stands for the backslash of a JSON escape while YAML is parsed. Unicode reserves it for such use.
const escapeMark = "\ufdd0"

var (
	// jsonEscape matches the escapes that JSON has and package yaml refuses. It also matches \\, to skip it.
	jsonEscape    = regexp.MustCompile(`\\(\\|/|u[dD][89a-fA-F][[:xdigit:]]{2})`)
	markedEscapes = regexp.MustCompile(`(` + escapeMark + `(/|u[[:xdigit:]]{4}))+`)

	topLevelKey  = regexp.MustCompile(`^([\pL\pN_][\pL\pN_.-]*|"[^"]*"|'[^']*') *:(\s|$)`)
	wideColon    = regexp.MustCompile(`(?m)^([\w-]+)( *：[\x{a0}\x{3000}]?|:[\x{a0}\x{3000}])`)
	alias        = regexp.MustCompile(`^\*[\w-]+$`)
	blockHeader  = regexp.MustCompile(`^[|>][+-]?$`)
	quotedPhrase = regexp.MustCompile(`^("[^"]*[^"\s]"|'[^']*[^'\s]')[\s,]`)
	errorPrefix  = regexp.MustCompile(`^yaml: (line \d+: )?`)
)

// parseFrontMatter reads YAML as people write it: a value that is not valid YAML is read as text.
func parseFrontMatter(front string) (*yaml.Node, error) {
	if len(front) > maxFrontMatter {
		return nil, fmt.Errorf("the front matter exceeds %d bytes", maxFrontMatter)
	}
	// Text copied from a web page has no-break spaces, and a Chinese keyboard types full-width colons and spaces.
	front = wideColon.ReplaceAllString(front, "$1: ")
	tree, err := parseYAML(front)
	if err == nil {
		return tree, nil
	}
	if len(front) > maxInvalidYAML {
		return nil, fmt.Errorf("front matter of more than %d bytes must be valid YAML: %w", maxInvalidYAML, err)
	}
	lines := quoteProse(strings.Split(front, "\n"))
	if tree, err = parseYAML(strings.Join(lines, "\n")); err == nil {
		return tree, nil
	}
	// Package yaml often reports where a block starts. The mistake is on the first line that causes the same error.
	line := sort.Search(len(lines), func(n int) bool {
		_, partial := parseYAML(strings.Join(lines[:n], "\n") + "\n")
		return partial != nil && partial.Error() == err.Error()
	})
	return nil, fmt.Errorf("line %d: %s (in the front matter; write \"key: value\", "+
		"and indent only the lines that continue a value)", line, errorPrefix.ReplaceAllString(err.Error(), ""))
}

// parseYAML also accepts JSON's escapes.
// Only the parser knows which are in double quotes, so they are decoded afterwards.
func parseYAML(text string) (*yaml.Node, error) {
	marked := jsonEscape.ReplaceAllStringFunc(text, func(escape string) string {
		if escape == `\\` {
			return escape
		}
		return escapeMark + escape[1:]
	})
	var tree yaml.Node
	err := yaml.Unmarshal([]byte(marked), &tree)
	if marked != text {
		decodeEscapes(&tree)
	}
	return &tree, err
}

func decodeEscapes(node *yaml.Node) {
	if node.Style&yaml.DoubleQuotedStyle != 0 {
		node.Value = markedEscapes.ReplaceAllStringFunc(node.Value, func(escapes string) (text string) {
			quoted := `"` + strings.ReplaceAll(escapes, escapeMark, `\`) + `"`
			_ = json.Unmarshal([]byte(quoted), &text) // The pattern matches only valid JSON.
			return text
		})
	}
	for _, text := range []*string{&node.Value, &node.HeadComment, &node.LineComment, &node.FootComment} {
		*text = strings.ReplaceAll(*text, escapeMark, `\`)
	}
	for _, child := range node.Content {
		decodeEscapes(child)
	}
}

// quoteProse quotes each top-level value that does not parse. Every line keeps its number.
func quoteProse(lines []string) []string {
	for i, line := range lines {
		key := topLevelKey.FindStringSubmatch(line)
		if key == nil {
			continue
		}
		rest := lines[i+1:]
		if end := slices.IndexFunc(rest, topLevelKey.MatchString); end >= 0 {
			rest = rest[:end]
		}
		value := strings.TrimSpace(line[len(key[0]):])
		if alias.MatchString(value) || isYAML(line, rest) {
			continue
		}
		// An unindented line, or any line after a name, is more likely a mistyped key than prose. It stays an error.
		if end := slices.IndexFunc(rest, func(next string) bool {
			return next != "" && (key[1] == keyName || !strings.ContainsRune(" \t-", rune(next[0])))
		}); end >= 0 {
			if rest = rest[:end]; isYAML(line, rest) {
				continue
			}
		}
		lines[i] = key[1] + ": " + strconv.Quote(prose(value, rest))
		clear(rest)
	}
	return lines
}

func isYAML(first string, rest []string) bool {
	_, err := parseYAML(first + "\n" + strings.Join(rest, "\n"))
	return err == nil
}

// prose returns the text of a value that starts with first, and continues on the lines of rest.
func prose(first string, rest []string) string {
	text := strings.Join(rest, "\n")
	if first == "" || blockHeader.MatchString(first) {
		indent := text[:len(text)-len(strings.TrimLeft(text, " \t"))]
		text = strings.TrimSpace(strings.ReplaceAll(text, "\n"+indent, "\n"))
	} else {
		text = strings.Join(append([]string{first}, strings.Fields(text)...), " ")
	}
	// Quotes around the whole value are not part of it, even if there are more quotes inside.
	n := len(text)
	inQuotes := n > 1 && strings.ContainsRune(`"'`, rune(text[0])) && text[n-1] == text[0]
	if inQuotes && !quotedPhrase.MatchString(text) {
		return text[1 : n-1]
	}
	return text
}
