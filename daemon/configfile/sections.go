package configfile

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
)

var jsonString = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)

func sectionsOf(written document) map[string]string {
	sections := map[string]string{}
	for key, value := range written {
		text, _ := json.Marshal(value) // The whole document has been marshalled before.
		sections[key] = jsonString.ReplaceAllStringFunc(string(text), hideUserinfo)
	}
	return sections
}

// hideUserinfo replaces all before the last @ of a JSON string. The hash is so short that it shows only a change.
func hideUserinfo(text string) string {
	at := strings.LastIndexByte(text, '@')
	if at < 0 {
		return text
	}
	return fmt.Sprintf(`"(hidden %.2x)%s`, sha256.Sum256([]byte(text[:at])), text[at:])
}
