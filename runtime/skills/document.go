package skills

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"

	"langbox/internal/hostfs"
)

const (
	fence         = "---"
	maxNameLength = 64
)

// The keys of the front matter that the store knows.
const (
	keyName        = "name"
	keyDisplayName = "display_name"
	keyDescription = "description"
)

const knownKeys = `(?i:` + keyName + `|` + keyDisplayName + `|` + keyDescription + `) *[:：]`

var (
	knownKey = regexp.MustCompile(`(?m)^` + knownKeys)

	// unclosed matches front matter with no second fence. After an empty line, only a known key or an indent continues it.
	unclosed = regexp.MustCompile(`^\s*---[ \t]*(\n(\n*(` + knownKeys + `|[ \t]+\S)|[\w-]+ *[:：]|- ).*)+`)

	// misopened matches front matter whose first fence is missing, or doubled.
	misopened = regexp.MustCompile(`^((?:\s*---[ \t]*\n){2}|\s*)(name *[:：].*\n(?:.+\n)*?)---[ \t]*(?:\n+|$)`)
)

// A Document is a parsed entry file.
type Document struct {
	Name, DisplayName, Description, Instructions string

	front []*yaml.Node // alternating keys and values, so that a rewrite can keep the unknown keys
}

func isNameRune(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsNumber(r) || r == '-' || r == '_'
}

// IsWord reports whether text has only characters that a skill's name may have, and is not too long for a name.
func IsWord(text string) bool {
	fits := utf8.RuneCountInString(text) <= maxNameLength && len(text) <= hostfs.MaxName // It names a mount point.
	return fits && strings.TrimFunc(text, isNameRune) == ""
}

func checkName(name string) error {
	if !IsWord(name) || strings.Trim(name, "-_") == "" {
		return fmt.Errorf("the name %.80q must be 1 to %d letters, digits, - or _, with at least one letter or digit",
			name, maxNameLength)
	}
	return nil
}

// split decodes an entry file. front starts at line 1 of the file, so that YAML errors have the file's line numbers.
func split(content []byte) (front, body string, err error) {
	content, _, err = transform.Bytes(textunicode.BOMOverride(transform.Nop), content)
	if err != nil || !utf8.Valid(content) {
		return "", "", errors.New("the file is not UTF-8 text; save it as UTF-8")
	}
	text := strings.ReplaceAll(strings.ReplaceAll(string(content), "\r\n", "\n"), "\r", "\n")
	if parts := misopened.FindStringSubmatch(text); parts != nil {
		return strings.ReplaceAll(parts[1], fence, "") + parts[2], text[len(parts[0]):], nil
	}
	offset, opened := 0, false
	for line := range strings.Lines(text) {
		switch trimmed := strings.TrimRightFunc(line, unicode.IsSpace); {
		case trimmed == fence && opened:
			return text[:offset], strings.TrimLeft(text[offset+len(line):], "\n"), nil
		case trimmed == fence:
			opened = true
		case trimmed != "" && !opened:
			return "", text, nil
		}
		offset += len(line)
	}
	if front := unclosed.FindString(text); knownKey.MatchString(front) {
		return front, strings.TrimLeft(text[len(front):], "\n"), nil
	}
	return "", text, nil
}

// deriveName returns text if it is a valid name. Otherwise it joins the words of text with hyphens, in lower case.
func deriveName(text string) string {
	if checkName(text) == nil {
		return text
	}
	text = strings.Map(func(r rune) rune {
		if r == '\'' || r == '’' || unicode.IsMark(r) { // These are parts of a word.
			return -1
		}
		return unicode.ToLower(r)
	}, norm.NFC.String(text))
	words := strings.FieldsFunc(text, func(r rune) bool { return r == '-' || !isNameRune(r) })
	return strings.Trim(fmt.Sprintf("%.*s", maxNameLength, strings.Join(words, "-")), "-_")
}

