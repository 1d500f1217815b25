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

// An Upload is a zip, and what its packages' folders are to be called.
type Upload struct {
	Zip      *io.SectionReader
	Filename string
	Subdir   string // where in the zip to look
	Suffix   string // may be ""
}

// An Offer is a skill in a zip, as it would be once installed.
type Offer struct {
	*Skill
	SourcePath string // "" for the top
}

// A candidate is a package in a zip, not yet judged.
type candidate struct {
	base   archive
	dir    string
	entry  member
	target string
}

func (c candidate) sourcePath() string {
	if c.dir == "." {
		return ""
	}
	return c.dir
}

func tidy(name string) string {
	return strings.Trim(strings.ReplaceAll(strings.TrimSpace(name), `\`, "/"), "/")
}

// candidates returns at least one, in the order of their source paths.
func (u Upload) candidates() ([]candidate, error) {
	if !IsWord(u.Suffix) {
		return nil, fmt.Errorf("target_suffix must be at most %d letters, digits, - or _", maxNameLength)
	}
	whole, err := openArchive(u.Zip)
	if err != nil {
		return nil, err
	}
	subdir := path.Clean(tidy(u.Subdir))
	base := whole.unwrap().sub(subdir)
	entries := base.packages()
	switch {
	case len(base) == 0 && subdir != ".":
		return nil, fmt.Errorf("source_subdir %.200q is not a folder of the zip", u.Subdir)
	case len(entries) == 0:
		return nil, fmt.Errorf("the zip has no %s, at the top or up to %d folders below it", defaultEntry, scanDepth)
	case len(entries) > maxPackages:
		return nil, fmt.Errorf("the zip has more than %d skills; give a source_subdir", maxPackages)
	}
	leaves := map[string]int{}
	for dir := range entries {
		leaves[path.Base(dir)]++
	}
	var found []candidate
	for _, dir := range slices.Sorted(maps.Keys(entries)) {
		leaf := path.Base(dir)
		if leaves[leaf] > 1 {
			leaf = strings.ReplaceAll(dir, "/", "-")
		}
		found = append(found, candidate{base, dir, entries[dir], u.target(leaf)})
	}
	return found, nil
}

// target returns <stem>[-<leaf>][-<suffix>].
func (u Upload) target(leaf string) string {
	file := path.Base(tidy(u.Filename))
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

// judge returns the skill that c would be, or why it cannot be installed.
func (s *Store) judge(c candidate) (*Skill, error) {
	files := c.base.sub(c.dir)
	if err := files.check(); err != nil {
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
	now := time.Now()
	return &Skill{document, s.folder(c.target).path(), path.Base(c.entry.path), isPythonProject(files.has), now, now}, nil
}

// offers returns the good candidates, and logs the rest. If none is good, the error says why.
func (s *Store) offers(ctx context.Context, candidates []candidate) (offers []Offer, _ error) {
	var room listing
	var first error
	for _, c := range candidates {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		skill, err := s.judge(c)
		if err != nil {
			s.log.Warn("skill in a zip left out", "error", err)
			first = cmp.Or(first, err)
			continue
		}
		if err := room.take(skill); err != nil {
			return nil, err
		}
		offers = append(offers, Offer{skill, c.sourcePath()})
	}
	if len(offers) == 0 {
		return nil, first
	}
	return offers, nil
}

// Preview returns the skills that a zip offers. It writes nothing.
func (s *Store) Preview(ctx context.Context, upload Upload) ([]Offer, error) {
	return read(s, func() ([]Offer, error) {
		candidates, err := upload.candidates()
		if err != nil {
			return nil, err
		}
		return s.offers(ctx, candidates)
	})
}

// choose returns the candidates at the source paths, or else the only good one.
func (s *Store) choose(ctx context.Context, candidates []candidate, sourcePaths []string) (chosen []candidate, _ error) {
	if len(sourcePaths) == 0 {
		offers, err := s.offers(ctx, candidates)
		if err != nil {
			return nil, err
		}
		if len(offers) > 1 {
			return nil, fmt.Errorf("the zip has %d skills; choose among them with source_paths", len(offers))
		}
		sourcePaths = []string{offers[0].SourcePath}
	}
	taken := map[string]bool{}
	for _, wanted := range sourcePaths {
		if wanted = tidy(wanted); taken[wanted] {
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
	return change(ctx, s, func(packages catalog) ([]*Skill, error) {
		chosen, err := upload.candidates()
		if err == nil {
			chosen, err = s.choose(ctx, chosen, sourcePaths)
		}
		if err != nil {
			return nil, err
		}
		var selected archive
		var additions []addition
		var room listing
		names, targets := map[string]bool{}, map[string]bool{}
		for _, c := range chosen {
			skill, err := s.judge(c)
			if err != nil {
				return nil, err
			}
			if names[skill.Name] || targets[c.target] {
				return nil, fmt.Errorf("two of the chosen skills share the name %q or the folder %q", skill.Name, c.target)
			}
			names[skill.Name], targets[c.target] = true, true
			files := c.base.sub(c.dir)
			for _, m := range files {
				selected = append(selected, member{m.File, path.Join(c.dir, m.path), m.isDir})
			}
			if err := cmp.Or(context.Cause(ctx), selected.check(), packages.checkFree(skill.Name), room.take(skill)); err != nil {
				return nil, err
			}
			additions = append(additions, addition{c.target, skill.EntryFile, func(d *draft) error { return files.unpack(ctx, d) }})
		}
		if err := packages.checkRoom(len(additions)); err != nil {
			return nil, err
		}
		return s.add(ctx, additions...)
	})
}
