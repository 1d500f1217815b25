package statedir

import (
	"context"
	"os"

	"langbox/box"
	"langbox/internal/hostfs"
)

// Mkdir creates a directory with exactly that mode, whatever the umask is. A nil owner means this process's user.
func Mkdir(dir string, mode os.FileMode, owner *box.User) error {
	err := os.Mkdir(dir, 0o700)
	if err == nil && owner != nil {
		err = os.Chown(dir, owner.UID, owner.GID)
	}
	if err != nil {
		return err
	}
	return os.Chmod(dir, mode)
}

// WritePublic writes a file that every user can read, whatever the umask is.
func WritePublic(path, content string) error {
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		return err
	}
	return os.Chmod(path, 0o644)
}

// Remove removes a tree that a stopped sandbox has written.
// Unlike [os.RemoveAll], it handles directories of mode 0 and any depth.
func Remove(dir string) error { return hostfs.Remove(context.Background(), nil, dir) }
