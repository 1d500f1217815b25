package skills

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"langbox/runtime/files"
)

// An Upload is a zip, and the parts of the directory names for its packages.
type Upload struct {
	Zip      *io.SectionReader
	Filename string
	Subdir   string // where in the zip to look
	Suffix   string // may be ""
}

// A ZipSkill is a skill in a zip, as it would be once installed.
type ZipSkill struct {
	*Skill
	SourcePath string // "" for the top
	Err        error  // why the skill cannot be installed; Skill is then a placeholder that shows the reason

	files  archive
	entry  zipEntry
	target string // the name of its directory in the store
}

func (z ZipSkill) isDeep() bool { return strings.Count(z.SourcePath, "/") >= nearDepth }

func normalizePath(name string) string {
	return strings.Trim(strings.ReplaceAll(strings.TrimSpace(name), `\`, "/"), "/")
}

// skills returns at least one skill, not yet loaded, in the order of their source paths.
func (u Upload) skills() (found []ZipSkill, err error) {
	if !IsWord(u.Suffix) {
		return nil, fmt.Errorf("target_suffix must be at most %d letters, digits, - or _", maxNameLength)
	}
	whole, err := openArchive(u.Zip)
	if err != nil {
		return nil, err
	}

	subdir := path.Clean(normalizePath(u.Subdir))
	base := whole.unwrap().sub(subdir)
	entries := base.packages()
	switch {
	case len(base) == 0 && subdir != ".":
		return nil, fmt.Errorf("source_subdir %.200q is not a directory of the zip", u.Subdir)
	case len(entries) == 0:
		return nil, fmt.Errorf("the zip has no %s", defaultEntry)
	case len(entries) > maxPackages:
		return nil, fmt.Errorf("the zip has more than %d skills; give a source_subdir", maxPackages)
	case entries["."].File != nil:
		return []ZipSkill{{files: base, entry: entries["."], target: u.target(".")}}, nil
	}

	for _, dir := range slices.Sorted(maps.Keys(entries)) {
		found = append(found, ZipSkill{SourcePath: dir, files: base.sub(dir), entry: entries[dir]})
	}
	found = withoutCopies(found)

	leaves := map[string]int{}
	for _, z := range found {
		leaves[path.Base(z.SourcePath)]++
	}
	for i, z := range found {
		leaf := path.Base(z.SourcePath)
		if leaves[leaf] > 1 {
			leaf = strings.ReplaceAll(z.SourcePath, "/", "-")
		}
		found[i].target = u.target(leaf)
	}
	return found, nil
}

// withoutCopies drops each deep skill that is a copy of another. Many repositories
// copy their skills into a directory for each agent, such as .claude/skills.
func withoutCopies(skills []ZipSkill) []ZipSkill {
	identity := func(z ZipSkill) string { return fmt.Sprint(path.Base(z.SourcePath), "/", z.files.checksum()) }
	originals := map[string]string{}
	for _, z := range skills {
		if id := identity(z); originals[id] == "" || !z.isDeep() {
			originals[id] = z.SourcePath
		}
	}
	return slices.DeleteFunc(skills, func(z ZipSkill) bool { return z.isDeep() && originals[identity(z)] != z.SourcePath })
}

// target returns <stem>[-<leaf>][-<suffix>].
func (u Upload) target(leaf string) string {
	file := path.Base(normalizePath(u.Filename))
	stem := strings.Map(func(r rune) rune {
		if isNameRune(r) {
			return r
		}
		return '-'
	}, cmp.Or(strings.TrimSuffix(file, path.Ext(file)), file))
	parts := []string{cmp.Or(strings.Trim(stem, "-_"), "uploaded-skill")}
	if leaf != "." && leaf != parts[0] {
		parts = append(parts, leaf)
	}
	if u.Suffix != "" {
		parts = append(parts, u.Suffix)
	}
	return strings.TrimSpace(strings.Join(parts, "-"))
}

// parse returns what the entry file says, or why the skill cannot be installed.
func (z ZipSkill) parse() (document Document, err error) {
	if err := z.files.check(); err != nil {
		return document, fmt.Errorf("the skill of %s: %w", z.entry.path, err)
	}
	content, err := z.entry.read()
	if err == nil {
		document, err = parse(content, z.target)
	}
	if err != nil {
		return document, fmt.Errorf("%s: %w", z.entry.path, err)
	}
	return document, nil
}

// loadZip returns the skills at the source paths, or all skills if there are no paths. It fails if none loads.
func (s *Store) loadZip(ctx context.Context, upload Upload, sourcePaths []string) ([]ZipSkill, error) {
	skills, err := upload.skills()
	if err == nil && len(sourcePaths) > 0 {
		skills, err = pick(skills, sourcePaths)
	}
	if err != nil {
		return nil, err
	}

	var size replySize
	for i := range skills {
		if err := context.Cause(ctx); err != nil {
			return nil, err
		}
		z, now := &skills[i], time.Now()
		z.Skill = &Skill{
			PackageRoot: s.location(z.target).path(), EntryFile: path.Base(z.entry.path),
			PythonProject: isPythonProject(z.files.has), Created: now, Updated: now,
		}
		if z.Document, z.Err = z.parse(); z.Err != nil {
			s.log.Warn("a skill in a zip cannot be installed", "error", z.Err)
			// LangBot's preview shows the display name and the description, and has no place for an error.
			z.Document = Document{Name: deriveName(z.target), Description: fmt.Sprintf("%.500s", z.Err)}
			z.DisplayName = "Cannot be installed: " + path.Base(z.SourcePath)
		}
		if err := size.add(z.Skill); err != nil {
			return nil, err
		}
	}

	if !slices.ContainsFunc(skills, func(z ZipSkill) bool { return z.Err == nil }) {
		return nil, skills[0].Err
	}
	return skills, nil
}

// pick returns the skills at the source paths, once each.
func pick(skills []ZipSkill, sourcePaths []string) (picked []ZipSkill, _ error) {
	for _, wanted := range sourcePaths {
		wanted = normalizePath(wanted)
		isWanted := func(z ZipSkill) bool { return z.SourcePath == wanted }
		i := slices.IndexFunc(skills, isWanted)
		if i < 0 {
			return nil, fmt.Errorf("the zip has no skill at %.200q", wanted)
		}
		if !slices.ContainsFunc(picked, isWanted) {
			picked = append(picked, skills[i])
		}
	}
	return picked, nil
}

// pickOnly returns the only skill that loads. A deep skill counts only if no other loads.
func pickOnly(skills []ZipSkill) ([]ZipSkill, error) {
	skills = slices.DeleteFunc(skills, func(z ZipSkill) bool { return z.Err != nil })
	if slices.ContainsFunc(skills, func(z ZipSkill) bool { return !z.isDeep() }) {
		skills = slices.DeleteFunc(skills, ZipSkill.isDeep)
	}
	if len(skills) > 1 {
		return nil, fmt.Errorf("the zip has %d skills; choose among them with source_paths", len(skills))
	}
	return skills, nil
}

// Preview returns the skills in a zip, including those that cannot be installed. It writes nothing.
func (s *Store) Preview(ctx context.Context, upload Upload) ([]ZipSkill, error) {
	return read(s, func() ([]ZipSkill, error) { return s.loadZip(ctx, upload, nil) })
}

// Install adds the skills at the source paths of a zip, all or none. It never overwrites.
func (s *Store) Install(ctx context.Context, upload Upload, sourcePaths []string) ([]*Skill, error) {
	return change(ctx, s, func() ([]*Skill, error) {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return nil, err
		}
		chosen, err := s.loadZip(ctx, upload, sourcePaths)
		if err == nil && len(sourcePaths) == 0 {
			chosen, err = pickOnly(chosen)
		}
		if err != nil {
			return nil, err
		}

		var selected archive
		var packages []newPackage
		for i, z := range chosen {
			if err := z.checkBeside(existing, chosen[:i]); err != nil {
				return nil, err
			}
			for _, m := range z.files {
				selected = append(selected, zipEntry{m.File, path.Join(z.SourcePath, m.path), m.isDir})
			}
			unpack := func(add func(files.Item) error) error { return z.files.unpack(ctx, add) }
			packages = append(packages, newPackage{z.target, z.EntryFile, unpack})
		}
		if err := selected.check(); err != nil {
			return nil, err
		}
		return s.add(ctx, existing, packages...)
	})
}

// checkBeside says why a skill cannot be installed beside those of the store, and others of the zip.
func (z ZipSkill) checkBeside(existing catalog, others []ZipSkill) error {
	if z.Err != nil {
		return z.Err
	}
	for _, other := range others {
		if other.Name == z.Name || other.target == z.target {
			return fmt.Errorf("%.200q and %.200q share the name %q or the directory %q; choose one of them",
				other.SourcePath, z.SourcePath, z.Name, z.target)
		}
	}
	return existing.checkFree(z.Name)
}
