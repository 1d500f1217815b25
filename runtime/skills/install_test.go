package skills

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/simplifiedchinese"

	"langbox/internal/expect"
)

// zipOf takes names and contents in turn. Names are not marked as UTF-8, and one that ends in @ is a link.
func (f *fixture) zipOf(pairs ...string) Upload {
	var buffer bytes.Buffer
	w := zip.NewWriter(&buffer)
	for pair := range slices.Chunk(pairs, 2) {
		header := &zip.FileHeader{Name: pair[0], NonUTF8: true}
		if len(pair[1]) > 1000 {
			header.Method = zip.Deflate
		}
		if strings.HasSuffix(pair[0], "@") {
			header.ExternalAttrs = unix.S_IFLNK << 16
		}
		file, err := w.CreateHeader(header)
		expect.NoError(f, err)
		expect.NoError(f, failure(io.WriteString(file, pair[1])))
	}
	expect.NoError(f, w.Close())
	return uploadOf(buffer.Bytes())
}

func uploadOf(content []byte) Upload {
	return Upload{Zip: io.NewSectionReader(bytes.NewReader(content), 0, int64(len(content))), Filename: "my tools.zip", Suffix: "upload"}
}

func (f *fixture) preview(upload Upload) (lines []string) {
	f.Helper()
	skills, err := f.Preview(f.ctx, upload)
	expect.NoError(f, err)
	for _, skill := range skills {
		lines = append(lines, skill.SourcePath+" "+skill.Name+" "+path.Base(skill.PackageRoot))
	}
	return lines
}

func TestZipsFromWindowsAndMacOS(t *testing.T) {
	gbk := func(name string) string {
		encoded, err := simplifiedchinese.GBK.NewEncoder().String(name)
		expect.NoError(t, err)
		return encoded
	}
	for want, pairs := range map[string][]string{
		"SKILL.md 乗.sh":  {gbk(`目录\SKILL.md`), "", gbk(`目录\乗.sh`), "#!/bin/sh"},
		"SKILL.md 说明.sh": {"./", "", "./技能/SKILL.md", "", "./技能/说明.sh", "#!/bin/sh"},
		"SKILL.md é.sh":  {"a/", "", "a/SKILL.md", "", "a/e\u0301.sh", "#!/bin/sh", "__MACOSX/a/._SKILL.md", "", ".DS_Store", ""},
	} {
		f := newFixture(t)
		expect.Equal(t, "the preview", f.preview(f.zipOf(pairs...)), []string{" my-tools-upload my-tools-upload"})
		expect.NoError(t, failure(f.Install(f.ctx, f.zipOf(pairs...), nil)))
		expect.Equal(t, "the files", f.sh("cd root/my-tools-upload; test -x *.sh; test ! -x SKILL.md; ls -A"), want)
	}
}

