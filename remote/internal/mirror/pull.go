package mirror

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// maxArchive includes space for each entry's headers.
const maxArchive = maxTotalSize + maxEntries*(8<<10)

// A pull brings the changes in one listing of the sandbox to the host.
type pull struct {
	*Mirror
	listed    *listing          // its skipped entries stay in the sandbox alone
	wanted    map[string]bool   // the files and links that have not arrived yet
	dirs      map[string]string // the host's name for each directory of the sandbox
	conflicts map[string]string // what was kept of an entry that both sides changed
	unremoved map[string]string // why the host keeps an entry that the sandbox removed
}

func (m *Mirror) newPull(copies *listing) *pull {
	return &pull{m, copies, map[string]bool{}, map[string]string{}, map[string]string{}, map[string]string{}}
}

// pull fetches what has changed in the sandbox.
func (m *Mirror) pull(ctx context.Context) error {
	roots := m.mounts.writable()
	if len(roots) == 0 {
		return nil
	}
	copies, digest, err := m.list(ctx, m.syncedDigest, roots)
	if err != nil || copies == nil {
		return err
	}
	m.syncedDigest, m.truncated = "", listing{}
	if copies.isTruncated {
		m.truncated = *copies
	}
	p, overLimits := m.newPull(copies), len(copies.skipped)
	defer m.report(bothChanged, nil, p.conflicts)
	p.applyListing()
	if len(p.wanted) > 0 {
		if err := m.copies.Fetch(ctx, slices.Sorted(maps.Keys(p.wanted)), p.unpack); err != nil {
			return err
		}
	}

	for name := range p.wanted { // The others have changed since the listing, and come with the next pull.
		if copies.entries[name].mode&unix.S_IRUSR == 0 {
			copies.skipped[name] = "its owner has no permission to read it"
		}
	}
	m.unsaved = slices.AppendSeq(slices.Collect(maps.Keys(p.wanted)), maps.Keys(copies.skipped))
	// What the host has refused is tried again, because the host may have room for it by then.
	if len(m.unsaved) == overLimits && box.IsSHA256(digest) {
		m.syncedDigest = digest
	}
	maps.Copy(copies.skipped, p.unremoved)
	m.pullSkipped = m.report("was not copied from the sandbox", m.pullSkipped, copies.skipped)
	return nil
}

// list returns no listing if its digest is known.
func (m *Mirror) list(ctx context.Context, known string, roots []string) (copies *listing, _ string, _ error) {
	var digest [64]byte
	err := m.copies.List(ctx, known, roots, func(r io.Reader) (err error) {
		if _, err = io.ReadFull(r, digest[:]); err == nil && string(digest[:]) != known {
			copies, err = parseListing(r, roots)
		}
		return err
	})
	return copies, string(digest[:]), err
}

// changes returns what the sandbox has changed and removed, parents first.
func (p *pull) changes() (changed, gone []string) {
	for name, known := range p.records {
		now, listed := p.listed.entries[name]
		replaced := listed && now.kind != known.copy.kind
		if known.copy != (stamp{}) && depthOf(name) > 0 && (replaced || p.listed.lacks(name)) {
			gone = append(gone, name)
		}
	}
	for name, s := range p.listed.entries {
		mount, below := p.mounts.locate(name)
		known := p.records[name]
		if s != known.copy && known.host.kind != unknown && (below != "" || mount.isFile && s.kind == regular) {
			changed = append(changed, name)
		}
	}
	slices.Sort(changed)
	slices.Sort(gone)
	return changed, gone
}

// applyListing removes from the host what the sandbox has removed, creates the new directories, and fills wanted.
func (p *pull) applyListing() {
	changed, gone := p.changes()
	full := p.checkRoom(changed, gone)
	for _, name := range slices.Backward(gone) {
		if full != nil { // The host may have the only copy of a file that the sandbox has moved.
			p.listed.skipped[name] = "its removal waits until the new files fit: " + full.Error()
		} else {
			p.remove(name)
		}
	}
	planned := map[*mount]int64{}
	for _, name := range changed {
		if err := p.plan(name, planned); err != nil {
			p.listed.skipped[name] = err.Error()
		}
	}
}

func (p *pull) remove(name string) {
	err := p.mounts.at(name, func(l location) error { return l.remove(p.records[name].host) })
	switch {
	case errors.Is(err, errConflict), errors.Is(err, unix.ENOTEMPTY):
		p.conflicts[name] = "the sandbox removed it, and the host's version is kept"
	case err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR):
		p.unremoved[name] = "its removal failed: " + err.Error()
	}
	delete(p.records, name) // If the host still has the entry, the next push sends it again.
}

