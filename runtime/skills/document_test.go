package skills

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"langbox/internal/expect"
)

const clean = "---\nname: 报告\ndescription: |\n  one\n  ---\n  two\n---\n\nFirst\nSecond\n"

func fieldsOf(d Document) [4]string {
	return [4]string{d.Name, d.DisplayName, d.Description, d.Instructions}
}

func TestAnEntryFileReadsTheSameHoweverItIsSaved(t *testing.T) {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	expect.NoError(t, err)
	for _, text := range []string{clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), "\n" + clean, wide} {
		d, err := parse([]byte(text), "directory")
		expect.NoError(t, err)
		expect.Equal(t, text, fieldsOf(d), [4]string{"报告", "报告", "one\n---\ntwo", "First\nSecond\n"})
	}
}

var frontMatters = map[string][4]string{
	"no fences\n":           {"directory", "directory", "", "no fences\n"},
	"---\nnever: closed\n":  {"directory", "directory", "", "---\nnever: closed\n"},
	"---\n- a list\n---\nx": {"directory", "directory", "", "x"},
	"---\nname: a\nname: 123\ndescription: no\n---":    {"123", "123", "", ""},
	"---\nname: \"\\u6c49\"\ndescription: [a, b]\n---": {"汉", "汉", "[a, b]", ""},
	"---\nname: &n a\ndisplay_name: ' A '\nk: *n\n---": {"a", "A", "", ""},
}

func TestFrontMatter(t *testing.T) {
	for text, want := range frontMatters {
		d, err := parse([]byte(text), "directory")
		expect.NoError(t, err)
		expect.Equal(t, text, fieldsOf(d), want)
		_, err = d.render()
		expect.NoError(t, err)
	}
	for text, cause := range map[string]string{
		"---\nname: a\ndescription: Use when: x\n---\n": "line 3: mapping values",
		"---\nname: a.b\n---\n":                         `"a.b"`,
		"\xb1\xa8\xb8\xe6":                              "not UTF-8",
		"---\n" + strings.Repeat("#\n", 1<<18) + "---":  "exceeds",
	} {
		_, err := parse([]byte(text), "directory")
		expect.Mentions(t, err, cause)
	}
}

func TestARewriteKeepsOtherKeysAndQuotesForYAML11(t *testing.T) {
	d, err := parse([]byte("---\n# terms\nlicense: MIT\nname: x\nmetadata:\n  tags: [a]\n---\nold"), "")
	expect.NoError(t, err)
	d.Name, d.DisplayName, d.Description, d.Instructions = "010", "On", "说明\n---\nmore", "new"
	content, err := d.render()
	expect.NoError(t, err)
	expect.Equal(t, "the file", string(content),
		"---\nname: \"010\"\ndisplay_name: \"On\"\ndescription: \"说明\\n---\\nmore\"\n# terms\nlicense: MIT\nmetadata:\n  tags: [a]\n---\n\nnew")
}

// FuzzEntryFile holds that whatever loads can be found by its name, and says the same after a rewrite.
func FuzzEntryFile(f *testing.F) {
	f.Add([]byte(clean))
	for text := range frontMatters {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		d, err := parse(content, "directory")
		if err != nil {
			return
		}
		if front, _, _ := split(content); d.Name != "directory" && !mayDeclare(front, d.Name) {
			t.Errorf("a look-up would miss %q", d.Name)
		}
		d.Instructions = strings.TrimLeft(d.Instructions, "\n") // as below any front matter
		want := fieldsOf(d)
		if content, err = d.render(); err != nil {
			return // a refusal loses nothing
		}
		d, err = parse(content, "")
		expect.NoError(t, err)
		expect.Equal(t, string(content), fieldsOf(d), want)
	})
}
