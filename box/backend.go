package box

import (
	"cmp"
	"context"
	"io"
	"os"
	"time"
)

// A Backend makes sandboxes of one kind. Its methods are safe for concurrent use.
type Backend interface {
	// Family is the name that LangBot knows, and Engine what really runs.
	Family() Family
	Engine() string

	// Probe returns what a sandbox would get now, or why none can be made and
	// how to repair that. It has run a real sandbox before it first succeeds,
	// and is cheap from then on.
	Probe(ctx context.Context) (Abilities, error)

	// Create starts a sandbox. Its limits hold before any command can run.
	// On failure, nothing is left but the contents of plan.Dir.
	Create(ctx context.Context, plan *Plan) (Sandbox, error)

	// Close releases the backend, once all its sandboxes are closed.
	Close(ctx context.Context) error
}

// An ImageFetcher is a [Backend] whose sandboxes start from images.
type ImageFetcher interface {
	// Prefetch starts to get the image ready for owner, and does not wait.
	Prefetch(image string, owner User)
}

// An ImageChecker is a [Backend] that knows whether it can run an image. The family [Local] takes it only if it can.
type ImageChecker interface {
	Backend
	ImageFetcher

	// CheckImage returns why no sandbox could start from the image without a download. It starts no download.
	CheckImage(ctx context.Context, image string) error
}

// Abilities says what is really in force in a backend's sandboxes.
type Abilities struct {
	Isolated bool // files, processes and network are apart from the host's
	Enforced Enforced
	Cgroups  string // what enforces the limits, or why some are not enforced
}

// Enforced says which of a [Limits] hold.
type Enforced struct{ Memory, PIDs, CPU bool }

// All reports whether every limit holds.
func (e Enforced) All() bool { return e.Memory && e.PIDs && e.CPU }

// A User is an identity on the host.
type User struct {
	UID    int   `json:"uid"`
	GID    int   `json:"gid"`
	Groups []int `json:"groups"` // used to open host paths; not passed on to isolated sandboxes
}

// CurrentUser returns the identity of this process.
func CurrentUser() User { return User{UID: os.Geteuid(), GID: os.Getegid()} }

// A Plan is a [Spec] made concrete: checked, and with its host paths opened.
type Plan struct {
	ID           string // unique on the machine; letters and digits only
	Label        string // for people; any text
	Dir          string // an empty directory for the backend's use, removed after Close
	Owner        User   // who the sandbox acts as on the host
	Image        string
	Network      Network
	Limits       Limits
	ReadOnlyRoot bool
	Scratch      Scratch
	Disks        []Disk // where the sandbox can write; a spare learns them when it is claimed

	// Workspace is LangBot's id of the session's workspace. With Owner, it decides which of the operator's secrets the sandbox may use.
	Workspace string

	// UsedSecret records a request with a secret. If it is nil, the sandbox gets no secrets.
	UsedSecret func(name, host string)

	// Patience is the takeover timeout: how long the sandbox waits for another daemon once this one has gone.
	Patience time.Duration

	// Hidden lists the client's own directories on the host, resolved. A sandbox that
	// sees the host's programs must not see these directories among them.
	Hidden []string

	// Binds has the workspace first, and parents before children. A mount
	// point that lies inside another bind exists already.
	Binds []Bind

	// MountPoints is set only for a [Preparer], and then has the workspace's first.
	MountPoints []MountPoint
}

// ScratchDir is the directory in which a backend keeps what the sandbox may write, unless that is in memory.
func (p *Plan) ScratchDir() string { return cmp.Or(p.Scratch.Dir, p.Dir) }

// A Bind is a mount whose source has been checked and pinned.
type Bind struct {
	// Source is open only until Create returns. Its name is its resolved path,
	// which sandboxed code may since have replaced: mount the file, not the name.
	Source   *os.File
	Target   string
	ReadOnly bool
	Disk     Disk // unless ReadOnly
}

