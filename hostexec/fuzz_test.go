package hostexec

import (
	"os"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/hostfs"
)

// Nothing but mount paths is changed, and one that is a word of its own always is.
func FuzzRewrite(f *testing.F) {
	for _, seed := range []string{`cat "/workspace/x" </workspace/.skills/a`, `"$HOME"/workspace ''"/workspace`, "-I/workspace\nfile:///workspaces"} {
		f.Add(seed)
	}
	// No command holds a NUL, so these can be told from its own text.
	paths := &translator{Mounts: []mapping{{Target: "/workspace/.skills/a", Plain: "\x00S"}, {Target: "/workspace", Plain: "\x00W"}}}
	undo := strings.NewReplacer("\x00S", "/workspace/.skills/a", "\x00W", "/workspace")
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ReplaceAll(text, "\x00", "")
		rewritten := paths.rewrite(text)
		expect.Equal(t, "the text with its paths put back", undo.Replace(rewritten), text)
		expect.Equal(t, "the text and one more path", paths.rewrite(text+" /workspace"), rewritten+" \x00W")
	})
}

func FuzzDirectory(f *testing.F) {
	dir := hostfs.ResolveSetting(f.TempDir())
	expect.NoError(f, os.Symlink(f.TempDir(), dir+"/out"))
	paths := &translator{Mounts: []mapping{{Target: "/workspace", Real: dir}}}
	for _, seed := range []string{"", "..", "out/new", "new/../out", "./a//b"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, rest string) {
		got, err := paths.directory("/workspace/" + rest)
		if err != nil {
			expect.Equal(t, "the class of a refusal", box.ClassOf(err), box.ErrInvalid)
		} else if !box.Within(got, dir) || box.Within(got, dir+"/out") {
			t.Errorf("%q leaves the workspace", got)
		}
	})
}