func TestOnlyWhatIsSelectedIsChecked(t *testing.T) {
	f := newFixture(t)
	pairs := []string{
		"repo/a/x/SKILL.md", entryOf("one"), "repo/b/x/SKILL.md", "", "repo/pdf/skill.md", entryOf("pdf"), "repo/pdf/in/SKILL.md", "",
		"repo/same/SKILL.md", entryOf("pdf"), "repo/bad/SKILL.md", "---\na: b\nc\n---\n", "repo/link@", "/", "repo/zeros", strings.Repeat("0", 1<<20),
	}
	for i := range maxPackageEntries {
		pairs = append(pairs, fmt.Sprint("repo/docs/", i), "")
	}
	upload := f.zipOf(pairs...)
	expect.Equal(t, "the preview", f.preview(upload), []string{
		"a/x one my-tools-a-x-upload", "b/x my-tools-b-x-upload my-tools-b-x-upload", "bad my-tools-bad-upload my-tools-bad-upload",
		"pdf pdf my-tools-pdf-upload", "same pdf my-tools-same-upload",
	})
	for cause, paths := range map[string][]string{"4 skills": nil, "bad/SKILL.md: line 3": {"pdf", "bad"}, "share the name": {"pdf", "same"}, "no skill at": {"."}} {
		f.refused(failure(f.Install(f.ctx, upload, paths)), cause)
	}
	expect.NoError(t, failure(f.Install(f.ctx, upload, []string{"pdf", `\b\x\`, "pdf/"})))
	f.refused(failure(f.Install(f.ctx, upload, []string{"a/x", "same"})), `"pdf" already exists`)
	upload.Subdir, upload.Filename, upload.Suffix = "/a/", "dir/repo-1.2.zip", ""
	expect.NoError(t, failure(f.Install(f.ctx, upload, nil)))
	expect.Equal(t, "the tenant root", f.sh("ls -A root"), "my-tools-b-x-upload my-tools-pdf-upload repo-1-2-x")
	upload.Suffix = "../up"
	f.refused(failure(f.Preview(f.ctx, upload)), "target_suffix")
}

func TestAPreviewSaysWhyASkillCannotBeInstalled(t *testing.T) {
	f := newFixture(t)
	skills, err := f.Preview(f.ctx, f.zipOf("bad/SKILL.md", "\xff", "good/SKILL.md", ""))
	expect.NoError(t, err)
	expect.Mentions(t, skills[0].Err, "not UTF-8")
	expect.Mentions(t, skills[0].DisplayName+" "+skills[0].Description, "Cannot be installed: bad bad/SKILL.md: the file is not UTF-8")
	expect.NoError(t, skills[1].Err)
}

func TestSkillsInAnAgentsDirectoryAreFound(t *testing.T) {
	f := newFixture(t)
	pairs := []string{
		"repo/README.md", "", "repo/.claude/skills/x/SKILL.md", entryOf("x"), "repo/.codex/skills/x/SKILL.md", entryOf("x"),
		"repo/plugins/p/skills/y/Skill.md", entryOf("y"), "repo/plugins/p/skills/y/a/b/SKILL.md", entryOf("inner"),
	}
	expect.Equal(t, "the preview", f.preview(f.zipOf(pairs...)), []string{".claude/skills/x x my-tools-x-upload", "plugins/p/skills/y y my-tools-y-upload"})
	expect.NoError(t, failure(f.Install(f.ctx, f.zipOf(pairs...), []string{"plugins/p/skills/y"})))
	expect.NoError(t, failure(f.Install(f.ctx, f.zipOf(append(pairs, "repo/skills/x/SKILL.md", entryOf("x"))...), nil)))
	expect.Equal(t, "the skills", f.names()+" "+f.sh("ls root"), "x y my-tools-x-upload my-tools-y-upload")

	for _, dir := range []string{".claude/skills/deep", "skills/near"} {
		f.put("work/"+dir+"/SKILL.md", "")
		skill, err := f.Scan(f.ctx, "work")
		expect.NoError(t, err)
		expect.Equal(t, "the scanned skill", skill.Name, path.Base(dir))
	}
}

func TestALinkToAFileOfTheZipBecomesACopy(t *testing.T) {
	f := newFixture(t)
	with := func(target string) Upload {
		return f.zipOf("a/SKILL.md", "", "a/link@", target, "a/dir/", "", "LICENSE", "terms")
	}
	for _, target := range []string{"../../secret", "/../LICENSE", "dir", "link@", "nothing"} {
		f.refused(failure(f.Install(f.ctx, with(target), nil)), "link@")
	}
	expect.NoError(t, failure(f.Install(f.ctx, with("../LICENSE"), nil)))
	expect.Equal(t, "the copy", f.sh("cd root/*; test ! -L link@; cat link@"), "terms")
}

func TestABadZipLeavesNothing(t *testing.T) {
	f := newFixture(t)
	with := func(pairs ...string) Upload { return f.zipOf(append(pairs, "SKILL.md", "")...) }
	damaged, err := io.ReadAll(with("data", "good bytes").Zip)
	expect.NoError(t, err)
	var many, index []string
	for i := range maxPackageEntries {
		many, index = append(many, fmt.Sprint(i), ""), append(index, fmt.Sprint(i, strings.Repeat("n", 1100)), "")
	}
	for cause, upload := range map[string]Upload{
		"1 to": uploadOf(nil), "as a zip": uploadOf([]byte("text")), "no SKILL.md": f.zipOf("a", ""),
		`"../x"`: with(`..\x`, ""), `"/x"`: with("/x", ""), `"C:/x"`: with(`C:\x`, ""),
		"link": with("x@", "/"), "twice": with("x", "", "./x", ""), "write x/y": with("x", "", "x/y", ""),
		"100 times": with("x", strings.Repeat("0", 1<<20)), "deep": with(strings.Repeat("d/", 40)+"x", ""),
		"4097 entries": with(many...), "list of entries": with(index...),
		"checksum": uploadOf(bytes.Replace(damaged, []byte("good"), []byte("evil"), 1)),
	} {
		f.refused(failure(f.Install(f.ctx, upload, nil)), cause)
		expect.Equal(t, "left by "+cause, f.sh("ls -A root"), "")
	}
}
