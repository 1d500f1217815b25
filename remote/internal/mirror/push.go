package mirror

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"time"
)

func (m *Mirror) push(ctx context.Context) error {
	host := m.mounts.scan()
	changed, gone := m.hostChanges(host)
	if _, filled := m.records["0"]; filled && len(changed)+len(gone) > 0 {
		// A background process may have changed the same files since the last pull.
		if err := m.pull(ctx); err != nil {
			return err
		}
		host = m.mounts.scan()
		changed, gone = m.hostChanges(host)
		changed, gone = m.holdBack(changed, host), m.holdBack(gone, host)
	}
	if len(changed)+len(gone) > 0 {
		if err := m.send(ctx, host, changed, gone); err != nil {
			return err
		}
	}
	m.pushSkipped = m.report("was not copied to the sandbox", m.pushSkipped, host.skipped)
	return nil
}

// hostChanges returns what to send, parents first, and what to remove first.
func (m *Mirror) hostChanges(host *listing) (changed, gone []string) {
	for name, s := range host.entries {
		known := m.records[name]
		if known.host == s {
			continue
		}
		changed = append(changed, name)
		// A new directory merges with one that the sandbox has made meanwhile.
		if depthOf(name) > 0 && (s.kind != directory || known != record{}) {
			gone = append(gone, name)
		}
	}
	for name := range m.records {
		if depthOf(name) > 0 && host.lacks(name) {
			gone = append(gone, name)
		}
	}
	slices.Sort(changed)
	return changed, gone
}

func (m *Mirror) send(ctx context.Context, host *listing, changed, gone []string) error {
	m.syncedDigest = ""
	roots := m.mounts.writable()
	var copies *listing
	isDir := func(name string) bool { return host.entries[name].kind == directory }
	batch := Batch{
		Gone:   gone,
		Pack:   func(w io.Writer) error { return m.pack(w, host, changed) },
		Files:  slices.DeleteFunc(slices.Clone(changed), isDir),
		Suffix: conflictName("", stamp{changed: time.Now().UnixNano()}),
	}
	err := m.copies.Apply(ctx, batch, roots, func(r io.Reader) (err error) {
		copies, err = parseListing(r, roots)
		return err
	})
	if errors.Is(err, ErrNotApplied) {
		return err
	}
	if err != nil {
		// Some files may have been unpacked. They must not count as synced, or as changes by the sandbox.
		for _, name := range batch.Files {
			m.records[name] = record{host: stamp{kind: unknown}}
		}
		return err
	}
	for _, name := range gone {
		delete(m.records, name)
	}
	for _, name := range changed {
		sent, seen := host.entries[name], copies.entries[name]
		if seen.size != sent.size || seen.modified != sent.modified {
			seen = stamp{kind: seen.kind} // A process in the sandbox has changed the file already.
		}
		m.records[name] = record{sent, seen}

		kept := name + batch.Suffix
		if depthOf(name) == 0 {
			kept = "0/" + kept
		}
		if _, exists := copies.entries[kept]; exists {
			m.report(bothChanged, nil, map[string]string{name: m.keptAs(kept)})
		}
	}
	return nil
}

// pack writes the archive. An entry that cannot be read is skipped.
func (m *Mirror) pack(w io.Writer, host *listing, names []string) error {
	buffered := bufio.NewWriterSize(w, 64<<10)
	archive := tar.NewWriter(buffered)
	for _, name := range names {
		s := host.entries[name]
		header := &tar.Header{
			Name: name, Mode: int64(s.mode), ModTime: time.Unix(0, s.modified), Format: tar.FormatPAX,
			Uname: "user", Gname: "user", Uid: 1000, Gid: 1000, // E2B's; a pod ignores the owner
		}
		var content *os.File
		var err error
		switch s.kind {
		case directory:
			header.Typeflag, header.Mode, header.ModTime = tar.TypeDir, 0o755, time.Now()
		case link:
			header.Typeflag = tar.TypeSymlink
			err = m.mounts.at(name, func(p location) (err error) {
				header.Linkname, err = p.readLink()
				return err
			})
		default:
			header.Typeflag, header.Size = tar.TypeReg, s.size
			err = m.mounts.at(name, func(p location) (err error) {
				content, err = p.openRegular()
				return err
			})
		}
		if err != nil {
			host.skipped[name] = err.Error()
			continue
		}
		if err = archive.WriteHeader(header); err == nil && content != nil {
			// A file that has shrunk since the scan fails the upload, and the retry scans again.
			_, err = io.CopyN(archive, content, s.size)
		}
		_ = content.Close() // Close is safe on a nil file.
		if errors.Is(err, io.EOF) {
			return errors.New("a file shrank while it was read")
		}
		if err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}
