package provision

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/hostfs"
	"langbox/runtime/files"
	"langbox/runtime/owner"
)

// LangBot asks for every skill to be writable, but all chats run the same files. So a skill is mounted read-only.
// Before a command that names a skill, the chat gets a layer of its own over that skill.
// A layer for each skill would make the first command of a chat with many skills many times slower.

const (
	skillsDir = ".skills" // in the workspace

	maxLayerEntries = 200_000 // in a walk of a layer
)

var skillName = regexp.MustCompile(`\.skills/([\pL\pN_-]+)`)

func skillsPath(spec *box.Spec) string { return path.Join(spec.Workspace.MountPath, skillsDir) }

// skillIn returns the directory of a writable skill, relative to the store of all skills.
func skillIn(store string, spec *box.Spec, m box.Mount) (dir string, isSkill bool) {
	dir, inStore := strings.CutPrefix(m.HostPath, store+"/")
	return dir, inStore && m.Mode == box.ReadWrite && path.Dir(m.MountPath) == skillsPath(spec)
}

// skill is skillIn for a path that may lead through a link of the operator's.
func (s *Sandbox) skill(m box.Mount) (dir string, isSkill bool) {
	spec := s.request.Spec
	if dir, isSkill = skillIn(s.store, spec, m); isSkill || m.Mode != box.ReadWrite {
		return dir, isSkill
	}
	m.HostPath, _ = s.request.Host.Resolve(m.HostPath) // a path that fails here is refused when it is opened
	return skillIn(s.store, spec, m)
}

// skillsInMemory reports whether the mount points of the skills lie in memory. They then cost the workspace nothing.
func (s *Sandbox) skillsInMemory(mounts []box.Mount) bool {
	dir := skillsPath(s.request.Spec)
	under := slices.DeleteFunc(slices.Clone(mounts), func(m box.Mount) bool { return !box.Within(m.MountPath, dir) })
	isOther := func(m box.Mount) bool {
		_, isSkill := s.skill(m)
		return !isSkill
	}
	return s.request.Backend.Traits().Confined() && len(under) > 0 && !slices.ContainsFunc(under, isOther)
}

// openSkills opens the skills among mounts, for the price of one check of a source. The result is by mount path.
// The caller must close it, also on failure.
func (s *Sandbox) openSkills(mounts []box.Mount) (map[string]*os.File, error) {
	sources := map[string]*os.File{} // nil for a skill that is missing
	var dirs, targets []string
	for _, m := range mounts {
		if dir, isSkill := s.skill(m); isSkill {
			sources[m.MountPath], dirs, targets = nil, append(dirs, dir), append(targets, m.MountPath)
		}
	}
	if dirs == nil {
		return nil, nil
	}
	store, err := s.request.Host.Open(s.store, false)
	if err != nil {
		return sources, sourceError(err)
	}
	defer store.Close()
	err = s.request.Host.OpenEach(store, dirs, func(i int, source *os.File) { sources[targets[i]] = source })
	return sources, sourceError(err)
}

