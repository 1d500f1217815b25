package box

import (
	"io"
	"time"
)

// A Request asks for a session, and perhaps for a command in it.
type Request struct {
	Session string
	Spec    Spec
	Skill   string // in managed mode, the skill to mount
	Process string // if set, the managed process in whose sandbox the operator's command runs

	Command
	Timeout        time.Duration     // 0 is none
	Input          io.Reader         // nil is empty
	Stdout, Stderr io.Writer         // nil collects the output in the result
	Resizes        <-chan WindowSize // of the command's terminal; may be nil

	// AwaitTurn, if set, is called before long output is collected in memory.
	AwaitTurn func()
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
// For an empty argv it runs bash, or sh if the sandbox has no bash.
func Program(argv ...string) *Command {
	if len(argv) == 0 {
		return &Command{Script: `exec "$0"`, Shell: "bash"}
	}
	return &Command{Script: `exec "$@"`, Args: append([]string{"sh"}, argv...)}
}

// A WindowSize is the size of a terminal, in characters.
type WindowSize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// UseTerminal gives the command a terminal. TERM is xterm, because the sandbox may not know the user's terminal.
func (c *Command) UseTerminal(size WindowSize) {
	if c.Env == nil {
		c.Env = map[string]string{}
	}
	c.Terminal, c.Env["TERM"] = &size, "xterm"
}

// A Process is a started command, and the tree of all that descends from it.
type Process interface {
	// Stdin is nil unless the command asked for it.
	Stdin() io.WriteCloser
	// Stdout and Stderr end once the first process has exited and what was
	// written until then has been read, even if a background child lives on.
	Stdout() io.Reader
	Stderr() io.Reader
	// Resize does nothing if the command has no terminal, or after the end.
	Resize(size WindowSize)
	// Load may be called at any time, also after the end.
	Load() Load

	// Done is closed when the first process has exited or the sandbox has died.
	Done() <-chan struct{}
	// Wait waits for Done. Its error is [ErrSandboxDead].
	Wait() (Result, error)
	// Stop sends TERM to the whole tree, and KILL to what is left after grace. It returns once the tree is gone.
	Stop(grace time.Duration) error

	// Handle names a process with a budget to [Backend.Open]. It is unique in its sandbox, and can be a file's name.
	Handle() string
	// Suspend makes Stdout and Stderr end now, and may make writes to Stdin fail. Unread output stays for the next daemon.
	Suspend()
	// Release must be called last, after Done, with no read in progress.
	// Background children live on, and their output is discarded.
	Release()
}

// A Result is how a command ended.
type Result struct {
	// The sandbox sets these fields.
	Code    int // 128 plus the signal, if one ended it
	Usage   Usage
	Refused []string // what the network policy refused to the command's tree
	Hosts   Hosts    // what that tree reached or was refused, until the command's end
	// Shared says that other processes ran in the sandbox at the same time, such as a server in the background.
	Shared bool
	// NoRoute says that a process of the sandbox tried to use the network at the time, although the network is off.
	NoRoute bool
	// DiskFull says that the command could not write to files, because a disk was nearly full when it started.
	DiskFull bool
	// BackgroundKill is the shared resource, if any, for which background processes were killed since the last command.
	BackgroundKill Resource

	// The runtime adds these fields.
	Backend        Traits
	Started        time.Time
	Duration       time.Duration
	TimedOut       bool
	Stdout, Stderr string   // if the request had no writers
	Notes          []string // what the author of the command should be told beyond its output
}

// Usage is what a command's tree used. A zero field means that the kernel does not report it.
type Usage struct {
	PeakMemory int64 // bytes
	CPUTime    time.Duration
	LimitHit   Resource // the most serious, if several were hit
}

// Traffic is what has passed between a sandbox and one host.
type Traffic struct {
	Sent     int64 `json:"sent"` // bytes
	Received int64 `json:"received"`
	Refused  int64 `json:"refused"` // connections and queries
}

// Hosts has the traffic by host and port, or by name for a DNS query.
type Hosts map[string]Traffic

// MaxHosts is how many hosts a [Hosts] names. It counts the rest together.
const MaxHosts = 128

// Add counts more traffic.
func (h *Hosts) Add(host string, more Traffic) {
	if *h == nil {
		*h = Hosts{}
	}
	if _, known := (*h)[host]; !known && len(*h) >= MaxHosts {
		host = "(others)"
	}
	old := (*h)[host]
	(*h)[host] = Traffic{old.Sent + more.Sent, old.Received + more.Received, old.Refused + more.Refused}
}

// MakeRoom waits until the input of a process can take size bytes in one write, which the daemon's death cannot
// interrupt. It reports false if that is impossible. An input offers this by a method of the same name.
func MakeRoom(stdin io.Writer, size int) bool {
	pipe, ok := stdin.(interface{ MakeRoom(size int) bool })
	return ok && pipe.MakeRoom(size)
}
