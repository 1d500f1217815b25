//go:build linux

package cgroups

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"langbox/box"
	"langbox/internal/disk"
)

// No cgroup limits disk space, and a workspace seldom has a quota. So the watcher measures each disk that a sandbox
// can write to. Near the reserve, it lets the free space fall by one step at a time, and then stops whoever took that
// step. A small write harms nobody. Below half of the reserve, new commands cannot write at all.
const (
	stepsInReserve = 16
	// freeWait is how long an evicted sandbox may take to free its space, before a writer is stopped after all.
	freeWait = 2 * time.Second
)

// A watchedDisk is a file system that sandboxes write to.
type watchedDisk struct {
	top       string
	users     map[*Tree]box.Disk // guarded by watcher.mu
	unflushed atomic.Int64       // see [unflushed]
	mark      *mark              // used only by watchDisks; nil while the reserve is far away
}

// A mark is the state of a disk at the start of a step.
type mark struct {
	free    int64
	efforts map[string]effort // by the path of the holder
	evicted time.Time
}

// An effort is what a holder has done to disks so far.
type effort struct {
	written int64
	// inKernel is the most that its time in the kernel could have taken. Some file systems charge new directories and
	// empty files to no process.
	inKernel int64
}

// AddDisk says that the sandbox can write to a disk. A later call can name more images there.
func (t *Tree) AddDisk(d box.Disk) {
	w := t.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.disks[d.Top] == nil {
		w.disks[d.Top] = &watchedDisk{top: d.Top, users: map[*Tree]box.Disk{}}
		notify(w.newDisk)
	}
	if _, known := w.disks[d.Top].users[t]; !known || d.Images != nil {
		w.disks[d.Top].users[t] = d
	}
}

// DiskIsFull reports whether a disk of the sandbox has so little room that a new command must not write.
func (t *Tree) DiskIsFull() bool {
	w := t.watcher
	w.mu.Lock()
	disks := slices.DeleteFunc(slices.Collect(maps.Values(w.disks)), func(d *watchedDisk) bool {
		_, uses := d.users[t]
		return !uses
	})
	w.mu.Unlock()
	return slices.ContainsFunc(disks, func(d *watchedDisk) bool { return w.space(d).IsCritical() })
}

func (w *watcher) space(d *watchedDisk) disk.Space {
	space, _ := w.reserve.MeasureWithInodes(d.top) // a disk that cannot be measured has no reserve
	space.Free -= d.unflushed.Load()
	return space
}

func (w *watcher) watchDisks(ctx context.Context) {
	for {
		w.mu.Lock()
		maps.DeleteFunc(w.disks, func(_ string, d *watchedDisk) bool { return len(d.users) == 0 })
		disks := slices.Collect(maps.Values(w.disks))
		w.mu.Unlock()

		var due <-chan time.Time
		if len(disks) > 0 {
			pause := maxPause
			for _, d := range disks {
				pause = min(pause, w.guard(d))
			}
			due = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return
		case <-w.newDisk:
		case <-due:
		}
	}
}

// guard measures a disk, stops those who take its reserve, and returns when to measure again.
func (w *watcher) guard(d *watchedDisk) time.Duration {
	space, err := w.reserve.MeasureWithInodes(d.top)
	if err != nil {
		return maxPause
	}
	step := max(space.Reserved/stepsInReserve, minVictim)
	// What the disk does not count yet is in the sandboxes' memory.
	if room := space.Spare() - step - w.parent.read(memoryInUse); room > 0 {
		d.mark = nil
		d.unflushed.Store(0)
		return timeToFill(room)
	}

	w.mu.Lock()
	users := maps.Clone(d.users)
	w.mu.Unlock()
	d.unflushed.Store(unflushed(users))
	space.Free -= d.unflushed.Load()

	switch {
	case space.Spare() > step:
		d.mark = nil
	case d.mark == nil || space.Free > d.mark.free+minVictim:
		d.mark, _ = takeMark(space, users)
	case d.mark.free-space.Free < step:
	case time.Since(d.mark.evicted) > freeWait || space.IsCritical():
		d.mark = w.charge(d.mark, space, users)
	}
	return timeToFill(space.Spare() - step)
}

// unflushed returns what sandboxes have written to images that the disk does not count yet.
// If the disk had no room for those bytes, they would be lost after their write had succeeded.
func unflushed(users map[*Tree]box.Disk) (total int64) {
	images := map[string]func() int64{} // sessions can share an image
	for _, d := range users {
		maps.Copy(images, d.Images)
	}
	for _, measure := range images {
		total += measure()
	}
	return total
}

func takeMark(space disk.Space, users map[*Tree]box.Disk) (*mark, []holder) {
	m := &mark{free: space.Free, efforts: map[string]effort{}}
	var holders []holder
	for t := range users {
		if len(t.top) > 0 {
			holders = append(holders, holdersIn(t.top, t)...)
		}
	}
	for _, h := range holders {
		e := effort{h.written(), h.duration(h.read(kernelTime)).Milliseconds() * (fastestGrowth / 1000)}
		if h.name() == workName {
			e.written += h.tree.top.child("agent").written() // the count of a process goes to its reaper
		}
		m.efforts[h.group[0].Path] = e
	}
	return m, holders
}

// charge makes the sandboxes pay for the space that the disk has lost since a mark, and returns the next mark.
// If another program has taken the space, nobody pays.
func (w *watcher) charge(since *mark, space disk.Space, users map[*Tree]box.Disk) *mark {
	now, holders := takeMark(space, users)
	need := (since.free - now.free) / 2
	blame := func(amount func(effort) int64) []holder {
		var total int64
		for i, h := range holders {
			holders[i].amount = max(0, amount(now.efforts[h.group[0].Path])-amount(since.efforts[h.group[0].Path]))
			total += holders[i].amount
		}
		if total < need {
			return nil
		}
		return chooseVictims(holders, need)
	}
	writers := blame(func(e effort) int64 { return e.written })
	if writers == nil && space.IsCritical() {
		writers = blame(func(e effort) int64 { return e.inKernel })
	}
	if writers == nil {
		return now
	}

	// An earlier writer may still hold the space as scratch files. It pays in place of a smaller one.
	hoarder, most := writers[0].tree, max(now.efforts[writers[0].group[0].Path].written, 4*need)
	for t, d := range users {
		if d.Scratch != nil && t.Evicted() == "" && d.Scratch() > most {
			hoarder, most = t, d.Scratch()
		}
	}
	if hoarder != writers[0].tree {
		w.log.Warn("ending the largest user of scratch space", "sandbox", hoarder.id(), "mb", most>>20)
		hoarder.evict(box.MachineDisk)
		now.evicted = time.Now()
	}
	if now.evicted.IsZero() || space.IsCritical() {
		w.kill(writers, box.MachineDisk)
		return nil // The next command must not pay for what these processes wrote until they died.
	}
	return now
}

// written returns the bytes that the processes in and below g, and their reaped children, have written to disks.
func (g group) written() (total int64) {
	for _, part := range g.withChildren() {
		for _, pid := range part.PIDs() {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid)) // the process may have exited
			total += numberAfter(string(text), "write_bytes:")
		}
	}
	return total
}

// written returns the bytes that the sandbox has written to disks.
func (t *Tree) written() (total int64) {
	if len(t.top) == 0 {
		return 0
	}
	for _, g := range t.top.children() {
		total += g.written()
	}
	return total
}
