// Package disk keeps langbox from taking the last of a file system, which LangBot's database needs too.
package disk

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"langbox/box"
)

// A Reserve is how many megabytes stay free on each file system. Zero means a twentieth of its size, up to 1 GB.
type Reserve int

// Space is the state of one file system, in bytes.
type Space struct {
	Free, Reserved int64
	inodes         int64 // the free inodes, as the same share of the size
}

// Spare returns how much may still be written. It is negative once the reserve is in use.
func (s Space) Spare() int64 { return s.Free - s.Reserved }

// IsCritical reports whether half of the reserve is gone.
func (s Space) IsCritical() bool { return s.Reserved > 0 && s.Free < s.Reserved/2 }

// Pause returns how soon to measure again, so that a fast writer cannot get far into the reserve.
func (s Space) Pause() time.Duration {
	const perMB = time.Millisecond
	return min(max(time.Duration(s.Spare()>>20)*perMB, 100*time.Millisecond), 5*time.Second)
}

// Refusal returns the [box.ErrCapacity] for a write that the reserve stops.
func (s Space) Refusal(path string) error {
	return box.ErrCapacity.Errorf("the disk of %s is nearly full: %d MB are free, "+
		"and %d MB must stay free (the operator's ceiling.free_disk_mb)", path, s.Free>>20, s.Reserved>>20)
}

// Measure reads the file system that holds path, or that would hold path once it is created.
func (r Reserve) Measure(path string) (Space, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); errors.Is(err, fs.ErrNotExist) && filepath.Dir(path) != path {
		return r.Measure(filepath.Dir(path))
	} else if err != nil {
		return Space{}, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	if stat.Blocks == 0 {
		return Space{}, &fs.PathError{Op: "statfs", Path: path, Err: errors.ErrUnsupported}
	}
	bytes := func(blocks uint64) int64 { return int64(blocks * uint64(stat.Bsize)) }
	space := Space{Free: bytes(stat.Bavail), Reserved: int64(r) << 20}
	space.inodes = space.Free
	if stat.Files > 0 {
		space.inodes = int64(float64(bytes(stat.Blocks)) * float64(stat.Ffree) / float64(stat.Files))
	}
	if r == 0 {
		space.Reserved = min(bytes(stat.Blocks)/20, 1<<30)
	}
	return space, nil
}

// MeasureWithInodes is [Reserve.Measure] for a writer that may use up the inodes before the bytes.
func (r Reserve) MeasureWithInodes(path string) (Space, error) {
	space, err := r.Measure(path)
	space.Free = min(space.Free, space.inodes)
	return space, err
}

// Top returns the highest directory above a clean path that is on the same file system.
// Lower directories may report the figures of a project quota.
func Top(path string) string {
	var own, above unix.Stat_t
	parent := filepath.Dir(path)
	if parent == path || unix.Stat(path, &own) == nil && (unix.Stat(parent, &above) != nil || above.Dev != own.Dev) {
		return path
	}
	return Top(parent)
}

// Check returns a [box.ErrCapacity] if writing size bytes at path would use the reserve.
// A file system that cannot be measured passes, because the write reports any real fault.
func (r Reserve) Check(path string, size int64) error {
	if space, err := r.Measure(path); err == nil && size > space.Spare() {
		return space.Refusal(path)
	}
	return nil
}

// Guard runs write, whose size is not known in advance.
// If the reserve comes into use, Guard cancels write and returns the refusal.
func (r Reserve) Guard(ctx context.Context, path string, write func(context.Context) error) error {
	if err := r.Check(path, 0); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for ctx.Err() == nil {
			space, _ := r.Measure(path) // a failure leaves nothing reserved
			if space.Spare() < 0 {
				cancel(space.Refusal(path))
			}
			select {
			case <-ctx.Done():
			case <-time.After(space.Pause()):
			}
		}
	}()
	err := write(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, box.ErrCapacity) {
		return cause
	}
	return err
}
