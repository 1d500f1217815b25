package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileSize    = 1 << 20
	overridePrefix = "BOX__"
)

// A document is a YAML mapping whose keys, at every depth, are in lower case.
type document = map[string]any

// readText returns a file as UTF-8.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(content) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFileSize)
	}
	content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	return content, err
}

func readYAML(path string) (document, error) {
	content, err := readText(path)
	if err != nil {
		return nil, err
	}
	return parseYAML(path, content)
}

func parseYAML(path string, content []byte) (document, error) {
	var merged document
	// Every document is read, so that a stray `---` cannot hide the settings after it.
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var next document
		switch err := decoder.Decode(&next); {
		case errors.Is(err, io.EOF):
			return lowerKeys(merged), nil
		case err != nil:
			return nil, fmt.Errorf("%s: %w%s", path, err, syntaxHint(content))
		case merged != nil && next != nil:
			return nil, fmt.Errorf("%s holds more than one YAML document: remove the `---` between them", path)
		case next != nil:
			merged = next
		}
	}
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

func lowerKeys(mapping document) document {
	lowered := document{}
	for key, value := range mapping {
		if inner, ok := value.(document); ok {
			value = lowerKeys(inner)
		}
		lowered[strings.ToLower(key)] = value
	}
	return lowered
}

// LoadLangBot reads the `box` section of LangBot's config.yaml, and applies the
// BOX__… variables in environ as LangBot does. It also returns the directory that
// LangBot runs in, which is the base of the section's relative paths.
func LoadLangBot(path string, environ []string) (sections Sections, workdir string, err error) {
	whole, err := readYAML(path)
	if err != nil {
		return nil, "", err
	}
	written, found := whole["box"]
	section, ok := written.(document)
	if !found || !ok && written != nil {
		return nil, "", fmt.Errorf("%s has no `box:` section", path)
	}
	section = lowerKeys(section)
	for _, variable := range environ {
		name, value, _ := strings.Cut(variable, "=")
		if keys, ok := strings.CutPrefix(name, overridePrefix); ok && name == strings.ToUpper(name) {
			override(section, strings.Split(strings.ToLower(keys), "__"), value)
		}
	}
	data, err := json.Marshal(section)
	if err == nil {
		err = json.Unmarshal(data, &sections)
	}
	if err != nil {
		return nil, "", fmt.Errorf("%s: the `box:` section has a key that is not text, or a number that is not finite: %w", path, err)
	}
	if path, err = filepath.Abs(path); err != nil {
		return nil, "", err
	}
	if dir := filepath.Dir(path); filepath.Base(dir) == "data" {
		return sections, filepath.Dir(dir), nil // LangBot keeps its file in data/.
	}
	workdir, err = os.Getwd()
	return sections, workdir, err
}

// override sets a value as text, which package loose converts later. It never replaces a mapping.
func override(mapping document, keys []string, value string) {
	key := keys[0]
	if mapping[key] == nil && len(keys) > 1 {
		mapping[key] = document{}
	}
	switch inner, isMapping := mapping[key].(document); {
	case isMapping && len(keys) > 1:
		override(inner, keys[1:], value)
	case !isMapping && len(keys) == 1:
		mapping[key] = value
	}
}
