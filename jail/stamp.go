//go:build linux

package jail

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/gateway"
)

// hostStamp changes when a new jail would mount or hide other files. A mount holds a file and not its name, and
// package managers replace files in /etc. A private directory that is new must not stay visible.
func (b *Backend) hostStamp(shape *box.Shape) string {
	stamp := fmt.Appendln(nil, gateway.HostRootsStamp())
	listed := []string{"/etc", "/usr/share", "/usr/local/share", "/usr/lib"}
	for _, dir := range slices.Concat(usrRoots, linkDirs, listed) {
		var stat unix.Stat_t
		_ = unix.Stat(dir, &stat) // a missing directory has zeros
		stamp = fmt.Appendln(stamp, stat.Mtim.Nano())
	}
	for _, path := range slices.Concat(trustStores, programData, b.extra, shape.Hidden) {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a missing file has zeros
		stamp = fmt.Appendln(stamp, stat.Dev, stat.Ino)
	}
	return string(stamp)
}