// parse reads an entry file. A skill that declares no usable name is named after its directory.
func parse(content []byte, dirName string) (Document, error) {
	front, body, err := split(content)
	if err != nil {
		return Document{}, err
	}
	tree, err := parseFrontMatter(front)
	if err != nil {
		return Document{}, err
	}
	d := Document{Instructions: body}
	if len(tree.Content) > 0 && tree.Content[0].Kind == yaml.MappingNode {
		d.front = tree.Content[0].Content
	} else if key := knownKey.FindString(front); key != "" {
		return Document{}, fmt.Errorf("put a space after %q (in the front matter)", key)
	}
	d.lowerKnownKeys()
	declared := cmp.Or(d.text(keyName), strings.TrimSpace(dirName))
	d.Name = cmp.Or(deriveName(declared), deriveName(dirName), declared)
	d.DisplayName = cmp.Or(d.text(keyDisplayName), declared)
	d.Description = d.text(keyDescription)
	return d, checkName(d.Name)
}

// lowerKnownKeys takes Name for name, unless the file has both.
func (d *Document) lowerKnownKeys() {
	for pair := range slices.Chunk(d.front, 2) {
		lower := strings.ToLower(pair[0].Value)
		if !isAnyOf(lower, keyName, keyDisplayName, keyDescription) {
			continue
		}
		if key, _ := d.lookUp(lower); key == nil {
			pair[0].Value = lower
		}
	}
}

// lookUp returns the last key of that name, and its value.
func (d *Document) lookUp(name string) (key, value *yaml.Node) {
	for pair := range slices.Chunk(d.front, 2) {
		if pair[0].Value == name {
			key, value = pair[0], cmp.Or(pair[1].Alias, pair[1])
		}
	}
	return key, value
}

// text returns a key's value as written, or "" for one that YAML 1.1 takes for null, false or zero.
func (d *Document) text(name string) string {
	switch _, value := d.lookUp(name); {
	case value == nil, value.Kind != yaml.ScalarNode && len(value.Content) == 0:
		return ""
	case value.Kind != yaml.ScalarNode:
		written, _ := yaml.Marshal(value) // A parsed node can always be encoded.
		return strings.TrimSpace(string(written))
	case value.Style == 0 && isAnyOf(value.Value, "~", "null", "false", "no", "off", "0", "0.0"):
		return ""
	default:
		return strings.TrimSpace(value.Value)
	}
}

func isAnyOf(text string, words ...string) bool { return slices.Contains(words, strings.ToLower(text)) }

// render returns the entry file of d, after checking that the file loads.
func (d *Document) render() ([]byte, error) {
	mapping := &yaml.Node{Kind: yaml.MappingNode}
	known := [][2]string{{keyName, d.Name}, {keyDisplayName, d.DisplayName}, {keyDescription, d.Description}}
	for _, field := range known {
		if text := strings.TrimSpace(field[1]); text != "" {
			key, _ := d.lookUp(field[0]) // The old key carries the comment above it.
			mapping.Content = append(mapping.Content, cmp.Or(key, scalar(field[0])), scalar(text))
		}
	}
	for pair := range slices.Chunk(d.front, 2) {
		if key := pair[0].Value; key != keyName && key != keyDisplayName && key != keyDescription {
			mapping.Content = append(mapping.Content, pair...)
		}
	}
	makeEncodable(mapping, map[*yaml.Node]bool{})

	content := bytes.NewBufferString(fence + "\n")
	encoder := yaml.NewEncoder(content)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(mapping), encoder.Close()); err != nil {
		return nil, err
	}
	content.WriteString(fence + "\n\n" + d.Instructions)
	if content.Len() > maxFileSize {
		return nil, fmt.Errorf("the entry file would exceed %d bytes", maxFileSize)
	}
	if _, err := parse(content.Bytes(), ""); err != nil {
		return nil, fmt.Errorf("the entry file would not load: %w", err)
	}
	return content.Bytes(), nil
}

// scalar quotes whatever a YAML 1.1 parser might not read back as the same text.
func scalar(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	first, _ := utf8.DecodeRuneInString(text)
	if !unicode.IsLetter(first) || isAnyOf(text, "y", "n", "yes", "no", "on", "off", "true", "false", "null") ||
		strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// makeEncodable expands aliases whose anchor was on a replaced value, and quotes values that contain a fence.
func makeEncodable(node *yaml.Node, seen map[*yaml.Node]bool) {
	if target := node.Alias; target != nil && !seen[target] {
		*node, seen[target] = *target, true
	}
	if seen[node] {
		return
	}
	seen[node] = true
	if node.Kind == yaml.ScalarNode && strings.Contains(node.Value, fence) {
		node.Style = yaml.DoubleQuotedStyle
	}
	for _, child := range node.Content {
		makeEncodable(child, seen)
	}
}
