package box

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strings"
	"time"
)

// A Sandbox runs the commands of one session, side by side.
type Sandbox interface {
	// Attach gives the sandbox to a session. It fails if a spare has died or is out of date; destroy the spare then.
	// A later call adds the session's Binds while commands run, or adds none and returns [errors.ErrUnsupported].
	Attach(ctx context.Context, session *Session) error

	// Start runs a command. It fails with [ErrSandboxDead] only if the command
	// has not run, and with [ErrCapacity] if the PID limit leaves no room.
	Start(ctx context.Context, cmd *Command) (Process, error)

	// Sync copies the changes of both sides now, if the sandbox holds copies of its mounts.
	// The host's changes also arrive before a command starts, and the sandbox's before Wait returns.
	Sync(ctx context.Context) error

	// Enforced says which limits hold in this sandbox.
	Enforced() Enforced
	// Load may be called at any time, also after the end.
	Load() Load

	// Err returns an [ErrSandboxDead], perhaps an [Eviction], once the sandbox can start no more commands.
	Err() error
	// Died is closed once Err would return an error. It may also be closed by Detach and Destroy.
	Died() <-chan struct{}

	// Detach disconnects from the sandbox, which waits for the next daemon. If Detach fails, call Destroy.
	Detach() error
	// Destroy kills everything in the sandbox and returns once it is gone.
	// No call of Release on one of its processes may be in progress.
	Destroy(ctx context.Context) error
}

// A Shape is all that a sandbox is made from. It has nothing of a session.
type Shape struct {
	ID    string // unique on the machine; letters and digits only
	Dir   string // an empty directory for the backend's use, removed after Destroy
	Spare bool   // it is prepared in advance, so Attach must check that a new sandbox would be the same

	Owner        User     // who the sandbox acts as on the host
	Env          []string // the client's variables, of which a backend with no isolation passes some on
	Image        string
	Network      Network
	HostPorts    []uint16 // if set, the ports of the host that it reaches, in place of those that every sandbox does
	Limits       Limits
	ReadOnlyRoot bool
	Scratch      Scratch

	// MountPoints has the workspace's first. A bind that lies inside another needs none, except with [Traits.FixedMounts].
	MountPoints []MountPoint
	// Hidden lists the client's own directories on the host, resolved. A sandbox that
	// sees the host's programs must not see these directories among them.
	Hidden []string
}

// ScratchDir is the directory in which a backend keeps what the sandbox may write, unless that is in memory.
func (s *Shape) ScratchDir() string { return cmp.Or(s.Scratch.Dir, s.Dir) }

// A MountPoint is where a sandbox will get a bind.
type MountPoint struct {
	Target   string
	IsDir    bool
	ReadOnly bool // only with [Traits.FixedMounts]
}

// A Session is what a sandbox learns when it is attached.
type Session struct {
	Label string // for people; any text
	// Workspace is LangBot's id of the session's workspace. With the owner, it decides which secrets the sandbox may use.
	Workspace string
	// Server is the MCP server that has the sandbox to itself. It is zero for any other sandbox.
	Server Server
	// UsedSecret records a request with a secret. If it is nil, the sandbox gets no secrets.
	UsedSecret func(name, host string)
	// Counted, if set, gets all the traffic of the sandbox as it passes.
	Counted func(host string, more Traffic)
	// Background, if set, gets from time to time the traffic that is in no [Result].
	Background func(Hosts)
	// Linger is how long the sandbox waits for another daemon once this one has gone.
	Linger time.Duration

	// Binds has the workspace first, and parents before children. A mount point that lies inside another bind exists
	// already. A sandbox that is taken over gets no binds, because it still has them.
	Binds []Bind
	Disks []Disk // where the sandbox can write
}

// A Server identifies an MCP server.
type Server struct {
	ID   string // LangBot's
	Name string // its package, or else its script or program; "" until its command is known
}

// Is reports whether the operator means this server by a name.
func (s Server) Is(name string) bool {
	return name != "" && (name == s.ID || strings.EqualFold(name, s.Name))
}

// A Bind is a mount whose source has been checked and pinned.
type Bind struct {
	// Source is open only until Attach returns. Its name is its resolved path,
	// which sandboxed code may since have replaced: mount the file, not the name.
	Source   *os.File
	Target   string
	ReadOnly bool
	OnlyData bool // an isolated sandbox follows no link there, because strangers can make them

	// The rest needs [Traits.Confined].

	// Layer, if set, is a directory that takes all writes in place of Source. It has [LayerFiles] and [LayerWork].
	// In the first Attach, Source may be nil, and then stands for what the sandbox has at Target.
	// A bind with neither is an empty directory in memory.
	Layer *os.File
	// InMemory says that Target lies in such a directory, so the sandbox makes the mount point.
	InMemory bool
	Unlisted bool // such a directory cannot be listed
	Replaces bool // the last bind at Target is taken away first
}

// The directories in a [Bind.Layer].
const (
	LayerFiles = "files" // what has been written
	LayerWork  = "work"  // for the kernel's own use
)

// MountPoints returns the mount points that a shape needs for binds.
func (t Traits) MountPoints(binds []Bind) (points []MountPoint, err error) {
	for i, bind := range binds {
		nested := slices.ContainsFunc(binds[:i], func(parent Bind) bool { return Within(bind.Target, parent.Target) })
		if nested && !t.FixedMounts {
			continue
		}
		info, err := cmp.Or(bind.Source, bind.Layer).Stat()
		if err != nil {
			return nil, err
		}
		points = append(points, MountPoint{bind.Target, info.IsDir(), bind.ReadOnly && t.FixedMounts})
	}
	return points, nil
}

// A Load is a reading of a process tree. A zero field means that the kernel does not report it.
type Load struct {
	Memory  int64 // bytes, with the page cache that the tree is charged for
	PIDs    int   // processes and threads
	CPUTime time.Duration

	// These are only for a sandbox.
	Written     int64         // bytes, to disks
	CommandTime time.Duration // the part of CPUTime that commands and their background processes have used
}

// A User is an identity on the host.
type User struct {
	UID    int   `json:"uid"`
	GID    int   `json:"gid"`
	Groups []int `json:"groups"` // used to open host paths; not passed on to isolated sandboxes
}

// CurrentUser returns the identity of this process.
func CurrentUser() User { return User{UID: os.Geteuid(), GID: os.Getegid()} }

// Getenv returns a variable of an environment, or "".
func Getenv(env []string, name string) string {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}
