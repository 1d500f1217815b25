//go:build linux

// Package link is the protocol between the daemon and a sandbox's agent:
// bounded JSON messages on a unix socket, with descriptors attached.
package link

import (
	"syscall"
	"time"

	"langbox/internal/fds"
)

// Version rises with any change that an older peer would misread.
// Agents outlive daemons, so unknown fields are ignored.
const Version = 1

// How the agent is started, as its first argument and the flags after it.
const (
	ModeAgent = "agent"
	ModeSetup = "setup" // the jail's set-up stage, which ends as ModeAgent begins

	FlagEgress  = "--egress"  // open the sockets to which the network is redirected
	FlagHandoff = "--handoff" // fetch the listener from HandoffPath instead of inheriting ListenerFD
)

// AgentEnv is the environment of the small binary. Commands get theirs with each [Spawn].
// It has one processor for the link, and one for the reaper, which blocks in the kernel.
func AgentEnv() []string { return []string{"GOMAXPROCS=2"} }

// Where the agent finds the socket on which it listens.
const (
	ListenerFD  = 3
	HandoffPath = "/.langbox/handoff"
)

// A Message has exactly one of its pointers set.
type Message struct {
	ID uint64 `json:"id,omitempty"` // the process that it is about

	// From the daemon.
	Spawn  *Spawn  `json:"spawn,omitempty"`
	Signal *Signal `json:"signal,omitempty"`
	Drop   *Drop   `json:"drop,omitempty"`
	Detach *Detach `json:"detach,omitempty"`
	Linger *Detach `json:"linger,omitempty"` // what a lost connection is to count as
	Keep   *Kept   `json:"keep,omitempty"`   // files to hold like those of a process, until they are dropped

	// From the agent.
	Kept    *Kept    `json:"kept,omitempty"`
	Hello   *Hello   `json:"hello,omitempty"`
	Started *Started `json:"started,omitempty"`
	Exited  *Exited  `json:"exited,omitempty"`

	Files fds.List `json:"-"`
}

// Spawn starts `sh` and is answered by [Started]. Its files are the process's
// own, then the ways into its cgroup, then those for the agent to keep.
type Spawn struct {
	Args    [][]byte `json:"args"` // bytes, as JSON strings cannot hold all that an argument can
	Env     [][]byte `json:"env"`
	Dir     string   `json:"dir"`
	Tag     string   `json:"tag,omitempty"` // comes back in [Kept]
	Cgroups int      `json:"cgroups,omitempty"`
	Keep    int      `json:"keep,omitempty"`    // the daemon's ends of stdout, stderr and stdin
	Lasting bool     `json:"lasting,omitempty"` // it goes on when the daemon has gone
}

// Signal signals a process's group. It serves where there is no cgroup.
type Signal struct {
	Number syscall.Signal `json:"number"`
}

// Drop closes files that the agent kept for a process.
type Drop struct {
	StdinOnly bool `json:"stdin_only,omitempty"`
	Drain     bool `json:"drain,omitempty"` // first empty its output until the last writer has gone
}

// Detach makes the agent wait for another daemon once this one has gone.
// With no timeout, the sandbox ends.
type Detach struct {
	Timeout time.Duration `json:"patience"`
}

// Kept comes before [Hello], once for each process that an earlier daemon had not dropped.
// One that comes with no files is a command whose caller has gone.
type Kept struct {
	Tag    string  `json:"tag,omitempty"`
	Exited *Exited `json:"exited,omitempty"`
}

// Hello opens a connection. With [FlagEgress] its files are a TCP listener and a UDP socket.
type Hello struct {
	Version int    `json:"version"`
	LastID  uint64 `json:"last_id,omitempty"`
}

// Started answers [Spawn].
type Started struct {
	Error  string `json:"error,omitempty"`
	BadDir bool   `json:"bad_dir,omitempty"` // the error is about Spawn.Dir
}

// Exited reports the end of a spawned process.
type Exited struct {
	Code int `json:"code"`
}

// Convert turns strings into byte slices, or back.
func Convert[To, From string | []byte](items []From) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = To(item)
	}
	return converted
}
