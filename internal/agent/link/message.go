//go:build linux

// Package link is the protocol between the daemon and a sandbox's agent:
// bounded JSON messages on a unix socket, with descriptors attached.
package link

import (
	"syscall"
	"time"

	"langbox/box"
	"langbox/internal/fds"
)

// Version rises with any change that an older peer would misread.
// Agents outlive daemons, so unknown fields are ignored.
const Version = 1

// How the agent is started, as its first argument and the flags after it.
const (
	ModeAgent = "agent"
	ModeSetup = "setup" // the jail's setup stage, which then continues as the agent
	ModeMount = "mount" // adds mounts to a jail from outside, and exits

	FlagEgress  = "--egress"  // open the sockets to which the network is redirected
	FlagSetID   = "--set-id"  // keep chmod from making set-id programs
	FlagHandoff = "--handoff" // fetch the listener from HandoffPath instead of inheriting ListenerFD
	FlagInside  = "--inside"  // listen on InsideAddress instead
)

// UnshareCgroups may come first on the setup stage's standard input.
// The stage creates a cgroup namespace, and sends the byte back.
const UnshareCgroups = 'C'

// AgentEnv is the agent's environment. Commands get their environment from [Spawn].
// The agent needs two threads: one for the link, and one for the reaper, which blocks in the kernel.
func AgentEnv() []string { return []string{"GOMAXPROCS=2"} }

// Where the agent finds the socket on which it listens.
const (
	ListenerFD    = 3
	HandoffPath   = "/.langbox/handoff"
	InsideAddress = "@langbox" // abstract, so it exists only in the sandbox's network namespace
)

// A Message has exactly one of its pointers set.
type Message struct {
	ID uint64 `json:"id,omitempty"` // the process that the message is about

	// From the daemon.
	Spawn  *Spawn  `json:"spawn,omitempty"`
	Signal *Signal `json:"signal,omitempty"`
	Drop   *Drop   `json:"drop,omitempty"`
	Detach *Detach `json:"detach,omitempty"`
	Linger *Detach `json:"linger,omitempty"` // how long to wait for the next daemon if the connection is lost

	Resize *box.WindowSize `json:"resize,omitempty"` // from the daemon, for a process with a terminal

	// From the agent.
	Kept    *Kept    `json:"kept,omitempty"`
	Hello   *Hello   `json:"hello,omitempty"`
	Started *Started `json:"started,omitempty"`
	Exited  *Exited  `json:"exited,omitempty"`

	Files fds.List `json:"-"`
}

// Spawn starts `sh`, and the agent replies with [Started]. Its descriptors are in this order: those of the process, the
// cgroup's procs files, and those that the agent keeps.
type Spawn struct {
	Args    [][]byte `json:"args"` // bytes, because an argument need not be valid UTF-8
	Env     [][]byte `json:"env"`
	Dir     string   `json:"dir"`
	Tag     string   `json:"tag,omitempty"`  // comes back in [Kept]
	CPUs    []int    `json:"cpus,omitempty"` // which of the agent's CPUs the process may use, counted from 0
	Cgroups int      `json:"cgroups,omitempty"`
	Keep    int      `json:"keep,omitempty"`    // the daemon's ends of stdout, stderr and stdin
	Lasting bool     `json:"lasting,omitempty"` // the process keeps running without a daemon
	Shell   string   `json:"shell,omitempty"`   // replaces sh, if the sandbox has it
	Offline bool     `json:"offline,omitempty"` // asks for [Exited.NoRoute]

	Rlimits map[int]uint64 `json:"rlimits,omitempty"` // soft and hard, by resource

	// Copies names files to create first, if they do not exist, and the source of each.
	Copies map[string]string `json:"copies,omitempty"`

	// Terminal asks for a terminal between the process and its stdin and stdout. It needs [Hello.Terminals].
	Terminal *box.WindowSize `json:"terminal,omitempty"`
}

// Signal signals a process's group. The daemon uses it if there is no cgroup.
type Signal struct {
	Number syscall.Signal `json:"number"`
}

// Drop closes files that the agent kept for a process.
type Drop struct {
	StdinOnly bool `json:"stdin_only,omitempty"`
	Drain     bool `json:"drain,omitempty"` // discard the output until the last writer has closed the pipe
}

// Detach makes the agent wait for the next daemon. With a zero Timeout, the sandbox ends.
type Detach struct {
	Timeout time.Duration `json:"patience"`
}

// Kept comes before [Hello], once for each process that an earlier daemon had not dropped.
// A Kept with no descriptors is a command whose caller has left.
type Kept struct {
	Tag    string  `json:"tag,omitempty"`
	Exited *Exited `json:"exited,omitempty"`
}

// Hello opens a connection. With [FlagEgress] its files are a TCP listener and a UDP socket.
type Hello struct {
	Version int    `json:"version"`
	LastID  uint64 `json:"last_id,omitempty"`

	// Terminals says that the agent knows [Spawn.Terminal]. An older agent would ignore that field.
	Terminals bool `json:"terminals,omitempty"`
}

// Started answers [Spawn].
type Started struct {
	Error  string `json:"error,omitempty"`
	BadDir bool   `json:"bad_dir,omitempty"` // the error is about Spawn.Dir
}

// Exited reports the end of a spawned process.
type Exited struct {
	Code    int  `json:"code"`
	Shared  bool `json:"shared,omitempty"`   // see [box.Result]
	NoRoute bool `json:"no_route,omitempty"` // see [box.Result]
}

// Convert turns strings into byte slices, or back.
func Convert[To, From string | []byte](items []From) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = To(item)
	}
	return converted
}
