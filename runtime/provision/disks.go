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
	if _, known := s.disks[device]; known {
		return
	}
	d := box.Disk{Top: disk.Top(source.Name())}
	if s.storage.Quotas != nil && s.storage.Quotas.IsImage(d.Top) {
		d = box.Disk{Top: disk.Top(s.Dir), InImage: true}
	}
	s.disks[device] = d
}

// allDisks returns the disks of the writable mounts, and that of the sandbox's own directory if it writes there.
func (s *Sandbox) allDisks() (disks []box.Disk) {
	private := !s.request.Spec.HasHostWorkspace()
	if bounds := s.Layout.Bounds; private || bounds.Scratch != box.ByMemory {
		own := box.Disk{Top: disk.Top(s.Dir), InImage: private && bounds.Workspace == box.ByImage}
		if dir := s.Layout.ScratchDir; dir != "" {
			own.Scratch = func() int64 { return s.storage.Quotas.DirBytes(dir) }
		}
		disks = append(disks, own)
	}
	for _, d := range s.disks {
		disks = append(disks, d)
	}
	return disks
}
