package mirror

import (
	"context"
	"strconv"
)

// Adopt makes a new mirror continue with copies that an earlier daemon has synced. That daemon's records are gone, but
// every sync keeps a file's time. So where the sides differ, the newer file wins, and a file that only one side has is kept.
func (m *Mirror) Adopt(ctx context.Context) error {
	return m.withLock(ctx, func() error {
		roots := make([]string, len(m.mounts))
		for i := range roots {
			roots[i] = strconv.Itoa(i)
		}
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
			case own.kind == copied.kind && own.modified < copied.modified:
				m.records[name] = record{host: own} // the next pull fetches it
			}
		}
		return nil
	})
}
