package owner

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/fds"
	"langbox/internal/hostfs"
)

// A Dir is an owner's directory while a sandbox uses it. A shared lock keeps [Owner.Remove] away.
type Dir struct {
	*os.File
	Owner
	Host *hostfs.Host
}

// A record names the owner of a directory. The time of its last change is the owner's last use.
type record struct {
	ID   string `json:"id"`
	Name string `json:"name,omitempty"`
}

// Open makes the owner's directory if it is missing.
func (o *Owner) Open(host *hostfs.Host) (*Dir, error) {
	// The parent stands for all its owners in the record of writable mounts.
	parent, err := host.OpenWritable(filepath.Dir(o.Path), true)
	if err != nil {
		return nil, err
	}
	defer parent.Close()

	for {
		pinned, err := host.OpenIn(parent, filepath.Base(o.Path), true)
		if err != nil {
			return nil, err
		}
		d := &Dir{Owner: *o, Host: host}
		err = hostfs.As(host.User, func() (err error) {
			if d.File, err = lock(pinned, unix.LOCK_SH); err != nil {
				return err
			}
			d.writeRecord()
			return nil
		})
		_ = pinned.Close()
		if !errors.Is(err, fs.ErrNotExist) { // otherwise it has just been removed
			return d, err
		}
	}
}

// SavedName returns the name that a server had at its last start, or "".
func (o *Owner) SavedName(host *hostfs.Host) string {
	var saved record
	if dir, err := host.Open(o.Path, false); err == nil {
		defer dir.Close()
		(&Dir{File: dir, Host: host}).Load(recordName, &saved)
	}
	return saved.Name
}

// lock opens a directory once more, and locks it. It fails with [fs.ErrNotExist] if the directory has been removed.
func lock(pinned *os.File, how int) (*os.File, error) {
	fd, err := unix.Openat(int(pinned.Fd()), ".", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	dir := os.NewFile(uintptr(fd), pinned.Name())
	var stat unix.Stat_t
	if _, err = fds.Retry(func() (int, error) { return 0, unix.Flock(fd, how) }); err == nil {
		err = unix.Fstat(fd, &stat)
	}
	if err == nil && stat.Nlink == 0 {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// writeRecord may fail, because a chat must be able to start on a full disk, and delete its files.
func (d *Dir) writeRecord() {
	if d.Owner.Name == "" && d.touch() == nil {
		return
	}
	_ = d.write(recordName, record{d.ID, d.Owner.Name}, false)
}

func (d *Dir) touch() error {
	now := unix.NsecToTimespec(time.Now().UnixNano())
	return unix.UtimesNanoAt(int(d.Fd()), recordName, []unix.Timespec{now, now}, unix.AT_SYMLINK_NOFOLLOW)
}

func (d *Dir) write(name string, value any, durable bool) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	staged := hostfs.NewFile{Dir: d.File, Name: name + ".new", Mode: 0o600, Durable: durable}
	staged.Discard() // A crash may have left it.
	if err := staged.Write(bytes.NewReader(content)); err != nil {
		return err
	}
	return staged.Rename(d.File, name)
}

// Save replaces a JSON file that no sandbox can reach.
func (d *Dir) Save(name string, value any) error {
	return hostfs.As(d.Host.User, func() error { return d.write(name, value, true) })
}

// Load reads what Save wrote. A missing or damaged file leaves value as it is.
func (d *Dir) Load(name string, value any) {
	_ = hostfs.As(d.Host.User, func() error { return load(d.File, name, value) })
}

// Use runs use on a directory inside, which it makes if that is missing, with the rights of the sandbox's user.
func (d *Dir) Use(name string, use func(*os.Root) error) error {
	root, _, err := d.Host.OpenRoot(filepath.Join(d.Path, name), true)
	if err != nil {
		return err
	}
	defer root.Close()
	return hostfs.As(d.Host.User, func() error { return use(root) })
}

// Release ends the use.
func (d *Dir) Release() {
	_ = hostfs.As(d.Host.User, d.touch) // only the listing depends on it
	// A child that is between fork and exec has the descriptor too, and would keep the lock.
	_, _ = unix.Flock(int(d.Fd()), unix.LOCK_UN), d.Close()
}

// Tidy removes the directory of a message, and that of any other owner who has written nothing. Call it after Release.
func (d *Dir) Tidy(ctx context.Context) error {
	return hostfs.As(d.Host.User, func() error {
		var err error
		if d.Kind == Message {
			err = d.Remove(ctx)
		} else {
			err = withLock(d.Path, func(dir *os.File) error { return removeIfUnused(ctx, dir) })
		}
		if errors.Is(err, ErrInUse) || errors.Is(err, errWritten) || errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
}

// scaffold matches the directories that langbox and LangBot make for an owner.
var scaffold = regexp.MustCompile(`^(workspace(/(\.skills|inbox|outbox)(/[^/]+)?)?|server(/work)?|skills|` +
	`(home|skills/[^/]+)(/files|/work(/work)?)?|home/files/\.local(/lib)?)$`)

var errWritten = errors.New("the owner has written something")

// removeIfUnused deletes no file but the record, because LangBot may be adding an attachment just now.
func removeIfUnused(ctx context.Context, dir *os.File) error {
	check := hostfs.Walker{Visit: func(e *hostfs.Entry) error {
		switch name := e.Path(); {
		case name == recordName:
			return nil
		case !e.Is(unix.S_IFDIR) || !scaffold.MatchString(name):
			return errWritten
		case e.Perm() == 0:
			return fs.SkipDir // the work directory of an overlay
		}
		return nil
	}}
	if err := check.Walk(ctx, dir); err != nil {
		return err
	}

	rmdir := func(e *hostfs.Entry) error {
		_ = unix.Unlinkat(int(e.Dir.Fd()), e.Name, unix.AT_REMOVEDIR) // what stays keeps the top too
		return nil
	}
	skip := func(*hostfs.Entry, error) error { return nil }
	if err := (hostfs.Walker{Visit: rmdir, Leave: rmdir, Fail: skip}).Walk(ctx, dir); err != nil {
		return err
	}
	_ = unix.Unlinkat(int(dir.Fd()), recordName, 0) // there may be none
	_ = unix.Rmdir(dir.Name())                      // a file has arrived meanwhile
	return nil
}
