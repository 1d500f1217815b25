package provision

import (
	"os"
	"syscall"

	"langbox/box"
	"langbox/internal/disk"
)

// addDisk records the disk of a file that the sandbox has mounted writable.
func (s *Sandbox) addDisk(source *os.File) {
	var device uint64
	if info, err := source.Stat(); err == nil {
		device = uint64(info.Sys().(*syscall.Stat_t).Dev) //nolint:unconvert // it is 32 bits on macOS
	}
	if _, known := s.disks[device]; !known {
		s.disks[device] = disk.Top(source.Name())
	}
}

// allDisks returns the disks of the writable mounts, and that of the sandbox's own directory if it writes there.
func (s *Sandbox) allDisks() (disks []box.Disk) {
	quotas, bounds, private := s.storage.Quotas, s.Layout.Bounds, !s.request.Spec.HasHostWorkspace()
	own := box.Disk{Top: disk.Top(s.Dir), Images: map[string]func() int64{}}
	addImage := func(dir string) { own.Images[dir] = func() int64 { return quotas.Unflushed(dir) } }
	if dir := s.Layout.ScratchDir; dir != "" {
		own.Scratch = func() int64 { return quotas.DirBytes(dir) }
	}
	if bounds.Scratch == box.ByImage {
		addImage(s.Layout.ScratchDir)
	}
	if private && bounds.Workspace == box.ByImage {
		addImage(s.Layout.Workspace)
	}

	for _, top := range s.disks {
		if quotas != nil && quotas.IsImage(top) {
			addImage(top)
		} else {
			disks = append(disks, box.Disk{Top: top})
		}
	}
	if private || bounds.Scratch != box.ByMemory || len(own.Images) > 0 {
		disks = append(disks, own)
	}
	return disks
}