// LayerSkills makes the skills writable that a command names, and those that the chat has changed before.
// It renews the layer over a skill that has been updated. A skill stays read-only if the kernel cannot do that.
func (s *Sandbox) LayerSkills(ctx context.Context, cmd *box.Command) (added bool) {
	if s.Owner == nil || !s.request.Backend.Traits().Confined() || len(s.mounted.Load().spec.ExtraMounts) == 0 {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now := *s.mounted.Load()
	wanted := map[string]bool{}
	if !now.restored {
		wanted, now.restored = s.changedSkills(), true
	}
	for _, match := range skillName.FindAllStringSubmatch(fmt.Sprintln(cmd.Dir, cmd.Script, cmd.Args), -1) {
		wanted[match[1]] = true
	}

	for _, m := range now.mounts {
		name := path.Base(m.MountPath)
		old, tried := now.layers[m.MountPath]
		isWanted := !tried && wanted[name]
		if !isWanted && (old == 0 || old == s.skillVersion(m.HostPath)) {
			continue
		}
		if _, isSkill := s.skill(m); !isSkill || slices.Contains(now.skipped, m.MountPath) {
			continue
		}
		version, err := s.layerSkill(ctx, m, old != 0)
		if err != nil {
			s.log.Info("a skill is read-only", "session", s.request.Label, "skill", name, "why", err)
			version = 0
		}
		layers := map[string]int64{}
		maps.Copy(layers, now.layers)
		layers[m.MountPath] = version
		now.layers, added = layers, true
	}
	s.mounted.Store(&now)
	return added
}

// changedSkills returns the names of the skills whose layers have files.
func (s *Sandbox) changedSkills() map[string]bool {
	changed := map[string]bool{}
	walker := hostfs.Walker{MaxEntries: maxLayerEntries, Visit: func(e *hostfs.Entry) error {
		switch {
		case e.Depth() == 1 || e.Depth() == 2 && e.Name == box.LayerFiles:
			return nil
		case e.Depth() == 3:
			name, _, _ := strings.Cut(e.Path(), "/")
			changed[name] = true
		}
		return fs.SkipDir
	}}
	if layers, err := s.request.Host.OpenIn(s.Owner.File, owner.Skills, false); err == nil {
		defer layers.Close()
		_ = walker.Walk(context.Background(), layers) // a command that names a skill still gets its layer
	}
	return changed
}

func (s *Sandbox) layerSkill(ctx context.Context, m box.Mount, hasLayer bool) (version int64, err error) {
	source, err := s.request.Host.Open(m.HostPath, false)
	if err != nil {
		return 0, err
	}
	defer source.Close()
	if hasLayer { // The update shows even if the rest fails.
		plain := box.Bind{Source: source, Target: m.MountPath, ReadOnly: true, Replaces: true}
		if err := s.attach(ctx, []box.Bind{plain}); err != nil {
			return 0, err
		}
	}
	layer, err := s.openLayer(filepath.Join(owner.Skills, path.Base(m.MountPath)))
	if err != nil {
		return 0, err
	}
	defer layer.Close()

	version = s.skillVersion(m.HostPath)
	if err := s.uncoverUpdates(ctx, source, layer, version); err != nil {
		return 0, err
	}
	return version, s.attach(ctx, []box.Bind{{Source: source, Layer: layer, Target: m.MountPath, Replaces: hasLayer}})
}

// skillVersion returns the time of the last change to a skill. An overlay does not follow the changes below it.
// The store's writes change the top directory. Of changes by hand, those further down show in the next session.
func (s *Sandbox) skillVersion(name string) (latest int64) {
	latest = new(s.request.Host.Stat(name)).Ctim.Nano()
	walker := hostfs.Walker{MaxEntries: 256, Visit: func(e *hostfs.Entry) error {
		latest = max(latest, e.Stat.Ctim.Nano())
		return fs.SkipDir
	}}
	if dir, err := s.request.Host.Open(name, false); err == nil {
		defer dir.Close()
		// The sandbox cannot read what the walk cannot.
		_ = hostfs.As(s.request.Host.User, func() error { return walker.Walk(context.Background(), dir) })
	}
	return latest
}

// uncoverUpdates renames in a layer what hides a newer file of the skill.
func (s *Sandbox) uncoverUpdates(ctx context.Context, source, layer *os.File, version int64) error {
	host := s.request.Host
	walker := hostfs.Walker{MaxEntries: maxLayerEntries, Visit: func(e *hostfs.Entry) error {
		below, changed := host.Stat(filepath.Join(source.Name(), e.Path())), e.Stat.Ctim.Nano()
		if e.Is(unix.S_IFCHR) { // The marks of deleted files are links to one inode, whose change time moves with each.
			changed = e.Stat.Mtim.Nano()
		}
		switch dir := int(e.Dir.Fd()); {
		case below.Ino == 0:
		case e.Is(unix.S_IFDIR) && below.Mode&unix.S_IFMT == unix.S_IFDIR:
			if changed < version {
				showBelow(e)
			}
			return nil
		case changed >= below.Mtim.Nano():
		case e.Is(unix.S_IFCHR):
			_ = unix.Unlinkat(dir, e.Name, 0) // Here and below, a failure leaves the chat's version.
		default:
			_ = unix.Renameat(dir, e.Name, dir, files.OldName(e.Name))
		}
		return fs.SkipDir
	}}
	written, err := host.OpenIn(layer, box.LayerFiles, false)
	if err != nil {
		return err
	}
	defer written.Close()
	return hostfs.As(host.User, func() error { return walker.Walk(ctx, written) })
}

// showBelow clears the mark that a directory gets when a chat deletes it and makes it again.
func showBelow(e *hostfs.Entry) {
	if dir, err := e.Open(); err == nil {
		defer dir.Close()
		for _, mark := range []string{"trusted.overlay.opaque", "user.overlay.opaque"} {
			_ = unix.Fremovexattr(int(dir.Fd()), mark) // most directories have none
		}
	}
}
