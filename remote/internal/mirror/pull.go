package mirror

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// maxArchive includes space for each entry's headers.
const maxArchive = maxTotalSize + maxEntries*(8<<10)

// Pull fetches what has changed in the sandbox.
func (m *Mirror) Pull(ctx context.Context) error {
	roots := m.mounts.writable()
	if len(roots) == 0 {
		return nil
	}
	return m.withLock(ctx, func() error {
		copies, digest, err := m.list(ctx, m.syncedDigest, roots)
		if err != nil || copies == nil {
			return err
		}
		m.syncedDigest = ""
		wanted := m.applyListing(copies)
		if len(wanted) > 0 {
			unpack := func(r io.Reader) error { return m.unpack(r, copies, wanted) }
			if err := m.Copies.Fetch(ctx, slices.Sorted(maps.Keys(wanted)), unpack); err != nil {
				return err
			}
		}
		if len(wanted) == 0 && box.IsSHA256(digest) {
			m.syncedDigest = digest
		}
		m.pullSkipped = m.report("from", m.pullSkipped, copies.skipped)
		return nil
	})
}

// list returns no listing if its digest is known.
func (m *Mirror) list(ctx context.Context, known string, roots []string) (copies *listing, _ string, _ error) {
	var digest [64]byte
	err := m.Copies.List(ctx, known, roots, func(r io.Reader) (err error) {
		if _, err = io.ReadFull(r, digest[:]); err == nil && string(digest[:]) != known {
			copies, err = parseListing(r, roots)
		}
		return err
	})
	return copies, string(digest[:]), err
}

// applyListing removes from the host what the sandbox has removed, and creates the new directories.
// It returns the files and links to fetch.
func (m *Mirror) applyListing(copies *listing) (wanted map[string]bool) {
	var gone, changed []string
	for name, known := range m.records {
		now, listed := copies.entries[name]
		if known.copy != (stamp{}) && depthOf(name) > 0 && (copies.lacks(name) || listed && now.kind != known.copy.kind) {
			gone = append(gone, name)
		}
	}
	slices.Sort(gone)
	refused := map[string]string{}
	for _, name := range slices.Backward(gone) {
		err := m.mounts.at(name, func(p location) error { return p.remove(m.records[name].host) })
		if err != nil && !errors.Is(err, unix.ENOENT) {
			refused[name] = "its removal failed: " + err.Error()
		}
		delete(m.records, name) // If the host still has the entry, the next push sends it again.
	}
	for name, s := range copies.entries {
		if mount, below := m.mounts.locate(name); s != m.records[name].copy && (below != "" || mount.isFile && s.kind == regular) {
			changed = append(changed, name)
		}
	}
	slices.Sort(changed)
	wanted = map[string]bool{}
	for _, name := range changed {
		s := copies.entries[name]
		// Records remain after a truncated listing, so they need their own limit.
		if _, known := m.records[name]; !known && len(m.records)+len(wanted) >= MaxLines {
			refused[name] = "the mounts hold too many entries"
			continue
		}
		err := m.mounts.at(name, func(p location) error {
			if s.kind == directory {
				return p.mkdir()
			}
			return p.checkUnchanged(m.records[name].host)
		})
		switch {
		case err != nil:
			refused[name] = err.Error()
		case s.kind == directory:
			m.records[name] = record{s, s}
		default:
			wanted[name] = true
		}
	}
	maps.Copy(copies.skipped, refused)
	return wanted
}

// unpack extracts only the wanted entries whose type and size agree with the listing, and deletes
// them from wanted. An entry that has changed since the listing waits for the next pull.
func (m *Mirror) unpack(r io.Reader, copies *listing, wanted map[string]bool) error {
	archive := tar.NewReader(io.LimitReader(r, maxArchive))
	spare := maxTotalSize - copies.size // for files that have grown
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("read the sandbox's archive: %w", err)
		}
		name, s := header.Name, copies.entries[header.Name]
		asListed := s.kind == regular && header.Typeflag == tar.TypeReg || s.kind == link && header.Typeflag == tar.TypeSymlink
		if !wanted[name] || !asListed || header.Size > min(MaxFileSize, s.size+spare) {
			continue
		}
		spare -= max(header.Size-s.size, 0)
		delete(wanted, name)
		// If the archive itself has failed, Next returns that error again.
		if err := m.store(name, s, header.Linkname, archive); err != nil {
			copies.skipped[name] = err.Error()
		}
	}
}

func (m *Mirror) store(name string, s stamp, linkTarget string, content io.Reader) error {
	if mount, _ := m.mounts.locate(name); mount.isFile {
		// The file is overwritten in location, so all of its content must arrive first.
		spool, err := os.CreateTemp(m.scratch, "spool")
		if err != nil {
			return err
		}
		defer spool.Close()
		size, err := io.Copy(spool, content)
		if err := cmp.Or(err, os.Remove(spool.Name())); err != nil {
			return err
		}
		content = io.NewSectionReader(spool, 0, size)
	}
	return m.mounts.at(name, func(p location) (err error) {
		known := m.records[name].host
		if s.kind == link {
			err = p.writeLink(known, s, linkTarget)
		} else {
			err = p.writeFile(known, s, content)
		}
		if err == nil {
			known, err = p.stamp()
			m.records[name] = record{known, s}
		}
		return err
	})
}
