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
}

// A candidate is a package in a zip, not yet checked.
type candidate struct {
	files  archive
	dir    string
	entry  zipEntry
	target string
}

func (c candidate) sourcePath() string {
	if c.dir == "." {
		return ""
	}
	return c.dir
}

func isDeep(dir string) bool { return strings.Count(dir, "/") >= nearDepth }

func normalizePath(name string) string {
	return strings.Trim(strings.ReplaceAll(strings.TrimSpace(name), `\`, "/"), "/")
}

// candidates returns at least one candidate, in the order of their source paths.
func (u Upload) candidates() ([]candidate, error) {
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
	}
	var found []candidate
	for _, dir := range slices.Sorted(maps.Keys(entries)) {
		found = append(found, candidate{files: base.sub(dir), dir: dir, entry: entries[dir]})
	}
	found = withoutCopies(found)
	leaves := map[string]int{}
	for _, c := range found {
		leaves[path.Base(c.dir)]++
	}
	for i, c := range found {
		leaf := path.Base(c.dir)
		if leaves[leaf] > 1 {
			leaf = strings.ReplaceAll(c.dir, "/", "-")
		}
		found[i].target = u.target(leaf)
	}
	return found, nil
}

// withoutCopies drops each deep candidate that is a copy of another. Many repositories
// copy their skills into a directory for each agent, such as .claude/skills.
func withoutCopies(candidates []candidate) []candidate {
	identity := func(c candidate) string { return fmt.Sprint(path.Base(c.dir), "/", c.files.checksum()) }
	originals := map[string]string{}
	for _, c := range candidates {
		if id := identity(c); originals[id] == "" || !isDeep(c.dir) {
			originals[id] = c.dir
		}
	}
	return slices.DeleteFunc(candidates, func(c candidate) bool { return isDeep(c.dir) && originals[identity(c)] != c.dir })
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

// loadCandidate returns the skill that c would be, or why it cannot be installed.
func (s *Store) loadCandidate(c candidate) (*Skill, error) {
	if err := c.files.check(); err != nil {
		return nil, fmt.Errorf("the skill of %s: %w", c.entry.path, err)
	}
	var document Document
	content, err := c.entry.read()
	if err == nil {
		document, err = parse(content, c.target)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.entry.path, err)
	}
	return s.plannedSkill(c, document), nil
}

// plannedSkill returns the skill that c would be, if its entry file said document.
func (s *Store) plannedSkill(c candidate, document Document) *Skill {
	now := time.Now()
	return &Skill{document, s.location(c.target).path(), path.Base(c.entry.path), isPythonProject(c.files.has), now, now}
}

// loadCandidates returns a result for each candidate. It fails if none loads.
func (s *Store) loadCandidates(ctx context.Context, candidates []candidate) (skills []ZipSkill, _ error) {
	var size replySize
	for _, c := range candidates {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		skill, err := s.loadCandidate(c)
		if err != nil {
			s.log.Warn("a skill in a zip cannot be installed", "error", err)
			// LangBot's preview shows the display name and the description, and has no place for an error.
			notice := Document{Name: deriveName(c.target), DisplayName: "Cannot be installed: " + path.Base(c.dir), Description: fmt.Sprintf("%.500s", err)}
			skill = s.plannedSkill(c, notice)
		}
		if err := size.add(skill); err != nil {
			return nil, err
		}
		skills = append(skills, ZipSkill{skill, c.sourcePath(), err})
	}
	if !slices.ContainsFunc(skills, func(z ZipSkill) bool { return z.Err == nil }) {
		return nil, skills[0].Err
	}
	return skills, nil
}

// Preview returns the skills in a zip, including those that cannot be installed. It writes nothing.
func (s *Store) Preview(ctx context.Context, upload Upload) ([]ZipSkill, error) {
	return read(s, func() ([]ZipSkill, error) {
		candidates, err := upload.candidates()
		if err != nil {
			return nil, err
		}
		return s.loadCandidates(ctx, candidates)
	})
}

// choose returns the candidates at the source paths, or else the only candidate that loads.
// A deep candidate is chosen only if no other loads.
func (s *Store) choose(ctx context.Context, candidates []candidate, sourcePaths []string) (chosen []candidate, _ error) {
	if len(sourcePaths) == 0 {
		skills, err := s.loadCandidates(ctx, candidates)
		if err != nil {
			return nil, err
		}
		skills = slices.DeleteFunc(skills, func(z ZipSkill) bool { return z.Err != nil })
		if slices.ContainsFunc(skills, func(z ZipSkill) bool { return !isDeep(z.SourcePath) }) {
			skills = slices.DeleteFunc(skills, func(z ZipSkill) bool { return isDeep(z.SourcePath) })
		}
		if len(skills) > 1 {
			return nil, fmt.Errorf("the zip has %d skills; choose among them with source_paths", len(skills))
		}
		sourcePaths = []string{skills[0].SourcePath}
	}
	taken := map[string]bool{}
	for _, wanted := range sourcePaths {
		if wanted = normalizePath(wanted); taken[wanted] {
			continue
		}
		i := slices.IndexFunc(candidates, func(c candidate) bool { return c.sourcePath() == wanted })
		if i < 0 {
			return nil, fmt.Errorf("the zip has no skill at %.200q", wanted)
		}
		chosen, taken[wanted] = append(chosen, candidates[i]), true
	}
	return chosen, nil
}

// Install adds the skills at the source paths of a zip, all or none. It never overwrites.
func (s *Store) Install(ctx context.Context, upload Upload, sourcePaths []string) ([]*Skill, error) {
	return change(ctx, s, func() ([]*Skill, error) {
		existing, err := s.search(ctx, nil)
		if err != nil {
			return nil, err
		}
		chosen, err := upload.candidates()
		if err == nil {
			chosen, err = s.choose(ctx, chosen, sourcePaths)
		}
		if err != nil {
			return nil, err
		}
		var selected archive
		var newPackages []newPackage
		var size replySize
		names, targets := map[string]string{}, map[string]string{}
		for _, c := range chosen {
			skill, err := s.loadCandidate(c)
			if err != nil {
				return nil, err
			}
			if other := cmp.Or(names[skill.Name], targets[c.target]); other != "" {
				return nil, fmt.Errorf("%.200q and %.200q share the name %q or the directory %q; choose one of them", other, c.dir, skill.Name, c.target)
			}
			names[skill.Name], targets[c.target] = c.dir, c.dir
			for _, m := range c.files {
				selected = append(selected, zipEntry{m.File, path.Join(c.dir, m.path), m.isDir})
			}
			if err := cmp.Or(context.Cause(ctx), selected.check(), existing.checkFree(skill.Name), size.add(skill)); err != nil {
				return nil, err
			}
			newPackages = append(newPackages, newPackage{c.target, skill.EntryFile, func(d *stagingDir) error { return c.files.unpack(ctx, d) }})
		}
		if err := existing.checkCount(len(newPackages)); err != nil {
			return nil, err
		}
		return s.add(ctx, newPackages...)
	})
}
