//go:build linux

package setup

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"langbox/box"
	"langbox/internal/mounts"
	"langbox/internal/thread"
)

// jailFD is the pidfd of the jail's first process in [Mount].
const jailFD = 3

// MountCapabilities are what [Mount] needs in the jail's user namespace.
// The agent is not dumpable, so entering its namespace needs CAP_SYS_PTRACE.
func MountCapabilities() []uintptr {
	return []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_CHROOT, unix.CAP_SYS_PTRACE, unix.CAP_DAC_OVERRIDE}
}

// A MountRequest is what the daemon writes to the standard input of [Mount].
type MountRequest struct {
	Binds []NamedBind
	Live  bool // see [mounts.Join]
}

// A NamedBind is a [box.Bind] whose files go by their names.
type NamedBind struct {
	box.Bind
	Source, Layer NamedFile
}

// A NamedFile must still be the file that the daemon has open. The zero value stands for nil.
type NamedFile struct {
	Name     string
	Dev, Ino uint64
}

// NameBind returns what [Mount] needs to open the files of a bind again.
func NameBind(bind box.Bind) (NamedBind, error) {
	source, sourceErr := nameFile(bind.Source)
	layer, layerErr := nameFile(bind.Layer)
	return NamedBind{bind, source, layer}, errors.Join(sourceErr, layerErr)
}

func nameFile(file *os.File) (NamedFile, error) {
	if file == nil {
		return NamedFile{}, nil
	}
	var stat unix.Stat_t
	err := unix.Fstat(int(file.Fd()), &stat)
	return NamedFile{file.Name(), stat.Dev, stat.Ino}, err
}

func (f NamedFile) open() (*os.File, error) {
	if f.Name == "" {
		return nil, nil
	}
	file, err := os.OpenFile(f.Name, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	if got, _ := nameFile(file); got != f {
		return nil, fmt.Errorf("%q was replaced while it was being mounted", f.Name)
	}
	return file, nil
}

// A MountReply is what [Mount] writes to its standard output.
type MountReply struct {
	Error       string
	Unsupported bool
}

// Mount adds binds to a running jail, for a daemon that cannot mount. It runs in a process of its own,
// which is in the jail's user namespace, and which the jail cannot see.
func Mount() error {
	var request MountRequest
	if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	var reply MountReply
	if err := thread.Disposable(func() error { return mount(&request) }); err != nil {
		reply = MountReply{err.Error(), errors.Is(err, errors.ErrUnsupported)}
	}
	return json.NewEncoder(os.Stdout).Encode(reply)
}

func mount(request *MountRequest) (err error) {
	// The host's mounts can be cloned only from a copy that the jail's user namespace owns.
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("copy the host's mounts", err)
	}
	// Leaving the copy must not free it, because the kernel takes milliseconds for that.
	if _, err := unix.Open("/proc/thread-self/ns/mnt", unix.O_RDONLY, 0); err != nil {
		return os.NewSyscallError("hold the host's mounts", err)
	}
	var binds []box.Bind
	for _, named := range request.Binds {
		if named.Bind.Source, err = named.Source.open(); err != nil {
			return err
		}
		if named.Bind.Layer, err = named.Layer.open(); err != nil {
			return err
		}
		binds = append(binds, named.Bind)
	}
	return mounts.Join(jailFD, binds, request.Live)
}
