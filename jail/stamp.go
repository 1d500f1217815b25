//go:build linux

package jail

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/gateway"
)

// hostStamp changes when a new jail would mount or hide other files. A mount holds a file and not its name, and
// package managers replace files in /etc. A private directory that is new must not stay visible.
func (b *Backend) hostStamp(shape *box.Shape) string {
	listed := modifiedAt(slices.Concat(usrRoots, linkDirs, []string{"/etc"}))
	stamp := fmt.Appendln(nil, shape.Hidden, gateway.HostRootsStamp(), listed, b.strays.find())
	for _, path := range slices.Concat(trustStores, programData, b.extra, shape.Hidden) {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a missing file has zeros
		stamp = fmt.Appendln(stamp, stat.Dev, stat.Ino)
	}
	return string(stamp)
}

// scanTTL lets a burst of new jails share one scan. It is short, because the stamp misses changes deep in a prefix.
const scanTTL = time.Second

// A scan is what [scanHost] has found.
type scan struct {
	*userland
	stamp string
	at    time.Time
}

// scan returns a userland that the caller may extend, and the stamp that the host had before.
func (b *Backend) scan(shape *box.Shape) (*userland, string, error) {
	stamp, last := b.hostStamp(shape), b.lastScan.Load()
	if last == nil || last.stamp != stamp || time.Since(last.at) > scanTTL {
		found, err := scanHost(b.extra, b.strays.find(), append([]string{b.machine.State.Root}, shape.Hidden...))
		if err != nil {
			return nil, "", err
		}
		last = &scan{found, stamp, time.Now()}
		b.lastScan.Store(last)
	}
	own := *last.userland
	own.Shared = slices.Clone(own.Shared)
	return &own, stamp, nil
}
