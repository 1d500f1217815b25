package hostfs

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A NewFile is a file to create. To replace a file atomically, write a new one under another name, and rename it.
type NewFile struct {
	Dir     *os.File // nil if Name is a whole path
	Name    string
	Mode    fs.FileMode // exactly, whatever the umask is
	Durable bool        // the content must survive a crash of the machine
}

// Write creates the file, whose name must be free. A failure leaves no file.
func (f NewFile) Write(content io.Reader) error {
	file, err := openAt(f.Dir, f.Name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC)
	if err != nil {
		return err
	}

	_, err = io.Copy(file, content)
	if err == nil {
		err = file.Chmod(f.Mode)
	}
	if err == nil && f.Durable {
		err = file.Sync()
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok && f.Dir != nil {
		err = failure.Err // A temporary name would mean nothing to a user.
	}
	if err = errors.Join(err, file.Close()); err != nil {
		f.Discard()
	}
	return err
}

// Rename moves the file to a name in dir, and replaces what is there.
func (f NewFile) Rename(dir *os.File, name string) error {
	return os.NewSyscallError("rename", unix.Renameat(at(f.Dir), f.Name, at(dir), name))
}

// Discard removes the file, unless it has been renamed.
func (f NewFile) Discard() { _ = unix.Unlinkat(at(f.Dir), f.Name, 0) }

// SyncDir makes the names in a directory durable. It takes the result of opening the directory, and closes it.
func SyncDir(dir *os.File, err error) error {
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