// plan creates a changed directory, or adds a file or link to wanted. planned has the bytes that each mount will get.
func (p *pull) plan(name string, planned map[*mount]int64) error {
	s := p.listed.entries[name]
	mount, _ := p.mounts.locate(name)
	if why := p.listed.skipped[name]; why != "" {
		return errors.New(why)
	}
	// Records remain after a truncated listing, so they need their own limit.
	if _, known := p.records[name]; !known && len(p.records)+len(p.wanted) >= MaxLines {
		return errors.New("the mounts hold too many entries")
	}
	if err := p.reserve.Check(mount.source.Name(), planned[mount]+s.diskSize()); err != nil {
		return err
	}
	planned[mount] += s.diskSize()
	if s.kind == directory {
		_, err := p.makeDir(name)
		return err
	}
	if _, err := p.hostName(name); err != nil {
		return err
	}
	p.wanted[name] = true
	return nil
}

// hostName returns where an entry belongs on the host. It creates the directories above, if they are missing.
func (p *pull) hostName(name string) (string, error) {
	if depthOf(name) <= 1 {
		return name, nil
	}
	parent, err := p.makeDir(path.Dir(name))
	return path.Join(parent, path.Base(name)), err
}

// makeDir returns the host's name for a directory of the sandbox.
func (p *pull) makeDir(name string) (string, error) {
	if why := p.listed.skipped[name]; why != "" {
		return "", errors.New(why)
	}
	if p.dirs[name] != "" {
		return p.dirs[name], nil
	}
	target, err := p.hostName(name)
	if err != nil {
		return "", err
	}
	p.dirs[name], err = p.put(name, target, location.mkdir)
	return p.dirs[name], err
}

// put calls write, which creates an entry of the sandbox at target or beside it.
// It records the result, and returns the host's name.
func (p *pull) put(name, target string, write func(location) (location, error)) (stored string, err error) {
	known, s := p.records[name].host, p.listed.entries[name]
	err = p.mounts.at(target, func(l location) error {
		before, err := l.stamp()
		if err != nil {
			return err
		}
		written, err := write(l)
		if err != nil {
			return err
		}
		stored = target
		if written != l {
			stored = path.Join(path.Dir(target), written.base)
		}
		if stored != name {
			p.conflicts[name] = p.keptAs(stored)
			p.records[name] = record{known, s} // The next push sends the host's version.
			return nil
		}
		if before == (stamp{}) && known != before {
			p.conflicts[name] = "the host removed it, and the sandbox's version is kept"
		}
		now, err := l.stamp()
		p.records[name] = record{now, s}
		return err
	})
	return stored, err
}

// unpack extracts only the wanted entries whose type and size agree with the listing, and deletes
// them from wanted. An entry that has changed since the listing waits for the next pull.
func (p *pull) unpack(r io.Reader) error {
	archive := tar.NewReader(io.LimitReader(r, maxArchive))
	spare := maxTotalSize - p.listed.size // for files that have grown
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read the sandbox's archive: %w", err)
		}
		name, s := header.Name, p.listed.entries[header.Name]
		isFile := s.kind == regular && header.Typeflag == tar.TypeReg
		isLink := s.kind == link && header.Typeflag == tar.TypeSymlink
		if !p.wanted[name] || !isFile && !isLink || header.Size > min(MaxFileSize, s.size+spare) {
			continue
		}
		spare -= max(header.Size-s.size, 0)
		delete(p.wanted, name)
		// If the archive itself has failed, Next returns that error again.
		if err := p.store(name, header.Linkname, archive); err != nil {
			p.listed.skipped[name] = err.Error()
		}
	}
}

func (p *pull) store(name, linkTarget string, content io.Reader) error {
	known, s := p.records[name].host, p.listed.entries[name]
	mount, _ := p.mounts.locate(name)
	if mount.isFile {
		return p.storeMount(name, content)
	}
	target, err := p.hostName(name)
	if err != nil {
		return err
	}
	content = reserveReader{content, p.reserve, mount.source.Name()}
	_, err = p.put(name, target, func(l location) (location, error) {
		if s.kind == link {
			return l.writeLink(known, s, linkTarget)
		}
		return l.writeFile(known, s, content)
	})
	return err
}

// storeMount stores a mount of one file. That file is overwritten in place, so all of its content must arrive first.
func (p *pull) storeMount(name string, content io.Reader) error {
	spool, err := os.CreateTemp(p.scratch, "spool")
	if err != nil {
		return err
	}
	defer spool.Close()
	if err := os.Remove(spool.Name()); err != nil {
		return err
	}
	size, err := io.Copy(spool, reserveReader{content, p.reserve, p.scratch})
	if err != nil {
		return err
	}

	known, s := p.records[name].host, p.listed.entries[name]
	write := func(l location) (location, error) { return l.writeFile(known, s, io.NewSectionReader(spool, 0, size)) }
	_, err = p.put(name, name, write)
	if errors.Is(err, errConflict) && !p.mounts[0].readOnly { // Nothing lies beside the file, so the workspace serves.
		_, err = p.put(name, "0/"+conflictName(path.Base(p.mounts.sandboxPath(name)), s), write)
	}
	return err
}
