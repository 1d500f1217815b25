package mirror

import (
	"io"

	"langbox/internal/disk"
)

// diskSize allows a block for the entry itself.
func (s stamp) diskSize() int64 { return s.size + 4<<10 }

// checkRoom fails if the changed entries would use the disk's reserve, even after the removals.
func (p *pull) checkRoom(changed, gone []string) error {
	growth := map[*mount]int64{}
	for _, name := range changed {
		mount, _ := p.mounts.locate(name)
		growth[mount] += p.listed.entries[name].diskSize()
	}
	for _, name := range gone {
		mount, _ := p.mounts.locate(name)
		if _, grows := growth[mount]; grows {
			growth[mount] -= p.records[name].host.size
		}
	}
	for mount, size := range growth {
		if err := p.reserve.Check(mount.source.Name(), size); err != nil {
			return err
		}
	}
	return nil
}

// A reserveReader fails before its bytes would use the reserve of the disk that has path.
// A check in advance is not enough, because a file can grow, and other sessions write to the same disk.
type reserveReader struct {
	content io.Reader
	reserve disk.Reserve
	path    string
}

func (r reserveReader) Read(data []byte) (int, error) {
	n, err := r.content.Read(data)
	if full := r.reserve.Check(r.path, int64(n)); n > 0 && full != nil {
		return 0, full
	}
	return n, err
}