// A Sandbox runs the commands of one session, side by side.
type Sandbox interface {
	// Start runs a command. It fails with [ErrSandboxDead] only if the command
	// has not run, and with [ErrCapacity] if the PID limit leaves no room.
	Start(ctx context.Context, cmd *Command) (Process, error)

	// Enforced says which limits hold in this sandbox.
	Enforced() Enforced

	// Dead reports whether the sandbox can start no more commands.
	Dead() bool

	// Close kills everything in the sandbox and returns once it is gone.
	// No call of Release on one of its processes may be in progress.
	Close(ctx context.Context) error
}

// A Watcher is a [Sandbox] that can signal its death.
type Watcher interface {
	// Died is closed once Dead would report true. It may also be closed by Close.
	Died() <-chan struct{}
}

// Died returns the channel of a [Watcher]. For any other sandbox it returns nil, which is never ready.
func Died(sandbox Sandbox) <-chan struct{} {
	if watcher, ok := sandbox.(Watcher); ok {
		return watcher.Died()
	}
	return nil
}

// A Binder is a [Sandbox] that can take another mount while its commands run.
type Binder interface {
	// Bind mounts bind on a mount point that exists. It fails with [errors.ErrUnsupported] where that cannot be done safely.
	Bind(bind Bind) error
}

// A Detacher is a [Sandbox] that can outlive its daemon.
type Detacher interface {
	// Detach disconnects from the sandbox, which ends unless another daemon connects within timeout.
	Detach(timeout time.Duration) error
}

// A Command is a script for a login shell: `sh -lc Script Args...`.
type Command struct {
	Script string            // of any length
	Args   []string          // $0, $1 and so on
	Dir    string            // made if missing
	Env    map[string]string // overrides the sandbox's own variables
	Shell  string            // if set, and the sandbox has this program, it is used in place of sh
	Stdin  bool              // if false, standard input is empty
	Budget *Limits           // if set, limits of its own instead of a share of the session's

	// Terminal, if set, makes the three standard streams one terminal, whose output is the process's Stdout.
	// A sandbox that has no terminals refuses the command with [ErrUnsupported].
	Terminal *WindowSize

	// NoLogin says that the script reads the profiles itself, so a local sandbox runs it with `sh -c`.
	NoLogin bool
	// NoWrites makes every write to a file fail, in a local sandbox. The command can still delete files.
	NoWrites bool
}

// Program returns the command that runs argv, found through a login shell's PATH.
func Program(argv ...string) *Command {
	return &Command{Script: `exec "$@"`, Args: append([]string{"sh"}, argv...)}
}

// A Process is a started command, and the tree of all that descends from it.
type Process interface {
	// Stdin is nil unless the command asked for it.
	Stdin() io.WriteCloser

	// Stdout and Stderr end once the first process has exited and what was
	// written until then has been read, even if a background child lives on.
	Stdout() io.Reader
	Stderr() io.Reader

	// Done is closed when the first process has exited or the sandbox has died.
	Done() <-chan struct{}

	// Wait waits for Done. Its error is [ErrSandboxDead].
	Wait() (Exit, error)

	// Stop sends TERM to the whole tree, and KILL to what is left after grace.
	// It returns once the tree is gone.
	Stop(grace time.Duration) error

	// Release must be called last, after Done, with no read in progress.
	// Background children live on, and their output is discarded.
	Release()
}

// A Resource is something that [Limits] bounds.
type Resource string

// The resources.
const (
	Memory Resource = "memory"
	PIDs   Resource = "pids"
	CPU    Resource = "cpu"
)

// An Exit is how a command ended.
type Exit struct {
	Code    int // 128 plus the signal, if one ended it
	Usage   Usage
	Refused []string // what the network policy refused to the command's tree

	// Shared says that other processes ran in the sandbox at the same time, such as a server in the background.
	Shared bool

	// NoRoute says that a process of the sandbox tried to use the network at the time, although the network is off.
	NoRoute bool
	// DiskFull says that the command could not write to files, because a disk was nearly full when it started.
	DiskFull bool
	// BackgroundKill is the shared resource, if any, for which background processes were killed since the last command.
	BackgroundKill Resource
}

// Usage is what a command's tree used. A zero field means that the kernel does not report it.
type Usage struct {
	PeakMemory int64 // bytes
	CPUTime    time.Duration
	LimitHit   Resource // the most serious, if several were hit
}
