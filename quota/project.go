//go:build linux

package quota

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
)

// limitProject gives dir its own project with the request's limit, where 0 means unlimited. The limit is set last, so
// a limited directory has every file counted, even after a crash. ext4 counts the writes of root, but refuses none.
func limitProject(dir *os.File, r request) error {
	own, err := ownProject(dir)
	nowMB := int(own.maxKiB >> 10)
	if err != nil || nowMB == r.limitMB {
		return err
	}

	if nowMB == 0 {
		if own.id == 0 {
			if own, err = unusedProject(dir); err != nil {
				return err
			}
		}
		if err := setProject(dir, own.id, r.inUse); err != nil {
			return err
		}
	} else if raises := r.limitMB == 0 || r.limitMB > nowMB; raises && !r.mayRaise {
		return nil
	}
	return setLimit(dir, own.id, r.limitMB)
}

// ownProject returns the project that we made for dir itself, if there is one.
// It fails if the parent has a limit, which dir would escape, because a file can be in only one project.
func ownProject(dir *os.File) (project, error) {
	var outer project
	if parent, err := openIn(dir, "..", unix.O_DIRECTORY); err == nil { // the top of a mount inherits nothing
		defer parent.Close()
		if outer, err = projectOf(parent); err != nil {
			return project{}, err
		}
	}

	switch own, err := projectOf(dir); {
	case outer.maxKiB > 0:
		return project{}, errNested
	case own.id != 0 && own.id/firstProject != 1:
		return own, fmt.Errorf("the directory is in project %d, which langbox did not create and will not change", own.id)
	case own.id == outer.id:
		return project{}, err
	default:
		return own, err
	}
}

func unusedProject(file *os.File) (project, error) {
	for {
		p, err := readProject(file, firstProject+rand.Uint32N(firstProject))
		if err != nil || p.usage == (usage{valid: p.valid}) {
			return p, err
		}
	}
}

// setProject puts a tree in a project. It changes each directory before its entries, so that files created meanwhile
// inherit the project. The project replaces the quotas of subdirectories, unless inUse says that a session may rely on
// one. A symbolic link that is older than the quota gets no project, and so cannot be renamed.
func setProject(top *os.File, id uint32, inUse error) error {
	joinDir := func(a *attributes) { a.project, a.flags = id, a.flags|projectInherit }
	if err := changeAttributes(top, joinDir); err != nil {
		return err
	}
	return walk(top, nil, func(e *hostfs.Entry) error {
		if !e.Is(unix.S_IFDIR) && !e.Is(unix.S_IFREG) {
			return nil
		}
		file, err := e.Open()
		if err != nil {
			return unless(fs.ErrNotExist, err)
		}
		defer file.Close()

		if e.Is(unix.S_IFREG) {
			var dir unix.Stat_t
			if err := unix.Fstat(int(e.Dir.Fd()), &dir); err != nil || e.Stat.Nlink > 1 && e.Stat.Uid != dir.Uid {
				return err // a hard link to another user's file stays out
			}
			return changeAttributes(file, func(a *attributes) { a.project = id })
		}
		if other, err := projectOf(file); err != nil {
			return err
		} else if other.maxKiB > 0 && inUse != nil {
			return fmt.Errorf("the subdirectory %q has a quota of its own: %w", e.Name, inUse)
		}
		return changeAttributes(file, joinDir)
	})
}
