package remote

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// changesScript prints the digest of the listing, and the listing too unless that digest is $1.
const changesScript = `
known=$1
shift
listing=` + runDir + `/listing
list "$@" >$listing
digest=$(sha256sum <$listing)
printf %.64s "$digest"
[ "${digest%% *}" = "$known" ] || cat $listing`

// fetchScript prints an archive of the names in the file $1. tar's status 1 is for a file that changed as it was read.
const fetchScript = `
trap 'rm -f "$1"' EXIT
tar -cf - -C ` + mountsDir + ` --no-recursion --hard-dereference --ignore-failed-read --null -T "$1" || [ $? = 1 ]`

// maxArchive includes space for each entry's headers.
const maxArchive = maxTotalSize + maxEntries*(8<<10)

// pull fetches what has changed in the sandbox, in three requests, or one if no file has.
func (m *mirror) pull(ctx context.Context) error {
	roots := m.mounts.writable()
	if len(roots) == 0 {
		return nil
	}
	return m.withLock(ctx, func() error {
		var copies *listing
		digest := make([]byte, 2*sha256.Size)
		err := m.envd.script(ctx, func(r io.Reader) (err error) {
			if _, err = io.ReadFull(r, digest); err == nil && string(digest) != m.syncedDigest {
				copies, err = parseListing(r, roots)
			}
			return err
		}, listScript+changesScript, append([]string{m.syncedDigest}, roots...)...)
		if err != nil || copies == nil {
			return err
		}
		m.syncedDigest = ""
		wanted := m.applyListing(copies)
		if len(wanted) > 0 {
			if err := m.fetch(ctx, copies, wanted); err != nil {
				return err
			}
		}
		if len(wanted) == 0 && isName(string(digest)) {
			m.syncedDigest = string(digest)
		}
		m.pullSkipped = m.report("from", m.pullSkipped, copies.skipped)
		return nil
	})
}

// applyListing removes from the host what the sandbox has removed, and creates the new directories.
// It returns the files and links to fetch.
func (m *mirror) applyListing(copies *listing) (wanted map[string]bool) {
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
		if _, known := m.records[name]; !known && len(m.records)+len(wanted) >= maxLines {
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

func (m *mirror) fetch(ctx context.Context, copies *listing, wanted map[string]bool) error {
	list := runDir + "/" + rand.Text() // runDir is in memory, so this works when the disk is full.
	if err := m.envd.upload(ctx, rootUser, text(list, nulSeparated(slices.Sorted(maps.Keys(wanted))))); err != nil {
		return err
	}
	return m.envd.script(ctx, func(r io.Reader) error { return m.unpack(r, copies, wanted) }, fetchScript, list)
}

// unpack extracts only the wanted entries whose type and size agree with the listing, and deletes
// them from wanted. An entry that has changed since the listing waits for the next pull.
func (m *mirror) unpack(r io.Reader, copies *listing, wanted map[string]bool) error {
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
		if !wanted[name] || !asListed || header.Size > min(maxFileSize, s.size+spare) {
			continue
		}
		spare -= max(header.Size-s.size, 0)
		delete(wanted, name)
		switch err := m.store(name, s, header.Linkname, archive); {
		case errors.Is(err, errBroken) || errors.Is(err, io.ErrUnexpectedEOF):
			return err
		case err != nil:
			copies.skipped[name] = err.Error()
		}
	}
}

func (m *mirror) store(name string, s stamp, linkTarget string, content io.Reader) error {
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
