package box

import (
	"errors"
	"fmt"
)

// A Class says what the caller of a failed operation should do next.
// Test for one with [errors.Is].
type Class string

// The classes. An error of none of them is a fault of the runtime or the machine.
const (
	ErrInvalid         Class = "invalid request"       // change the request
	ErrForbidden       Class = "forbidden"             // the caller is not who it needs to be
	ErrNoSession       Class = "no such session"       // create it first
	ErrSessionConflict Class = "session conflict"      // delete it, or use another id
	ErrNoProcess       Class = "no such process"       // start it first
	ErrProcessConflict Class = "process conflict"      // it is in the wrong state
	ErrCapacity        Class = "capacity exceeded"     // free something, then retry
	ErrUnavailable     Class = "backend unavailable"   // repair the machine, then retry
	ErrNotReady        Class = "not ready"             // repair the deployment
	ErrNotAdmitted     Class = "not admitted"          // get a grant, or ask for less
	ErrNotPrepared     Class = "artifact not prepared" // prepare it, then retry: nothing has run
	ErrShuttingDown    Class = "runtime shutting down" // reconnect
	ErrUnsupported     Class = "not supported"         // do without
)

func (c Class) Error() string { return string(c) }

// Errorf returns an error of class c. The class adds nothing to its text.
func (c Class) Errorf(format string, args ...any) error {
	return &classified{class: c, error: fmt.Errorf(format, args...)}
}

// ClassOf returns the outermost class of err, or "" if it has none.
func ClassOf(err error) Class {
	var class Class
	errors.As(err, &class)
	return class
}

type classified struct {
	error
	class Class
}

func (e *classified) Unwrap() []error { return []error{e.class, e.error} }

// ErrSandboxDead reports that a sandbox ended without being closed.
var ErrSandboxDead = errors.New("the sandbox died")

// ErrHostChanged reports that a start has failed while the host's files were changing. The next start may work.
var ErrHostChanged = errors.New("the host's files changed during the start")

// ErrKillFailed reports that a process was told to stop, and that some of its tree may still be running.
var ErrKillFailed = errors.New("the command could not be killed")
