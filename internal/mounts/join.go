//go:build linux

package mounts

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// A Bind is a detached mount, and where it goes.
type Bind struct {
	Tree    int `json:"-"`
	Target  string
	Options []string // as in an OCI spec
}

// Join attaches binds in the mount namespace of the process pidfd, and leaves the calling thread there.
// Set live if a command has run in that namespace; Linux 5.10 then gives [errors.ErrUnsupported].
// The mount points must exist, because the thread is not the sandbox's user.
func Join(pidfd int, binds []Bind, live bool) error {
	root, err := Enter(pidfd)
	if err != nil {
		return err
	}
	defer unix.Close(root)

	for _, bind := range binds {
		attrs, _ := ParseOptions(bind.Options)
		if err := attach(attached{bind.Tree, root, bind.Target}, attrs, live); err != nil {
			return fmt.Errorf("mount %q: %w", bind.Target, err)
		}
	}
	return nil
}
