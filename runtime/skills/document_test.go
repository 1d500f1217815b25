package skills

import (
	"path/filepath"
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
	for _, text := range []string{clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), "\n" + clean, wide, strings.ReplaceAll(clean, ": ", ":\u00a0")} {
		d, err := parse([]byte(text), "directory")
		expect.NoError(t, err)
		expect.Equal(t, text, fieldsOf(d), [4]string{"报告", "报告", "one\n---\ntwo", "First\nSecond\n"})
	}
}

var frontMatters = map[string][4]string{
	"no fences\n":          {"directory", "directory", "", "no fences\n"},
	"---\nnever: closed\n": {"directory", "directory", "", "---\nnever: closed\n"},

	"name: a\ndescription: d\n---\n\nx":                             {"a", "a", "d", "x"},
	"---\n---\nname: a\ndescription: d\n---\nx":                     {"a", "a", "d", "x"},
	"---\nName: a\nDESCRIPTION: d\n---\nx":                          {"a", "a", "d", "x"},
	"---\nName: Other\nname: a\n---\nx":                             {"a", "a", "", "x"},
	"---\nname：a\ndescription：\u3000用途：d\n---\nx":                   {"a", "a", "用途：d", "x"},
	"---\nname: a\nk:\n- v\n\ndescription: |\n  d\n\n  e\n\nUse: x": {"a", "a", "d\n\ne", "Use: x"},
	"---\nName：a\n# Title\n":                                        {"a", "a", "", "# Title\n"},

	"---\n- a list\n---\nx":                            {"directory", "directory", "", "x"},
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
		"---\nname: a\n  description: indented\n---\n":                 "line 3: mapping values",
		"\n---\nname: a\nx: b: c\n  d\ndescription:tight\nz: 1\n---\n": "line 6: could not find",
		"---\ndescription: one\ntwo\nname: a\n---\n":                   "line 3: could not find",
		"---\nx: 1\ny: 2\nname: a\n- item\n---\n":                      "line 5: ",
		"---\nname: a\nx: 1\ny: *nowhere\n---\n":                       "line 4: unknown anchor",
		"---\na: b: c\n" + strings.Repeat("#\n", 1<<14) + "---":        "must be valid YAML",
		"---\nname:a\ndescription:d\n---\n":                            `a space after "name:"`,
		"\xb1\xa8\xb8\xe6":                                             "not UTF-8",
		"---\n" + strings.Repeat("#\n", 1<<18) + "---":                 "exceeds",
	} {
		_, err := parse([]byte(text), "directory")
		expect.Mentions(t, err, cause)
	}
}

var descriptions = map[string]string{
	`"\ud83d\ude00 https:\/\/x"`:           "😀 https://x",
	`"\uD83D\uDE00\ud83d \\/ \\\/"`:        "😀\ufffd \\/ \\/",
	`'s/\//\ud83d/'`:                       `s/\//\ud83d/`,
	`s/\//x/`:                              `s/\//x/`,
	"|\n  \"a\\/b\"":                       `"a\/b"`,
	`Use when: asked`:                      "Use when: asked",
	`Use for:`:                             "Use for:",
	`用途: a\/b #1`:                          `用途: a\/b #1`,
	`[file] [mode]`:                        "[file] [mode]",
	"`x` and @y":                           "`x` and @y",
	`**Bold** text`:                        "**Bold** text",
	`> one line`:                           "> one line",
	`"Go" or "stop"`:                       `"Go" or "stop"`,
	`"Say "go" now"`:                       `Say "go" now`,
	`'It's here'`:                          "It's here",
	`"C:\path"`:                            `C:\path`,
	`"never closed`:                        `"never closed`,
	"One.\n  Use when: two\n\n# a comment": "One. Use when: two",
	"Use when:\n- one\n- two":              "Use when: - one - two",
	"\n  One.\n  Use when: two\n    three": "One.\nUse when: two\n  three",
}

func TestJSONEscapesAndUnquotedProseAreText(t *testing.T) {
	for value, want := range descriptions {
		d, err := parse([]byte("---\nname: &n a\ndescription: "+value+"\ndisplay_name: *n\nhint: [x] [y]\ntags:\n- z # a\\/b\n---\n"), "")
		expect.NoError(t, err)
		expect.Equal(t, value, fieldsOf(d), [4]string{"a", "a", want, ""})
		content, err := d.render()
		expect.NoError(t, err)
		expect.Mentions(t, string(content), "hint: \"[x] [y]\"\ntags:\n  - z # a\\/b\n")
	}
}

func TestAnInvalidNameBecomesTheDisplayName(t *testing.T) {
	for declared, want := range map[string]string{
		"Valid_Name": "Valid_Name", "Agent Browser": "agent-browser", "Excel / XLSX": "excel-xlsx", "pdf-0.1.0": "pdf-0-1-0",
		"Bob's - Tools: (new)": "bobs-tools-new", "数据 分析": "数据-分析", "Cafe\u0301 2": "café-2", "@scope/x": "scope-x",
		"../../up": "up", "..": "my-dir", "🙂": "my-dir", strings.Repeat("abc ", 20) + "x": strings.Repeat("abc-", 15) + "abc",
	} {
		d, err := parse([]byte("---\nname: "+declared+"\n---\n"), "My Dir")
		expect.NoError(t, err)
		expect.Equal(t, declared, [2]string{d.Name, d.DisplayName}, [2]string{want, declared})
	}
	expect.Mentions(t, failure(parse([]byte("---\nname: ..\n---\n"), "+")), `the name ".."`)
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

// FuzzEntryFile holds that whatever loads has a name that can be a directory, and says the same after a rewrite.
func FuzzEntryFile(f *testing.F) {
	f.Add([]byte(clean))
	for text := range frontMatters {
		f.Add([]byte(text))
	}
	for value := range descriptions {
		f.Add([]byte("---\ndescription: " + value + "\n---\n"))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		d, err := parse(content, "directory")
		if err != nil {
			return
		}
		if !filepath.IsLocal(d.Name) || strings.ContainsAny(d.Name, "/\\. \x00") || len(d.Name) > 255 {
			t.Errorf("%q cannot be a mount point", d.Name)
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
