package configfile

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"langbox/internal/setting"
	"langbox/runtime/config"
)

const overridePrefix = "BOX__"

// LoadLangBot reads the `box` section of LangBot's config.yaml, and applies the
// BOX__… variables in environ as LangBot does. It also returns the directory that
// LangBot runs in, which is the base of the section's relative paths.
func LoadLangBot(path string, environ []string) (sections config.Sections, workdir string, err error) {
	content, err := setting.ReadText(path)
	if err != nil {
		return nil, "", err
	}
	root, err := parseYAML(path, content)
	if err != nil {
		return nil, "", err
	}
	keepLastKeys(root)
	var whole struct{ Box yaml.Node }
	if err := root.Decode(&whole); err != nil {
		return nil, "", fmt.Errorf("%s: %w", path, err)
	}
	if whole.Box.IsZero() {
		return nil, "", fmt.Errorf("%s has no `box:` section", path)
	}
	var written document
	if err := whole.Box.Decode(&written); err != nil {
		return nil, "", fmt.Errorf("%s: the `box:` section: %w", path, err)
	}

	section := document{}
	maps.Copy(section, written)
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
		return nil, "", fmt.Errorf("%s: in `box:`, a key is not text, or a number is not finite: %w", path, err)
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

// keepLastKeys gives a repeated key its last value, as LangBot's parser does.
func keepLastKeys(node *yaml.Node) {
	for _, child := range node.Content {
		keepLastKeys(child)
	}
	if node.Kind != yaml.MappingNode {
		return
	}
	last := map[string][]*yaml.Node{}
	for pair := range slices.Chunk(node.Content, 2) {
		last[pair[0].Value] = pair
	}
	node.Content = slices.Concat(slices.Collect(maps.Values(last))...)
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
