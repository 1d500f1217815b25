package owner

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"langbox/internal/hostfs"
	"langbox/runtime/files"
)

// Call the functions of this file with the rights of the user who owns the directories.

const (
	maxRecord  = 64 << 20
	maxEntries = 10_000_000 // that are counted for one owner

	// messageTTL is how long the directory of a message stays if its session did not end in order.
	messageTTL = 24 * time.Hour
)

// ErrInUse reports that a sandbox has the directory.
var ErrInUse = errors.New("it is in use")

// A Listed is an owner that has a directory. Its names are untrusted text.
type Listed struct {
	Owner
	LastUsed time.Time `json:"last_used_at"`
	InUse    bool      `json:"in_use"`
	Bytes    int64     `json:"bytes"` // see [Listed.Measure]
}

// List returns the owners of all tenants in a default workspace.
func List(root string) (all []Listed) {
	for _, kind := range []Kind{Chat, Message, Server} {
		for _, tenant := range subdirectories(filepath.Join(root, string(kind))) {
			all = append(all, listIn(tenant, kind)...)
		}
	}
	return all
}

func subdirectories(parent string) (dirs []string) {
	entries, _ := os.ReadDir(parent) // there may be none of the kind
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, filepath.Join(parent, entry.Name()))
		}
	}
	return dirs
}

func listIn(parent string, kind Kind) (all []Listed) {
	for _, path := range subdirectories(parent) {
		dir, err := os.Open(path)
		if err != nil {
			continue
		}
		r := record{ID: filepath.Base(path)} // LangBot's file tools can make a directory that no sandbox has used
		_ = load(dir, recordName, &r)
		l := Listed{Owner: Owner{kind, path, r.ID, r.Name}}
		l.InUse = unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil
		var used int64
		for _, name := range []string{".", recordName, Workspace} {
			if e, err := hostfs.LookUp(dir, name); err == nil {
				used = max(used, min(e.Stat.Mtim.Nano(), e.Stat.Ctim.Nano())) // A chat can set a time in the future.
			}
		}
		_, l.LastUsed = dir.Close(), time.Unix(0, used)
		all = append(all, l)
	}
	return all
}

func load(dir *os.File, name string, value any) error {
	e, err := hostfs.LookUp(dir, name)
	if err != nil {
		return err
	}
	file, err := e.OpenRegular()
	if err != nil {
		return err
	}
	defer file.Close()
	return json.NewDecoder(io.LimitReader(file, maxRecord)).Decode(value)
}

// Measure sets Bytes.
func (l *Listed) Measure(ctx context.Context) {
	if root, err := os.OpenRoot(l.Path); err == nil {
		defer root.Close()
		l.Bytes = files.MeasureAll(ctx, root, ".", maxEntries).Bytes
	}
}

// Remove removes an owner's directory with all its files, or returns [ErrInUse].
func (o *Owner) Remove(ctx context.Context) error {
	return withLock(o.Path, func(*os.File) error { return hostfs.Remove(ctx, nil, o.Path) })
}

func withLock(path string, do func(*os.File) error) error {
	pinned, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer pinned.Close()
	dir, err := lock(pinned, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrInUse
	} else if err != nil {
		return err
	}
	defer dir.Close()
	return do(dir)
}

// SweepMessages removes what a crash has left of messages.
func (t Tenant) SweepMessages(ctx context.Context) {
	for _, l := range listIn(t.All(Message), Message) {
		if time.Since(l.LastUsed) > messageTTL {
			_ = l.Remove(ctx) // the next sweep tries again
		}
	}
}
