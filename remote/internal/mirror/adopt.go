package mirror

import (
	"context"
	"fmt"
	"hash/fnv"
	"path"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"langbox/internal/statedir"
)

// versionsName is the file, in the shape's directory, with the [versionOf] each side of each record.
const versionsName = "synced.json"

func versionOf(name string, s stamp) uint64 {
	hash := fnv.New64a()
	_, _ = fmt.Fprint(hash, name, " ", s)
	return hash.Sum64()
}

// Save lets the next daemon tell which side has changed since the last sync.
func (m *Mirror) Save() error {
	return m.withLock(context.Background(), func(context.Context) error {
		var versions []uint64
		for name, known := range m.records {
			if known.host.kind == known.copy.kind {
				versions = append(versions, versionOf(name, known.host), versionOf(name, known.copy))
			}
		}
		return statedir.WriteJSON(filepath.Join(m.scratch, versionsName), versions, false)
	})
}

// Adopt makes a new mirror continue with copies that an earlier daemon has synced. Where the sides differ and
// neither is known to be unchanged, both versions are kept. The newer version keeps the name.
func (m *Mirror) Adopt(ctx context.Context) error {
	var versions []uint64
	_ = statedir.ReadJSON(filepath.Join(m.scratch, versionsName), &versions) // A killed daemon has saved none.
	synced := map[uint64]bool{}
	for _, version := range versions {
		synced[version] = true
	}
	roots := make([]string, len(m.mounts))
	for i := range roots {
		roots[i] = strconv.Itoa(i)
	}
	return m.withLock(ctx, func(ctx context.Context) error {
		copies, _, err := m.list(ctx, "", roots)
		if err != nil {
			return err
		}
		host := m.mounts.scan()
		for name, copied := range copies.entries {
			mount, _ := m.mounts.locate(name)
			switch own := host.entries[name]; {
			case own.kind == copied.kind && own.size == copied.size && own.modified == copied.modified:
				m.records[name] = record{own, copied}
			case mount.readOnly:
				m.records[name] = record{host: stamp{kind: unknown}} // the next push replaces or removes it
			case own.kind == copied.kind && synced[versionOf(name, own)]:
				m.records[name] = record{host: own} // the next pull fetches it
			case copied.kind != directory && synced[versionOf(name, copied)]:
				m.records[name] = record{copy: copied} // the next push replaces or removes it
			case own.kind == copied.kind && own.modified < copied.modified && !mount.isFile:
				m.yieldName(name, own)
			}
		}
		return nil
	})
}

// yieldName moves the host's version aside. If that fails, the next pull keeps the sandbox's version aside instead.
func (m *Mirror) yieldName(name string, own stamp) {
	kept := conflictName(path.Base(name), own)
	if m.mounts.at(name, func(p location) error { return unix.Renameat(p.dir, p.base, p.dir, kept) }) == nil {
		why := fmt.Sprintf("the sandbox's version keeps the name, and the host's is %.300q", kept)
		m.report("may have changed on both sides", nil, map[string]string{name: why})
	}
}
